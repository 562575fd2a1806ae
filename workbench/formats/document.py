"""Whatever a user gives, as lines of text. A workbook's sheets and a Parquet file become tab-separated."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from workbench.formats import sheets
from workbench.formats.notes import Notes
from workbench.formats.text import as_utf8, check_size, read_bytes
from workbench.model.errors import InputError

SQLITE = b"SQLite format 3\0"

_HEAD_LINES = 100
_HEAD_BYTES = 2**20
_COLOURS = re.compile(rb"\x1b\[[\d;]*m")
_FENCE = re.compile(rb"```\w*(?=[ \t]*(?:[\r\n]|\Z))")
_JSON = re.compile(
    rb"""(?: \s++ | //.*+ | /\*(?s:.*?)\*/ )*+
    (?: \{\s*+ (?: ["'}/] | \w+\s*: | \Z ) | \[\s*+ (?: [{\[\]/"] | [\d\s,]*+\]\s*+\Z ) )""",
    re.VERBOSE,
)
_REFUSED = {
    SQLITE: "is a database, not a list of shapes; `gemm-workbench results` writes a store's rows as CSV",
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel file; save it as .xlsx or CSV",
    **dict.fromkeys([b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], "is compressed; unpack it first"),
}


@dataclass(frozen=True, eq=False)
class Document:
    origin: str
    """What messages call it."""
    data: bytes
    """UTF-8."""
    is_sheet: bool = False

    @classmethod
    def of_text(cls, text: str, origin: str) -> "Document":
        check_size(len(text), origin)
        return cls(origin, _plain(as_utf8(text.encode(errors="replace"), origin)))

    @classmethod
    def of_frame(cls, frame: Any) -> "Document":
        return cls("the DataFrame", sheets.frame_text(frame))

    def lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8")

    def text(self) -> str:
        return io.TextIOWrapper(io.BytesIO(self.data), encoding="utf-8").read()

    def head(self) -> list[str]:
        """The lines in which a header is looked for."""
        start = io.TextIOWrapper(io.BytesIO(self.data[:_HEAD_BYTES]), encoding="utf-8", errors="replace")
        return list(islice(start, _HEAD_LINES))

    def is_json(self) -> bool:
        """By how it starts. A log's `[INFO]` is no list, and a title in braces no object."""
        return bool(_JSON.match(self.data))

    def error(self, line: int, cause: object) -> InputError:
        return InputError(f"{self.origin}, line {line}: {cause}")


def existing_file(name: str) -> Path | None:
    """`os.path` answers no where `Path` raises, as for pasted text that is too long for a name."""
    path = os.path.expanduser(name.strip()) if "\0" not in name else ""  # noqa: PTH111
    return Path(path) if os.path.exists(path) and not os.path.isdir(path) else None  # noqa: PTH110, PTH112


def is_frame(source: Any) -> bool:
    return hasattr(source, "to_csv") and hasattr(source, "columns")


def open_documents(path: Path, notes: Notes) -> list[Document]:
    """One for a file, or one for each sheet of a workbook."""
    data, origin = read_bytes(path), str(path)
    for mark, why in _REFUSED.items():
        if data.startswith(mark):
            raise InputError(f"{origin} {why}")
    if data.startswith(b"PK\3\4"):
        return [Document(name, text, is_sheet=True) for name, text in sheets.workbook(data, origin, notes)]
    if data.startswith(b"PAR1") and b"\0" in data:
        return [Document(origin, sheets.parquet_text(data, origin))]
    return [Document(origin, _plain(as_utf8(data, origin)))]


def _plain(data: bytes) -> bytes:
    """Without what copying from a terminal, a chat or a web page adds."""
    if b"\x1b" in data:
        data = _COLOURS.sub(b"", data)
    if b"`" in data:
        data = _FENCE.sub(b"", data)
    return data if data.isascii() else data.replace("\u00a0".encode(), b" ")
