"""The files that the panel offers. The library itself writes each one."""

import io
import tempfile
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from workbench.fitting import moe_configs
from workbench.fitting.export import FORMATS
from workbench.fitting.public import PublicFittedPolicy, PublicPolicy
from workbench.model.errors import InputError
from workbench.policies.policy import collecting_warnings
from workbench.results.results import Results
from workbench.widgets.state.policies import PolicyEntry
from workbench.widgets.state.sources import Part

File = tuple[str, bytes]
"""A name and the content."""


class Offer(NamedTuple):
    label: str
    file: str
    about: str


RESULTS = {
    "best": Offer("Best kernels", "best_kernels.csv", "The winner for each shape"),
    "rows": Offer("Every row", "results.csv", "Each kernel on each shape"),
    "parquet": Offer("Parquet", "results.parquet", "Every row, with its column types"),
    "ck": Offer("CK's columns", "results_ck.csv", "As CK's drivers write results"),
}
_SINGLE_FILES = {
    "json": Offer("Policy file", "policy.json", "For load_policy and matmul"),
    "csv": Offer("Table", "policy.csv", "The pick for each fitted shape"),
    "python": Offer("Python", "selector.py", "A function that needs no package"),
    "cpp": Offer("C++", "selector.hpp", "A header that needs no library"),
}
_TOOLS = {"vllm": "vLLM", "sglang": "SGLang", "aiter": "AITER", "moe": "MoE", "triton": "Triton"}


def results_offers(part: Part) -> dict[str, Offer]:
    """Kernels that were only compiled have no winners, and no times for CK's columns."""
    return {kind: offer for kind, offer in RESULTS.items() if part.timed or kind in ("rows", "parquet")}


def results_file(results: Results, kind: str) -> File:
    def write(path: Path) -> None:
        if kind == "parquet":
            results.to_parquet(path)
        else:
            results.to_csv(path, best=kind == "best", ck=kind == "ck")

    return _written(RESULTS[kind].file, write)


def policy_file(policy: PublicPolicy, form: str, db: str | None) -> tuple[File, list[str]]:
    """The file, and what its user should know. Only as JSON is a model more than a table of its picks.

    `db` is the store of the results shown, by whose times an MoE layer's configs are chosen.
    """
    problems, db = None, db if form in moe_configs.FORMATS else None
    if isinstance(policy, PublicFittedPolicy) and policy.selector.kind == "model" and form != "json":
        problems = list(map(policy.scope.problem, policy.shapes))
    with collecting_warnings(said := list[str]()):
        file = _written(_offer(form).file, lambda path: policy.export(path, form, problems=problems, db=db))
    return file, said


@lru_cache(maxsize=4)
def policy_offers(entry: PolicyEntry, part: Part) -> tuple[dict[str, Offer], dict[str, str]]:
    """The formats that this policy can be written in, and by label why the others cannot."""
    offers, refused = {}, {}
    for form in FORMATS if entry.policy else ():
        try:
            if entry.policy and not (entry.fitted and form in _SINGLE_FILES):  # The others suit only some.
                policy_file(entry.policy, form, part.source.db)
            offers[form] = _offer(form)
        except InputError as error:
            refused[_offer(form).label] = str(error)
    return offers, refused


def _offer(form: str) -> Offer:
    tool = " ".join(_TOOLS.get(word, word) for word in form.split("-"))
    return _SINGLE_FILES.get(form) or Offer(tool, f"{form}_configs", "A folder of configs, zipped")


def _written(name: str, write: Callable[[Path], object]) -> File:
    """What `write` writes to a path of this name. A folder is packed into a zip file."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, name))
        if path.is_file():
            return name, path.read_bytes()
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(path.rglob("*")):
                archive.write(file, file.relative_to(path))
        return f"{name}.zip", packed.getvalue()
