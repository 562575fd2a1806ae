"""The interface of every policy, and the scope that a policy covers."""

import html
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from workbench.model.columns import GROUPING, SETTING
from workbench.model.handles import FoundById
from workbench.model.problem import DIMS, LABELS, Problem, without_defaults
from workbench.model.reading import UNKNOWN, device_in_words, mode_in_words
from workbench.model.routing import MAX_EXPERTS
from workbench.model.spec import GemmSpec
from workbench.policies.candidate import Candidate, Shape, named_sizes, shape_of

_REMEMBERED_PICKS = 2**16
_BARE = {*DIMS, *GROUPING, *LABELS}


class PolicyWarning(UserWarning):
    """A policy is used on another device, or with other code, than it was fitted on."""


_collected: ContextVar[list[str] | None] = ContextVar("policy_warnings", default=None)


def warn(message: str) -> None:
    if (collected := _collected.get()) is None:
        warnings.warn(message, PolicyWarning, stacklevel=3)
    else:
        collected.append(message)


@contextmanager
def collecting_warnings(messages: list[str]) -> Iterator[None]:
    """Diverts this thread's policy warnings to `messages`. `catch_warnings` would take every thread's."""
    token = _collected.set(messages)
    try:
        yield
    finally:
        _collected.reset(token)


@dataclass(frozen=True)
class Scope:
    """What one policy is for: one kind of GEMM, on one device, in one timing mode."""

    device: str
    arch: str
    cu_count: int
    mode: str
    spec: GemmSpec

    @classmethod
    def of(cls, problem: Problem, device: str, arch: str, cu_count: int, mode: str) -> "Scope":
        return cls(device, arch, cu_count, mode, problem.spec)

    def __getattr__(self, name: str) -> Any:
        """Each of `spec.options`, such as `dtype` or `layout`, is an attribute of the scope too."""
        if name == "spec" or name not in self.spec.options:  # While it is unpickled, it has no spec yet.
            raise AttributeError(f"a scope has no attribute {name!r}")
        return self.spec.options[name]

    @property
    def dims(self) -> list[str]:
        """The names of the sizes in its shapes."""
        return list(DIMS if self.spec.grouped else DIMS[: 3 + self.spec.batched])

    @property
    def filters(self) -> dict[str, Any]:
        """The values that select its rows in a store."""
        spec = self.spec
        where = {"device": self.device, "arch": self.arch, "cu_count": self.cu_count, "mode": self.mode}
        spelt = {"d_operands": "+".join(spec.d_operands), "activation": spec.epilogue.activation or ""}
        return where | spec.options | spelt | {"batched": spec.batched, "grouped": spec.grouped}

    def kind_matches(self, filters: Mapping[str, Any]) -> bool:
        """Whether its kind of GEMM has the value, or one of the listed values, of each of these filters."""
        wanted = {
            name: v if isinstance(v, list) else [v] for name, v in filters.items() if name not in SETTING
        }
        return all(self.filters[name] in values for name, values in wanted.items())

    def problem(self, shape: Shape, weight: float = 1.0, routed_like: Problem | None = None) -> Problem:
        """A grouped one has the default routing and one expert a token, or else those of `routed_like`."""
        options: dict[str, Any] = named_sizes(shape) | self.spec.options
        if routed_like and self.spec.grouped:
            options |= {"experts_per_token": routed_like.experts_per_token, "routing": routed_like.routing}
        return Problem(weight=weight, **options)

    def has_shape(self, shape: Shape) -> bool:
        """Whether a GEMM of this kind can have these sizes. A gated activation needs an even N."""
        spec, (_, n, _, batch, experts) = self.spec, named_sizes(shape).values()
        alike = (batch > 1, experts > 1) == (spec.batched, spec.grouped)
        return alike and experts <= MAX_EXPERTS and not (spec.epilogue.gated and n % 2)

    def spec_of(self, problem: Problem) -> GemmSpec:
        """A problem's spec, with this scope's dtype if it has none."""
        return (problem if problem.dtype else problem.with_dtype(self.spec.dtype)).spec

    def hint(self, problem: Problem) -> str:
        """The end of a message, if it is the problem's sizes that do not suit this kind of GEMM."""
        if self.spec.batched and problem.batch == 1:
            return "; give a batch size above 1, with --batch or Problem(..., batch=)"
        if self.spec.grouped and problem.experts == 1:
            return "; give the number of experts, with --experts or Problem(..., experts=)"
        odd = self.spec.epilogue.gated and problem.N % 2
        return f"; {self.spec.epilogue.activation} needs an even N" if odd else ""

    def covers(self, problem: Problem) -> bool:
        """Bare sizes are taken to be of this kind, and a problem with no dtype to have this one."""
        if without_defaults(problem).keys() <= _BARE:
            return self.has_shape(shape_of(problem))
        return self.named_kind(problem) == self.spec

    def named_kind(self, problem: Problem) -> GemmSpec | None:
        """As `spec_of`. None for bare sizes, and for an output type that this scope's dtype cannot give."""
        spec, bare = self.spec_of(problem), without_defaults(problem).keys() <= _BARE
        return None if bare or problem.out_dtype not in (None, spec.out_dtype) else spec

    def takes_sizes_of(self, problem: Problem) -> bool:
        """Whether a problem can stand for its sizes alone: it has no feature that this scope lacks.

        Its D operands may differ, because only some of a model's layers have a bias.
        """
        features = self.spec_of(problem).features
        return self.has_shape(shape_of(problem)) and features.items() <= self.spec.features.items()

    def foreign(self, other: "Scope") -> str | None:
        """The end of a warning if `other` is on another device, to follow the policy's name."""
        if (self.device, self.arch, self.cu_count) == (other.device, other.arch, other.cu_count):
            return None
        return f"was fitted on {self.where}, not on {other.where}: it may pick badly there"

    @property
    def reference_only(self) -> bool:
        return self.spec.reference_only

    @property
    def where(self) -> str:
        name = device_in_words(self.device or UNKNOWN)
        # An imported file may give only an architecture, which then names the device too.
        facts = [self.arch] * (self.arch not in (name, UNKNOWN))
        facts += [f"{self.cu_count} CUs"] * bool(self.cu_count)
        return f"{name} ({', '.join(facts)})" if facts and self.arch != "cpu" else name

    @property
    def what(self) -> str:
        return str(self.spec)

    def __str__(self) -> str:
        return f"{self.what} on {self.where}, {mode_in_words(self.mode)}"


