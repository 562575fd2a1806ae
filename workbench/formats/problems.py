"""Reading problems from any source. A file's format is recognised by its content, never by its name."""

import gc
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench.formats.document import Document, Sheet, Source, as_text, existing_file, is_frame, open_file
from workbench.formats.kinds import kind_of
from workbench.formats.models import config, trace
from workbench.formats.models.layers import Deployment
from workbench.formats.tables import cells
from workbench.formats.tables.table import InputTable, add_record, find_table, read_table
from workbench.formats.tally import Notes, Problems, Tally, warn_of
from workbench.formats.tools import aiter, ckprofiler, hipblaslt, inductor, recognition, rocblas, tunableop
from workbench.formats.tools.benchmarks import add_problems
from workbench.formats.tools.logs import read_log
from workbench.model.errors import InputError, one_line
from workbench.model.paths import bundled
from workbench.model.problem import Problem
from workbench.model.text import parse_json

ProblemSource = Problem | str | os.PathLike[str] | Iterable[Any]
TokenCounts = int | str | Iterable[int]

_LISTED = re.compile(rb'\A\s*+\[|"problems"\s*:', re.IGNORECASE)
"""Tells a JSON list of problems from hipBLASLt's profile, which has a mapping on each line."""
_PASTED = "the shapes"
_TIMES = re.compile(r"[ \t]*+[xX\u00d7*][ \t]*+")
_TYPED = re.compile(_TIMES.pattern.join([r"([+-]?\d{1,18})"] * 3))
"""A shape that is typed as MxNxK."""


def suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("data", "suites").glob("*.csv"))}


def load_problems(
    source: ProblemSource,
    *,
    dtype: str | None = None,
    layout: str | None = None,
    d_operands: Iterable[str] | None = None,
    fast_accumulation: bool | None = None,
    batch: int | None = None,
    activation: str | None = None,
    accumulate: bool | None = None,
    out_dtype: str | None = None,
    experts: int | None = None,
    experts_per_token: int | None = None,
    routing: str | Iterable[int] | None = None,
    tp: int = 1,
    ep: int | None = None,
    m: TokenCounts | None = None,
    backward: bool = False,
) -> Problems:
    """Reads a list of problems. A problem that is given twice comes once, with its weights added.

    Rows that cannot be used, such as complex GEMMs, are counted in the list's `notes`, and in a warning.

    Args:
        source: A file or its text (a table, a log, a profiler's trace, a model's config.json), a PyTorch
            model, a suite's name, text such as "4096x4096x4096,16x7168x2048", a DataFrame, an (M, N, K)
            tuple, a Problem, or a list of these.
        dtype, layout, d_operands, fast_accumulation, batch, activation, accumulate, out_dtype: Replace the
            source's own in every problem. None keeps the source's, and `activation=""` removes it.
        experts, experts_per_token, routing: The same, for grouped GEMMs. M stays the number of all the rows.
        tp: For a model: the tensor-parallel size.
        ep: For a model: the expert-parallel size, which may be 1. With it, the routed experts come
            as grouped GEMMs. With None, they come as the plain GEMMs of one expert.
        m: For a model: the token counts, as a list or as "1,16,256". By default 18, from 1 to 4096.
        backward: For a model: add the GEMMs of the backward pass.
    """
    if d_operands is not None and not isinstance(d_operands, str):
        d_operands = tuple(d_operands)
    options: dict[str, Any] = {"layout": layout, "d_operands": d_operands, "batch": batch}
    options |= {
        "fast_accumulation": fast_accumulation,
        "activation": activation,
        "accumulate": accumulate,
        "out_dtype": out_dtype,
    }
    changes: dict[str, Any] = {name: value for name, value in options.items() if value is not None}

    def change(problem: Problem) -> Problem:
        problem = problem if dtype is None else problem.with_dtype(dtype)
        return replace(problem, **changes) if changes else problem

    tally = Tally(Notes(), change)
    deployment = _deployment(tp, ep, config.DEFAULT_M if m is None else m, backward)
    reader = _Reader(tally, deployment, lambda tokens, problem: tally.add_layer(problem))
    problems = reader.read_all(source, m is not None, ep is not None)
    warn_of(problems.notes)
    grouping = {"experts": experts, "experts_per_token": experts_per_token, "routing": routing}
    given = {name: value for name, value in grouping.items() if value is not None}
    return _regrouped(problems, given) if given else problems


