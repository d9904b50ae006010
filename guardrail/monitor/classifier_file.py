"""A classifier on disk: versioned JSON, which runs no code when it is loaded.

The keys of format 1, beside `format` and `name`:
    whole.weights: `bias`; `features` and `words`, each with its weight; and `typical`, the feature levels
        that reasons compare with.
    whole.peaks: The highest risk of each calibration run, from which any threshold follows.
    folds: The same for five models, each fitted without the tasks of one fold, `crc32(task_id) // 10 % 5`.
    calibrated_on: Names of language models. A guard that uses the risk warns once of each other model.
    trained_on: See `Training`.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from guardrail.errors import InputError, too_new, unknown
from guardrail.monitor.features import FEATURES
from guardrail.monitor.weights import Weights
from guardrail.util.atomic import write_atomically

FORMAT = 1
LARGEST = 50_000_000


@dataclass(frozen=True, slots=True)
class Training:
    """What the weights were fitted to, those that they started from included."""

    runs: int = 0
    passed: int = 0
    models: tuple[str, ...] = ()
    started_from: str | None = None
    tasks: frozenset[int] = frozenset()  # checksums of their ids


@dataclass(frozen=True, slots=True)
class StoredModel:
    weights: Weights
    peaks: tuple[Annotated[float, Field(ge=0, le=1)], ...]


@dataclass(frozen=True, slots=True)
class Stored:
    __pydantic_config__ = ConfigDict(allow_inf_nan=False, extra="forbid")

    format: int
    name: str
    calibrated_on: tuple[str, ...]
    trained_on: Training
    whole: StoredModel
    folds: tuple[StoredModel, ...] = ()


def read(path: Path) -> Stored:
    if path.stat().st_size > LARGEST:
        raise InputError(f"a classifier file may hold {LARGEST // 10**6} MB at most", path)
    try:
        data = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(f"not a classifier file: {error.msg}", path, error.lineno) from None
    except (ValueError, RecursionError):
        raise InputError("not a classifier file: it is not plain JSON", path) from None
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise InputError("not a classifier file: it states no format", path)
    if version > FORMAT:
        raise InputError(too_new(version, FORMAT), path)
    try:
        stored = TypeAdapter(Stored).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}", path) from None
    for part in (stored.whole, *stored.folds):
        for name in part.weights.features.keys() - FEATURES.keys():
            raise InputError(unknown("feature", name, FEATURES), path)
    return stored


def write(stored: Stored, path: Path) -> None:
    text = json.dumps(asdict(stored), default=sorted, allow_nan=False, separators=(",", ":"))
    try:
        write_atomically(path, f"{text}\n".encode())
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", path) from None
