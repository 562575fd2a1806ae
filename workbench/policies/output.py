"""Writing exports. Nothing is replaced unasked, and a full disk leaves no half of a file."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from workbench.model.errors import InputError, StoreError
from workbench.results.csv_file import check_writable

_SQLITE_HEADER = b"SQLite format 3\0"


def check_target(path: Path, force: bool) -> None:
    """For finding out before the work, not after it."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                    raise InputError(f"{path} is a database, and is never overwritten")
            if not force:
                raise InputError(f"{path} exists; --force (force=True) replaces it")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    check_writable(path)


def write_files(texts: Mapping[Path, str], force: bool) -> list[Path]:
    """All are checked, then all are staged, before any is replaced."""
    for path in texts:
        check_target(path, force)
    staged: dict[Path, Path] = {}
    try:
        for path, text in texts.items():
            target = place = path
            if path.is_file() or not path.exists():  # A pipe or a device is written directly.
                target = path.resolve()
                place = Path(tempfile.mkdtemp(prefix=".export-", dir=target.parent), "file")
                staged[place] = target
            place.write_text(text, encoding="utf-8", errors="replace")
        for place, target in staged.items():
            place.replace(target)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for place in staged:
            place.unlink(missing_ok=True)
            place.parent.rmdir()
    return list(texts)
