"""Text and JSON as people save them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from workbench.model.errors import InputError

MAX_FILE_BYTES = 256 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = b"" if (size := path.stat().st_size) > MAX_FILE_BYTES else file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise InputError(f"{path} is too large; accepted: at most {MAX_FILE_BYTES // 2**20} MB")
    return decode(data, str(path))


def decode(data: bytes, origin: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows text, with every line ending as a newline."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{origin} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, origin: str) -> Any:
    """JSON that may hold comments and trailing commas. A key given twice is refused, not overwritten."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise InputError(f"{origin}: {key!r} is given twice, with different values")
        return found

    for noise in (_COMMENT, _TRAILING_COMMA):
        text = noise.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise InputError(f"{origin}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply") from None
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{origin} holds a number with too many digits") from None