@dataclass(frozen=True)
class Pick:
    """A policy's answer. For the vendor's library, `kernel` and `family` are "vendor"."""

    kernel: str
    family: str
    knobs: Mapping[str, Any]
    why: str

    def __str__(self) -> str:
        return self.kernel


class Decision(NamedTuple):
    """A pick as the workbench itself uses it, with the whole candidate."""

    kernel: Candidate
    why: str


class Policy(FoundById, ABC):
    """Maps a shape to a legal kernel or to the vendor's library. `print(policy)` shows how."""

    name: str

    def pick(self, m: int | Problem, n: int | None = None, k: int | None = None) -> Pick:
        """The kernel for M, N and K, or for a Problem, which can have a batch or experts. Answers are cached.

        For a problem of another kind, a fitted policy lends its ranking where its kernels are legal, and
        otherwise picks the vendor's library. `why` says which.
        """
        try:
            return self._remembered[m, n, k]
        except (KeyError, TypeError):
            pass
        problem = m if isinstance(m, Problem) else Problem(m, n, k)  # type: ignore[arg-type]
        ((kernel, why),) = self._choose([problem])
        if len(self._remembered) >= _REMEMBERED_PICKS:
            self._remembered.clear()
        pick = Pick(kernel.name, kernel.family, kernel.config, why)
        self._remembered[(m, n, k) if problem is m else shape_of(problem)] = pick
        return pick

    @abstractmethod
    def _choose(self, problems: Sequence[Problem]) -> list[Decision]:
        """Picks for many problems at once, because asking a kernel file's `reject` starts a worker."""

    @cached_property
    def _remembered(self) -> dict[tuple[object, ...], Pick]:
        return {}

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def picked_kernels(policy: Policy, problems: Sequence[Problem]) -> list[Candidate]:
    """A policy's kernel for each problem. It is a function so that policies get no more public methods."""
    return [decision.kernel for decision in policy._choose(problems)]
