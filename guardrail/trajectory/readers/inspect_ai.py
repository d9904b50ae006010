"""Inspect's logs, as `.eval` archives or as JSON. Each epoch of each sample is a run."""

import copy
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.messages import Json, blocks_of, dig, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import name_from, number, passed, recorded, total
from guardrail.trajectory.readers.records import MAX_BYTES, TOO_LARGE, Record, unpacked, values_in
from guardrail.trajectory.recorded import RecordedRun

_ZSTD = 93  # zip's number for this method, which Python reads only from 3.14 on
_GRADES = {"C": True, "I": False, "P": False, "N": False}  # correct, incorrect, partial, no answer


def is_log(record: Json) -> bool:
    return "samples" in record and dig(record, "eval", "task") is not None


def read(record: Json, path: Path) -> Iterator[RecordedRun]:
    spec = record["eval"]
    for sample in record["samples"] or ():
        task = name_from(sample["id"], "id")
        if task.isdigit():  # every task counts from 1
            task = f"{spec['task']}-{task}"
        used = (sample.get("model_usage") or {}).values()
        outputs = [event["output"] for event in sample.get("events") or () if event["event"] == "model"]
        by_reply = {dig(output, "choices", 0, "message", "id"): output for output in outputs}
        by_reply.pop(None, None)
        attachments = sample.get("attachments") or {}
        yield recorded(
            [_message(m, by_reply.get(m.get("id"), {}), attachments) for m in sample["messages"]],
            run_id=sample.get("uuid"),
            task_id=task,
            trial=sample.get("epoch"),
            success=_label(sample.get("scores") or {}),
            agent="inspect",
            model=spec.get("model"),
            benchmark=spec["task"],
            started=sample.get("started_at") or spec.get("created"),
            tokens=total(usage.get("total_tokens") for usage in used),
            cost=total(usage.get("total_cost") for usage in used),
        )


def records_in_archive(path: Path) -> Iterator[Record]:
    """Each sample as a JSON log of its own. A log that is still being written has no `header.json` yet."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = dict.fromkeys(archive.namelist())
            header_name = "header.json" if "header.json" in names else "_journal/start.json"
            header = _member(archive, header_name)
            for name in names:
                if name.startswith("samples/") and name.endswith(".json"):
                    yield Record(0, {"eval": header["eval"], "samples": [_member(archive, name)]})
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot be read as an Inspect log ({error})", path) from None


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    info = archive.getinfo(name)
    if info.compress_type == _ZSTD:  # ask for the bytes as they are stored, and unpack them here
        info = copy.copy(info)
        info.compress_type = zipfile.ZIP_STORED
        info.file_size = info.compress_size
        del info.CRC
    with archive.open(info) as stored:
        content = unpacked(io.BufferedReader(stored)).read(MAX_BYTES + 1)  # type: ignore[arg-type]
    if len(content) > MAX_BYTES:
        raise OSError(f"{name} is {TOO_LARGE}")
    record = next(values_in(content), Record(0, fault="it is empty"))
    if record.fault:
        raise OSError(f"{name}: {record.fault}")
    return record.value


def _message(message: Json, output: Json, attachments: Json) -> Json:
    role = message["role"]
    content = message.get("content")
    text = text_of(content)
    if text.startswith("attachment://"):
        text = attachments.get(text.removeprefix("attachment://"), text)
    if role == "tool":
        error = message.get("error")
        parts = blocks_of(content) or [text]
        return chat.result(message.get("tool_call_id"), [dig(error, "message") or "", *parts], error)
    if role != "assistant":
        return chat.prompt(role, text)
    thoughts = []
    for part in blocks_of(content):
        if part["type"] == "reasoning":
            readable = "summary" if part.get("redacted") else "reasoning"
            thoughts.append(part.get(readable))
    calls = message.get("tool_calls") or ()
    usage = output.get("usage") or {}
    cached = usage.get("input_tokens_cache_read")
    cache_write = usage.get("input_tokens_cache_write")
    read = total([usage.get("input_tokens"), cached, cache_write])
    return chat.reply(
        text,
        [chat.call(call["id"], call["function"], call["arguments"]) for call in calls],
        reasoning_content=text_of(thoughts),
        usage=chat.usage(read, usage.get("output_tokens"), cached, cache_write),
        finish_reason=dig(output, "choices", 0, "stop_reason"),
    )


def _label(scores: Json) -> bool | None:
    """By the first scorer, as Inspect's own headline figure is. Any other kind of value is no label."""
    value = dig(next(iter(scores.values()), None), "value")
    if isinstance(value, str) and value in _GRADES:
        return _GRADES[value]
    if str(value).lower() in ("yes", "no", "true", "false") or number(value) is not None:
        return passed(value)
    return None