def for_model(source: Any, tp: int, ep: int | None, m: TokenCounts | None) -> Any:
    """For the functions that take these options beside their problems. Without them, `source` stays as is."""
    if tp == 1 and ep is None and m is None:
        return source
    if source is None:
        raise InputError("tp, ep and m describe a model, so give its config as the problems too")
    return load_problems(source, tp=tp, ep=ep, m=m)


class Workload(NamedTuple):
    calls: list[tuple[int | None, Problem]]
    """Each layer's problem, with the token count that it is for, or None if the source is no model."""
    notes: list[str]
    left_to_pytorch: dict[str, str]
    """For the name of each of a model's layers that `accelerate` does not run, the reason."""


def load_workload(
    source: Any, tp: int, ep: int, m: TokenCounts | None, default_m: TokenCounts, backward: bool
) -> Workload:
    """As `load_problems`, but a model's layers stay apart, and are fused as `accelerate` runs them."""
    calls: list[tuple[int | None, Problem]] = []
    deployment = replace(_deployment(tp, ep, default_m if m is None else m, backward), accelerated=True)
    reader = _Reader(Tally(Notes()), deployment, lambda *call: calls.append(call))
    others = reader.read_all(source, m is not None, ep != 1)
    warn_of(others.notes, stacklevel=4)
    return Workload([*calls, *((None, problem) for problem in others)], others.notes, reader.left_to_pytorch)


def _deployment(tp: int, ep: int | None, m: TokenCounts, backward: bool) -> Deployment:
    ranks = cells.size(str(tp), "tp"), None if ep is None else cells.size(str(ep), "ep")
    return Deployment(config.token_counts(m), *ranks, bool(backward))


def _regrouped(problems: Problems, grouping: dict[str, Any]) -> Problems:
    """Replaces the options of a grouped GEMM. They come last, since checking them needs each real M."""
    if "experts" not in grouping and all(problem.experts == 1 for problem in problems):
        raise InputError(f"{' and '.join(grouping)} given, but no problem is grouped; give experts too")
    tally = Tally(Notes())
    for problem in problems:
        if grouping.get("experts", problem.experts) == 1:
            tally.add_problem(replace(problem, experts=1, experts_per_token=1, routing=None))
        else:
            tally.add_problem(replace(problem, **grouping))
    return Problems(tally.problems(), problems.notes)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector. Reading makes no cycles, and the search takes a fifth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass
