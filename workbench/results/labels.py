"""What to call each row's problem, and which columns tell a table's problems apart."""

import zlib
from functools import cache

import pandas as pd

from workbench.model import columns
from workbench.model.datatypes import DATATYPES
from workbench.model.problem import DEFAULTS
from workbench.model.routing import ROUTINGS
from workbench.results.caveats import baseline_jobs

_LONGEST_ROUTING = 24


def shape_labels(rows: pd.DataFrame) -> pd.Series:
    """A label for each row's problem, such as "16x7168x2048" or "64x64x128 (batch 8, gelu, to fp32)"."""
    kinds = kind_labels(rows)
    sizes = rows["M"].astype(str) + "x" + rows["N"].astype(str) + "x" + rows["K"].astype(str)
    return sizes + (" (" + kinds + ")").where(kinds != "", "")


def kind_labels(rows: pd.DataFrame) -> pd.Series:
    """The part of each row's label in brackets, or "" for a plain GEMM. Absent columns count as defaults."""
    known = rows.reindex(columns=["dtype", *columns.KIND]).astype(object)
    values = known.where(known.notna(), "").itertuples(index=False, name=None)
    return pd.Series([", ".join(_kind_phrases(*each).values()) for each in values], rows.index, str)


def kind_columns(rows: pd.DataFrame) -> list[str]:
    """The columns that a table of these rows needs beside M, N, K and dtype, to say what each problem is."""
    problems = rows[["dtype", *columns.KIND]].drop_duplicates().itertuples(index=False)
    unusual = {name for each in problems for name in _kind_phrases(*each)}
    varies = rows.groupby("dtype")[columns.PROBLEM[4:]].nunique().max() > 1
    return [name for name in varies.index if name in unusual or varies[name]]


def job_column(rows: pd.DataFrame) -> list[str]:
    """The column that a table of these rows' speedups needs, if some are over another job."""
    return ["baseline_job"] * bool(baseline_jobs(rows))


def _grouping_phrase(column: str, value: str) -> str:
    """Such as "128 experts", "top 8" or "skewed". A long list of rows is shown by its checksum."""
    if column != "routing":
        return f"{value} experts" if column == "experts" else f"top {value}"
    if value in ROUTINGS:
        return value
    return f"rows {value}" if len(value) <= _LONGEST_ROUTING else f"routing {zlib.crc32(value.encode()):08x}"


@cache
def _kind_phrases(dtype: str, *values: object) -> dict[str, str]:
    """A phrase for each of `columns.KIND` whose value is not the default."""
    defaults = DEFAULTS | {"out_dtype": DATATYPES[dtype].outputs[0] if dtype in DATATYPES else dtype}
    phrases = {}
    for name, value in zip(columns.KIND, values, strict=True):
        if value in ("", defaults[name]):
            continue
        if name in columns.GROUPING:
            phrases[name] = _grouping_phrase(name, str(value))
        elif isinstance(value, str):
            phrases[name] = f"to {value}" if name == "out_dtype" else value
        else:
            phrases[name] = name if isinstance(defaults[name], bool) else f"{name} {value}"
    return phrases
