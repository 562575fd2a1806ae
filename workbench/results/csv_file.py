"""Writing a DataFrame as CSV or Parquet."""

import io
import os
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.model.errors import InputError, StoreError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SQLITE_HEADER = b"SQLite format 3\0"


def csv_text(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_string_dtype(dtype)]
    safe = frame.assign(**{name: frame[name].astype(object).map(_as_text) for name in texts})
    return safe.rename(columns=_as_text).to_csv(index=False, float_format="%.7g", lineterminator="\n")


def check_writable(path: Path) -> None:
    """For finding out before a long sweep, not after it."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                    raise InputError(f"{path} is a database; a table would overwrite it")
        if not _is_stream(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    _write(csv_text(frame).encode(), path)


def write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """A Parquet column has one type, so a knob that mixes numbers and words becomes text."""
    untyped = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_object_dtype(dtype)]
    mixed = [name for name in untyped if len(set(map(type, frame[name].dropna()))) > 1]
    data = io.BytesIO()
    frame.astype(dict.fromkeys(mixed, "string")).to_parquet(data, index=False)
    _write(data.getvalue(), path)


def _write(data: bytes, path: Path) -> None:
    """By rename, so that a full disk leaves an earlier file whole."""
    check_writable(path)
    target = path if _is_stream(path) else path.resolve()
    staged = path if _is_stream(path) else target.with_name(f".{target.name}.{os.getpid()}")
    try:
        staged.write_bytes(data)
        if staged != target:
            staged.replace(target)
    except OSError as error:
        if staged != target:
            staged.unlink(missing_ok=True)
        raise StoreError(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    return str(path) in ("/dev/stdout", "/dev/stderr") or (path.exists() and not path.is_file())


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