class _Reader:
    tally: Tally
    deployment: Deployment
    add_layer: Callable[[int, Problem], None]
    """Takes a token count, and the problem of one of a model's layers."""
    met_a_model: bool = False
    left_to_pytorch: dict[str, str] = field(default_factory=dict)

    def read_all(self, source: Any, m_given: bool, ep_given: bool) -> Problems:
        """Reads the source, and gives the tally's problems."""
        options = {"tp and m": self.deployment.tp != 1 or m_given, "ep": ep_given}
        try:
            with _collector_paused():
                self.read(source)
                for names, given in (options | {"backward": self.deployment.backward}).items():
                    if given and not self.met_a_model:
                        self.tally.notes.say(names, "unused, since no source is a model's config")
                problems = self.tally.problems()
        except RecursionError:
            raise InputError("the problems are nested too deeply") from None
        if not problems and not self.met_a_model:
            named = ", ".join(map(str, source)) if isinstance(source, list) else source
            empty = "the empty list" if isinstance(source, list) and not source else "the empty text"
            what = f"no problems in {one_line(str(named)[:1000], 200) or empty}"
            raise InputError("; ".join([what, *problems.notes[:3]]))
        return problems

    def read(self, source: Any) -> None:
        if isinstance(source, Problem):
            self.tally.add_problem(source)
        elif isinstance(source, str | os.PathLike):
            for opened in self._open(os.fspath(source), isinstance(source, str)):
                self._read_source(opened)
        elif config.is_module(source):
            self._add_model(partial(config.read_module, source), type(source).__name__)
        elif config.is_config_object(source):
            self._read_model(source.to_dict(), type(source).__name__)
        elif is_frame(source):
            self._read_source(Sheet.of_frame(source))
        elif isinstance(source, Mapping):
            named = {cells.column_name(key): value for key, value in source.items()}
            if "problems" in named:
                self.read(named["problems"])
            elif not self._read_model(dict(source), "the config"):
                if named.keys().isdisjoint("mnk"):
                    keys = one_line(", ".join(map(str, source)), 120) or "none"
                    raise InputError(
                        f"the dict is neither a model's config nor a problem with M, N and K; keys: {keys}"
                    )
                add_record(source, _PASTED, self.tally)
        elif not isinstance(source, Iterable) or isinstance(source, bytes):
            accepted = "a Problem, (M, N, K), text, a file or a suite"
            raise InputError(f"cannot read problems from {one_line(repr(source), 80)}; accepted: {accepted}")
        elif (items := list(source)) and all(map(_is_number, items)):
            if len(items) != 3:
                raise InputError(f"a shape is (M, N, K), not {one_line(tuple(items), 80)}")
            self.tally.add_problem(Problem(*items))
        else:
            for item in items:
                self.read(item)

    def _open(self, source: str, may_be_text: bool) -> list[Source]:
        if path := existing_file(source) or suites().get(source.strip()) or config.config_in(source):
            return open_file(path, self.tally.notes)
        if may_be_text:
            text = Document.of_text(source, _PASTED)
            typed = _TYPED.search(source) and not Path(source.strip()).suffix[1:].isalpha()
            signed = any(tool.SIGN.search(text.data) for tool in (inductor, ckprofiler))
            known = signed or text.is_json() or tunableop.first_row(text)
            if "\n" in source.strip() or typed or known or recognition.logs_in(text.data):
                return [text]
        accepted = f"a file, a suite ({', '.join(suites())}) or a list of MxNxK"
        raise InputError(f"problems {one_line(source, 120)!r} is not {accepted}")

    def _read_source(self, source: Source) -> None:
        if isinstance(source, Document) and trace.is_trace(source):
            trace.read_trace(source, self.tally)
        elif tunableop.first_row(source):
            tunableop.read_calls(source, self.tally)
        elif isinstance(source, Sheet):
            self._read_sheet(source)
        else:
            self._read_document(source)

    def _read_benchmark(self, source: Source, table: InputTable | None) -> bool:
        """Reads `source` if it is what a benchmark or a tuner printed, and says whether it was."""
        if (gemms := recognition.timed_gemms(source, table, self.tally.notes)) is not None:
            add_problems(source.origin, gemms, self.tally)
        return gemms is not None

    def _read_sheet(self, sheet: Sheet) -> None:
        if self._read_benchmark(sheet, table := find_table(sheet)):
            return
        if table:
            read_table(aiter.tuned_table(table) or table, self.tally)
            return
        text = as_text(sheet)
        if logs := recognition.logs_in(text.data):  # Its cells may hold a log's lines, or typed shapes.
            read_log(text, logs, self.tally)
        elif sheet.in_workbook and not _TYPED.search(sheet.head()[0]):
            self.tally.notes.say(sheet.origin, "left out: no header with M, N and K was found")
        else:
            _read_typed(text, self.tally)

    def _read_document(self, document: Document) -> None:
        tally, origin, is_json = self.tally, document.origin, document.is_json()
        is_list = is_json and _LISTED.search(document.data) and document.data.rstrip().endswith((b"}", b"]"))
        logs = [] if is_list else recognition.logs_in(document.data)
        if printed := hipblaslt.printed_times(document, tally.notes):
            if logs:
                tally.notes.say(origin, "only the GEMMs whose times hipblaslt-bench printed are read")
            self._read_sheet(printed)
            return
        table = None if is_json else find_table(document)
        if logs and table and table.has_rows:
            # A table's cells may quote a log, and a log may hold a table: the first to start decides.
            logs = logs if recognition.logs_in("".join(document.head()[: table.header_line]).encode()) else []
        # A server's log may also hold Inductor's blocks, whose GEMMs are among the calls that it logged.
        if logs and not rocblas.has_times(document) and read_log(document, logs, tally):
            if inductor.SIGN.search(document.data):
                tally.notes.say(origin, "only its calls are read, and not Inductor's AUTOTUNE blocks")
            return
        if self._read_benchmark(document, table):
            if logs:
                tally.notes.say(origin, "only the GEMMs whose times were printed are read")
            return
        recognition.refuse_by_name(document, table)
        if logs:
            tally.notes.say(origin, f"it holds {logs[-1].name}, but no GEMM")
        elif table:
            read_table(aiter.tuned_table(table) or table, tally)
        elif not is_json:
            _read_typed(document, tally)
        elif not self._read_model(data := parse_json(document.lines().read(), origin), origin):
            _read_json(data, origin, tally)

    def _read_model(self, data: Any, origin: str) -> bool:
        """Reads `data` if it is a model's config, and says whether it was."""
        if config.language_model(data) is None:
            config.refuse_adapter(data, origin)
            return False
        path = existing_file(origin)
        self._add_model(partial(config.read_config, data, path and path.parent), origin)
        return True

    def _add_model(self, read: Callable[[Deployment], config.ModelGemms], origin: str) -> None:
        try:
            found = read(self.deployment)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        for tokens, problem in found.problems:
            self.add_layer(tokens, problem)
        for note in found.notes:
            self.tally.notes.say(origin, note)
        self.left_to_pytorch |= found.left_to_pytorch
        self.met_a_model = True


