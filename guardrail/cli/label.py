"""`guardrail label`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import Json, Labels, print_json, say
from guardrail.errors import InputError, unknown
from guardrail.trajectory.journal import Record, append_to_journal, find_journals
from guardrail.trajectory.readers.labels import Labeller
from guardrail.util.text import shorten

VERDICTS = {"pass": True, "fail": False}


def command(
    journals: Annotated[Path, typer.Argument(help="A folder of journals, or one journal.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="RUN_ID... pass|fail", help="The runs, then their verdict.")
    ] = None,
    labels: Labels = None,
    json: Json = False,
) -> None:
    """Record verdicts that arrive after the runs. A later one replaces an earlier one."""
    journals.stat()
    if bool(words) == bool(labels):
        raise InputError("give run ids and then pass or fail, or else --labels")
    headers = dict(find_journals(journals))
    # Every run is found before any is labelled, so that a mistyped id changes nothing.
    verdicts = _from_file(headers, labels) if labels else _from_words(headers, words or [], journals)
    for file, success in verdicts.items():
        append_to_journal(file, {"type": "label", "success": success})
        if json:
            print_json({"run_id": headers[file]["run_id"], "success": success, "file": str(file)})
        else:
            say(f"{headers[file]['run_id']}: {'pass' if success else 'fail'}")


def _from_words(headers: Mapping[Path, Record], words: Sequence[str], journals: Path) -> dict[Path, bool]:
    *run_ids, verdict = words
    if not run_ids or verdict.lower() not in VERDICTS:
        raise InputError(f"give run ids and then pass or fail, not {shorten(' '.join(words))!r}")
    files: dict[str, list[Path]] = defaultdict(list)
    for file, header in headers.items():
        files[header["run_id"]].append(file)
    for run_id in run_ids:
        if run_id not in files:
            raise InputError(unknown("run", run_id, list(files)[-2000:])[:400], journals)
        if len(same := files[run_id]) > 1:
            cause = f"{len(same)} runs have the id {run_id!r}; name one's file, such as {same[-1]}"
            raise InputError(cause, journals)
    return {files[run_id][0]: VERDICTS[verdict.lower()] for run_id in run_ids}


def _from_file(headers: Mapping[Path, Record], labels: Path) -> dict[Path, bool]:
    labeller, verdicts = Labeller(labels), {}
    for file, header in headers.items():
        if (success := labeller.verdict(header["run_id"], header.get("task_id"))) is not None:
            verdicts[file] = success
    if not verdicts:
        raise InputError("none of its ids is the run id or the task id of one of these journals", labels)
    labeller.report()
    return verdicts
