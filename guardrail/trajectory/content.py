"""The content of a message or of a tool result: its text, its attachments, and its size."""

import base64
import hashlib
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]

CHARACTERS_PER_TOKEN = 4
BLANK_IMAGE = (  # for a computer call's result, which must be a screenshot
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
SCREENSHOT_TOKENS = 1300  # about what providers charge for 1280 by 800 pixels
TEXT_BLOCKS = frozenset(("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"))
IMAGE_BLOCKS = frozenset(("image", "image_url", "input_image", "computer_screenshot"))
FILE_BLOCKS = frozenset(("document", "search_result", "file", "input_file", "input_audio"))
# Every message is walked, and `isinstance` is several times quicker with these than with a union or an ABC.
_SCALARS = (str, int, float)
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)
_IMAGE_HEADER = 100_000  # characters of base64 in which to look for an image's width and height
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Content(NamedTuple):
    text: str  # ends with a line for each attachment, which is the same only for the same attachment
    attached: int = 0  # the attachments' size, in characters of text that would cost as much
    opaque: tuple[str, ...] = ()  # the types of the blocks that the guard does not know
    failed: bool = False  # a command in it failed or timed out


def get(holder: Any, name: str) -> Any:
    """The field `name` of `holder`, a dict or an SDK object. None where it has no such field."""
    if isinstance(holder, _MAPPINGS):
        return holder.get(name)
    return getattr(holder, name, None)


def first_field(holder: Any, *names: str) -> Any:
    """The first of these fields of `holder` that is not empty, or None."""
    for name in names:
        if value := get(holder, name):
            return value
    return None


def dig(holder: Any, *keys: str | int) -> Any:
    """The field of the JSON value `holder` that `keys` lead to. None if one of them is missing."""
    for key in keys:
        if isinstance(holder, dict):
            holder = holder.get(key)
        elif isinstance(holder, list) and isinstance(key, int) and -len(holder) <= key < len(holder):
            holder = holder[key]
        else:
            return None
    return holder


def to_json(value: Any) -> Any:
    """The JSON form of `value`: a message, or any part of one."""
    if value is None or isinstance(value, _SCALARS):
        return value
    if isinstance(value, _SEQUENCES):
        return [to_json(part) for part in value]
    if isinstance(value, _MAPPINGS):
        return {str(key): part if type(part) is str else to_json(part) for key, part in value.items()}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
    if hasattr(value, "__dict__"):
        return to_json(vars(value))
    return str(value)


def blocks_of(content: Any) -> Sequence[Any]:
    """The blocks in `content`. A string has none."""
    return content if isinstance(content, _SEQUENCES) else ()


def text_of(content: Any) -> str:
    """Only the words in `content`, which is a string or a list of blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, _SEQUENCES):
        return json.dumps(to_json(content))
    return "\n".join(text for block in content if (text := _block_text(block)))


def read_content(content: Any) -> Content:
    """All that is in `content`: a string, one block, a list of blocks, or any other JSON value."""
    if content is None or isinstance(content, str):
        return Content(content or "")
    texts = []
    commands = []
    attachments = []
    opaque = []
    size = 0
    if not isinstance(content, _SEQUENCES):
        content = [content]
    for block in content:
        kind = get(block, "type")
        if is_command_output(block):
            commands.append(block)
        elif isinstance(block, str) or (isinstance(kind, str) and kind in TEXT_BLOCKS):
            texts.append(_block_text(block))
        elif not isinstance(kind, str):
            texts.append(_block_text(block) or json.dumps(to_json(block)))
        elif kind in IMAGE_BLOCKS:
            source = _image_source(block)
            attachments.append(f"[image {_digest(source)}]")
            size += _image_tokens(block, source) * CHARACTERS_PER_TOKEN
        else:
            fields = {key: part for key, part in to_json(block).items() if key != "cache_control"}
            texts.append(_block_text(block))
            attachments.append(f"[{kind} {_digest(json.dumps(fields, sort_keys=True))}]")
            size += size_of(fields)
            if kind not in FILE_BLOCKS:
                opaque.append(kind)
    output, failed = _command_output(commands)
    return Content("\n".join(filter(None, [output, *texts, *attachments])), size, tuple(opaque), failed)


def is_command_output(block: Any) -> bool:
    """Whether `block` holds a command's output in fields, as the providers' shell tools give it."""
    return isinstance(get(block, "stdout"), str) or isinstance(get(block, "stderr"), str)


def size_of(value: Any) -> int:
    """The characters in the JSON `value`. Encoded data counts for no more than a screenshot."""
    if isinstance(value, dict):
        return sum(size_of(part) for part in value.values())
    if isinstance(value, list):
        return sum(size_of(part) for part in value)
    if not isinstance(value, str):
        return 0
    if " " in value:
        return len(value)
    return min(len(value), SCREENSHOT_TOKENS * CHARACTERS_PER_TOKEN)


def _block_text(block: Any) -> str:
    if isinstance(block, str):
        return block
    text = first_field(block, "text", "refusal", "stdout", "stderr")
    return text if isinstance(text, str) else ""


def _command_output(commands: Sequence[Any]) -> tuple[str, bool]:
    """The commands' output in the words of a plain shell tool, and whether one of them failed."""
    streams = (get(command, name) for command in commands for name in ("stdout", "stderr"))
    output = "\n".join(stream for stream in streams if isinstance(stream, str) and stream)
    if any(get(get(command, "outcome"), "type") == "timeout" for command in commands):
        return f"Command timed out\n{output}", True
    for command in commands:
        code = get(get(command, "outcome"), "exit_code")
        if code := code or first_field(command, "return_code", "exit_code", "returncode"):
            return f"Exit code: {code}\nOutput:\n{output}", True
    return output, False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _image_source(block: Any) -> str:
    """The image's data in base64, or else the URL or file id that stands for it."""
    source = get(block, "source") or get(block, "image_url") or block
    if not isinstance(source, str):
        source = str(first_field(source, "data", "base64", "url", "file_id", "image", "path") or "")
    if source.startswith("data:"):
        return source.partition(",")[2]
    return source


def _image_tokens(block: Any, source: str) -> int:
    """Anthropic charges by area and OpenAI by squares of 32 pixels. Both shrink a large image first."""
    if (get(block, "detail") or get(get(block, "image_url"), "detail")) == "low":
        return 85
    try:
        width, height = _dimensions(base64.b64decode(source[:_IMAGE_HEADER]))
    except (ValueError, IndexError, struct.error):
        return SCREENSHOT_TOKENS
    if get(block, "type") == "image":
        scale = 1568 / max(width, height, 1568)
        return min(math.ceil(width * height * scale**2 / 750), 1600)
    return min(math.ceil(width / 32) * math.ceil(height / 32), 1536)


def _dimensions(data: bytes) -> tuple[int, ...]:
    """The width and height in the header of an image, for the four formats that providers accept."""
    if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
        return struct.unpack_from(">II", data, 16)
    if data.startswith(b"GIF8"):
        return struct.unpack_from("<HH", data, 6)
    if data.startswith(b"\xff\xd8"):
        at = 2
        while data[at + 1] not in _JPEG_FRAMES:
            at += 2 + struct.unpack_from(">H", data, at + 2)[0]
        height, width = struct.unpack_from(">HH", data, at + 5)
        return width, height
    if data[8:16] == b"WEBPVP8 ":
        return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    if data[8:16] == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if data[8:16] == b"WEBPVP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    raise ValueError("not an image of a known format")