def _is_number(item: Any) -> bool:
    return hasattr(item, "__float__") and not hasattr(item, "__len__")


def _read_typed(document: Document, tally: Tally) -> None:
    """Reads shapes that are typed as MxNxK."""
    kind, is_one_line = kind_of([], None, "rcr"), b"\n" not in document.data.strip()
    for number, line in enumerate(document.lines(), 1):
        for word in re.findall(r'[^\s,;"]+', _TIMES.sub("x", " ".join(line.partition("#")[0].split()))):
            try:
                if (shape := _TYPED.fullmatch(word)) is None:
                    raise InputError(
                        f"{one_line(word, 40)!r} is not a shape; accepted: MxNxK, "
                        "a table with columns named M, N and K, "
                        "a model's config.json, a profiler's trace, "
                        "or what AITER, hipBLASLt, rocBLAS, cuBLASLt, TunableOp, "
                        "Inductor, ckProfiler or the CUTLASS profiler wrote"
                    )
                tally.add(document.origin, number, cells.sizes(*shape.groups()), kind, 1.0)
            except InputError as error:
                cause = f"{word}: {error}" if shape else error
                where = document.origin if is_one_line else f"{document.origin}, line {number}"
                raise InputError(f"{where}: {cause}") from None


def _read_json(data: Any, origin: str, tally: Tally) -> None:
    """Reads a list of problems in JSON, such as CK's."""
    if isinstance(data, dict):
        named = {cells.column_name(key): value for key, value in data.items()}
        data = [data] if {"m", "n", "k"} <= set(named) else named.get("problems")
    if not isinstance(data, list):
        raise InputError(
            f'{origin} has no problems; accepted: {{"problems": [{{"M": 1, "N": 2, "K": 3}}]}}, '
            "or a model's config"
        )
    for number, entry in enumerate(data, 1):
        try:
            if isinstance(entry, list) and len(entry) == 3:
                entry = dict(zip("MNK", entry, strict=True))
            if not isinstance(entry, dict):
                raise InputError("it needs M, N and K")
            add_record(entry, origin, tally)
        except InputError as error:
            raise InputError(f"{origin}, problem {number}: {error}") from None
