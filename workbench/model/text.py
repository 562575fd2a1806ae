"""Reading text and JSON files as people save them. Most workers read none, so the parsers load on use."""

import codecs
import json
import math
import re
from pathlib import Path
from typing import Any

from workbench.model.errors import InputError

MAX_FILE_BYTES = 256 * 2**20
MAX_DEPTH = 400

_ENCODINGS = ["ascii", "utf_8", "cp1252", "latin_1"]
"""Given more candidates, UTF-16 among them, charset-normalizer takes a short list of sizes for Chinese."""
_FENCE = re.compile(r"^[ \t]*```\w*|```[ \t]*$", re.MULTILINE)
_POSITION = re.compile(r"(?: starting)? near (\d+)")
_OBJECTS_AS_LISTS = str.maketrans("{}:", "[],")


def read_text(path: Path) -> str:
    """A file's text, with every line ending as a newline."""
    return as_utf8(read_bytes(path), str(path)).decode().replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            check_size(path.stat().st_size, str(path))
            data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size.
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    check_size(len(data), str(path))
    return data


def check_size(size: int, origin: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{origin} is too large; accepted: at most {MAX_FILE_BYTES // 2**20} MB")


def as_utf8(data: bytes, origin: str) -> bytes:
    """Converts Windows text, or Unicode in any of the forms that JSON allows."""
    from charset_normalizer import from_bytes

    encodings = [*_ENCODINGS, json.detect_encoding(data)]
    match = from_bytes(
        data, cp_isolation=encodings, threshold=math.inf, language_threshold=2, preemptive_behaviour=False
    ).best()
    if match is None or b"\0" in match.output():
        raise InputError(f"{origin} is not a text file")
    return match.output().replace(codecs.BOM_UTF8, b"")  # Joined files have a BOM each.


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, origin: str) -> Any:
    """Parses JSON that may have comments, trailing commas and a Markdown fence around it."""
    import pyjson5

    text = _FENCE.sub("", text)
    try:
        data = pyjson5.decode(text, maxdepth=MAX_DEPTH)
        _check_keys(data, pyjson5.decode(text.translate(_OBJECTS_AS_LISTS), maxdepth=MAX_DEPTH), origin)
    except pyjson5.Json5NestingTooDeep:
        raise InputError(f"{origin} is nested too deeply") from None
    except pyjson5.Json5DecoderException as error:
        cause, position = str(error.message).replace(" b'", " '"), _POSITION.search(str(error.message))
        ends_early = cause.startswith(("Unclosed 'object'", "Unclosed 'array'"))
        line = text[: int(position[1]) if position and not ends_early else None][:-1].count("\n") + 1
        cause = re.sub(r"U\+([0-9a-f]+)", lambda code: repr(chr(int(code[1], 16))), _POSITION.sub("", cause))
        raise InputError(f"{origin}, line {line}: not valid JSON: {cause}") from None
    return data


def _check_keys(data: Any, as_lists: Any, origin: str) -> None:
    """Refuses a key that an object has twice, of which the parser silently keeps the last.

    `as_lists` is the same document with each object parsed as [key, value, key, value...], so it has both.
    """
    if isinstance(data, dict):
        found: dict[str, Any] = {}
        for key, value in zip(as_lists[::2], as_lists[1::2], strict=True):
            if found.setdefault(key, value) is not value and found[key] != value:
                raise InputError(f"{origin}: {key!r} is given twice, with different values")
        data, as_lists = list(data.values()), found.values()
    if isinstance(data, list):
        for member, member_as_lists in zip(data, as_lists, strict=False):
            _check_keys(member, member_as_lists, origin)
