"""Writing tables and exports. A full disk never leaves half of a file."""

import io
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.model import columns
from workbench.model.errors import InputError, StoreError
from workbench.model.problem import problem_of
from workbench.model.reading import Status
from workbench.results.database import is_database
from workbench.toolchains.scratch import scratch_folder

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_STAGING = ".export-gemm-workbench-"
_RAN = (Status.OK, Status.MISMATCH, Status.ZERO)


def csv_text(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_string_dtype(dtype)]
    safe = frame.assign(**{name: frame[name].astype(object).map(_as_text) for name in texts})
    return safe.rename(columns=_as_text).to_csv(index=False, float_format="%.7g", lineterminator="\n")


def check_target(path: Path, force: bool) -> None:
    """Refuses a path that cannot be written, or that exists without `force`. Call it before long work."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.is_file() and is_database(path):
            raise InputError(f"{path} is a database, and is never overwritten")
        if not _is_stream(path):
            if path.exists() and not force:
                raise InputError(f"{path} exists; --force (force=True) replaces it")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    check_target(path, force=True)


def write_files(contents: Mapping[Path, str | bytes], force: bool) -> list[Path]:
    """Writes every file under another name first, so that a full disk leaves all the earlier ones whole."""
    for path in contents:
        check_target(path, force)
    staged: dict[Path, Path] = {}
    try:
        with ExitStack() as scratch:
            for path, content in contents.items():
                target = place = path
                if not _is_stream(path):
                    target = path.resolve()
                    place = scratch.enter_context(scratch_folder(target.parent, _STAGING)) / "file"
                    staged[place] = target
                place.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
            for place, target in staged.items():
                place.replace(target)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    return list(contents)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    write_files({path: csv_text(frame)}, force=True)


def write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """A Parquet column has one type, so a knob that mixes numbers and words becomes text."""
    untyped = [name for name, dtype in frame.dtypes.items() if pd.api.types.is_object_dtype(dtype)]
    mixed = [name for name in untyped if len(set(map(type, frame[name].dropna()))) > 1]
    data = io.BytesIO()
    frame.astype(dict.fromkeys(mixed, "string")).to_parquet(data, index=False)
    write_files({path: data.getvalue()}, force=True)


def _is_stream(path: Path) -> bool:
    return str(path) in ("/dev/stdout", "/dev/stderr") or (path.exists() and not path.is_file())


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def ck_table(cells: pd.DataFrame) -> pd.DataFrame:
    """The table that CK's drivers write. A kernel that gave no output has no row, and a wrong one no time.

    A batch, experts, an activation, accumulation or an opt-in output type adds columns that CK's table lacks.
    """
    rows = cells[cells["status"].isin(_RAN)]
    ok = rows["status"] == Status.OK
    unchecked = ok & (rows["origin"] == "imported") & rows["error"].isna()
    problems = rows[columns.PROBLEM].drop_duplicates().to_dict("records")
    features = {name for row in problems for name in problem_of(row).spec.features}
    features |= set(columns.GROUPING) if "experts" in features else set()
    return pd.DataFrame(
        {
            "kernel": rows["kernel"],
            "problem_idx": rows.groupby(columns.PROBLEM, sort=False).ngroup(),
            **{name: rows[name] for name in ("M", "N", "K", "device")},
            "latency_ms": rows["latency_us"] / 1e3,
            "tflops": rows["tflops"],
            "non_zero": rows["status"] != Status.ZERO,
            "max_rel": rows["error"],
            "verified": ok.astype("boolean").mask(unchecked),
            **{name: rows[name] for name in columns.PROBLEM if name in features},
        }
    )
