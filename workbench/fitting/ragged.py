"""Checking a kernel file's kernels on ragged shapes, before a policy may pick them for unmeasured ones.

A kernel that is right on multiples of its tile can forget the last, partial tile. Its `reject` should say so,
but only running it shows whether it does.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, cached_property
from math import isqrt, prod

import numpy as np

from workbench.engine.pool.contention import DeviceLock
from workbench.families.base import Family
from workbench.families.user.family import UserFamily
from workbench.fitting.matrix import Matrix, legality
from workbench.fitting.training_data import TrainingData
from workbench.model.architecture import CPU, Device
from workbench.model.problem import Problem
from workbench.model.reading import Status
from workbench.policies.candidate import (
    CHECKED,
    Candidate,
    Shape,
    SizeRule,
    SizeRules,
    envelope,
    first_legal,
    shape_text,
)
from workbench.policies.fitted import Validation
from workbench.policies.kernel_checks import HUNG, CannotCheckError, Checker
from workbench.policies.kernel_files import caveats, is_kernel_file
from workbench.policies.policy import Scope, warn
from workbench.policies.selectors import Selector
from workbench.toolchains.devices import architecture_of, cpu_device, survey_gpus

_SPARE_KERNELS = 32
"""Once a picked kernel has failed, so many of the next fastest are checked too, to take its place."""
_TWO_TILES = 256
"""A size that spans two tiles, unless a knob suggests larger ones."""
_LARGEST_TILE = 512
_ALIGNMENT = 128
_BATCH_AXIS, _SMALL_BATCH = 3, 4
"""A few GEMMs in a batch, or a few experts, show what many would."""

Fit = tuple[Selector, Validation]


def fit_checked(data: TrainingData, matrix: Matrix, fit: Callable[[Matrix], Fit]) -> Fit:
    """Fits so that each kernel of a kernel file is picked only for sizes like those that it was right on.

    A check may compile its kernel several times. So only the kernels that a first fit picks are checked, and
    the fit is repeated if one of them fails. Warns of each kernel that is kept to fewer shapes.
    """
    own = [kernel for kernel in matrix.kernels if is_kernel_file(kernel.family)]
    if not own:
        return fit(matrix)
    passed, earlier = (_passed_shapes(data, superseded) for superseded in (False, True))
    _warn_of_earlier_versions(earlier, matrix.shapes)
    with closing(RaggedChecks(matrix.scope, data.families)) as checks:
        hoped = {kernel: checks.at_best(kernel, passed[kernel]) for kernel in own}
        selector, validation = fit(_with(matrix, hoped))
        picked = [kernel for kernel in selector.kernels if kernel in hoped]
        pick_on = cache(lambda shape: first_legal(selector.rank(shape)[0], shape))
        found = {}
        for kernel in picked:
            # Its other shapes from an earlier version are like any unmeasured ones, if size rules cover them.
            unproven = [s for s in earlier[kernel] if kernel.only is not None or pick_on(s) == kernel]
            found[kernel] = checks.run(hoped[kernel], passed[kernel], unproven or earlier[kernel][:1])
        if any(kernel.caveat != hoped[kernel].caveat for kernel in found.values()):
            losses = np.fmin.reduce(matrix.loss, axis=0, initial=np.inf)
            others = sorted((k for k in own if k not in found), key=lambda k: losses[matrix.column[k]])
            found = {k: checks.run(hoped[k], passed[k], earlier[k]) for k in picked + others[:_SPARE_KERNELS]}
            why = "faster kernels failed on ragged shapes, and it was not checked"
            found |= {kernel: _confined(kernel, passed[kernel], why) for kernel in others[_SPARE_KERNELS:]}
            selector, validation = fit(_with(matrix, found))
    for sentence in caveats(found[k] for k in dict.fromkeys([*picked, *selector.kernels]) if k in found):
        warn(sentence)
    return selector, validation


def _passed_shapes(data: TrainingData, superseded: bool) -> Mapping[Candidate, list[Shape]]:
    """The shapes that each kernel passed on in a sweep: of its file's present version, or of earlier ones."""
    cells = data.selection.cells
    rows = cells[(cells["status"] == Status.OK) & (data.selection.superseded == superseded)]
    kernels = {(kernel.family, kernel.config.key): kernel for kernel in data.matrix.kernels}
    shapes: dict[Candidate, list[Shape]] = {kernel: [] for kernel in data.matrix.kernels}
    for family, config, *shape in rows[["family", "config", *data.matrix.scope.dims]].to_numpy().tolist():
        if kernel := kernels.get((family, config)):
            shapes[kernel].append(tuple(shape))
    return shapes


def _warn_of_earlier_versions(earlier: Mapping[Candidate, list[Shape]], fitted: Collection[Shape]) -> None:
    for name in dict.fromkeys(kernel.family for kernel in earlier):
        shapes = {shape for kernel in earlier if kernel.family == name for shape in earlier[kernel]}
        if count := len(shapes.intersection(fitted)):
            warn(
                f"the times on {count} of the {len(fitted)} shapes are of an earlier version of {name}. The "
                f"policy runs the version that was swept last; sweep those shapes again to time it there"
            )


def _with(matrix: Matrix, changed: Mapping[Candidate, Candidate]) -> Matrix:
    kernels = tuple(changed.get(kernel, kernel) for kernel in matrix.kernels)
    return replace(matrix, kernels=kernels, legal=legality(kernels, matrix.shapes))


def _confined(kernel: Candidate, passed: Collection[Shape], why: str) -> Candidate:
    """The kernel, for just the shapes that it passed on."""
    sizes = envelope(passed) or kernel.sizes
    return replace(kernel, sizes=sizes, only=frozenset(passed), rules_from="readings", caveat=why)


class RaggedChecks:
    """Checks kernel files' kernels on this machine's device of the scope's architecture."""

    def __init__(self, scope: Scope, families: Mapping[str, Family]) -> None:
        self._scope, self._families, self._resources = scope, families, ExitStack()
        self._checker, self._take_device = cache(self._new_checker), cache(self._wait_for)

    def at_best(self, kernel: Candidate, passed: Collection[Shape]) -> Candidate:
        """The kernel as it will be if it passes every check that can be made here."""
        if kernel.family not in self._families:
            why = f"{kernel.family} was not at hand for a check on ragged shapes; give it with --family"
            return _confined(kernel, passed, why)
        if self._device is None:
            why = f"there was no {self._scope.arch} device for a check on ragged shapes"
            return _confined(kernel, passed, why)
        return kernel if kernel.only is not None else replace(kernel, rules_from=CHECKED)

    def run(self, kernel: Candidate, passed: Collection[Shape], unproven: Collection[Shape]) -> Candidate:
        """The kernel with the size rules that its checks bear out.

        Args:
            passed: The shapes that this version of the kernel passed on in a sweep.
            unproven: Shapes that it is wanted for, and that are therefore checked as they are.
        """
        kernel = self.at_best(kernel, passed)
        if kernel.caveat:
            return kernel
        checker = self._checker(kernel.family)
        failure = cache(lambda shape: checker.failure(kernel.config, self._scope.problem(shape)))
        try:
            failures = {shape: reason for shape in unproven if (reason := failure(shape))}
            passed, sizes = [*passed, *(shape for shape in unproven if shape not in failures)], None
            if passed and kernel.only is None:
                search = _Search(kernel, passed, list(failures), failure)
                sizes = search.rules()
                failures |= search.failures
        except CannotCheckError as error:
            return _confined(kernel, passed, f"a check on ragged shapes could not run: {error}")
        if not failures:
            return kernel
        shape, reason = next(iter(failures.items()))
        why = f"a check on {shape_text(shape)} failed: {reason}"
        return _confined(kernel, passed, why) if sizes is None else replace(kernel, sizes=sizes, caveat=why)

    def failure(self, kernel: Candidate, problem: Problem) -> str:
        """What went wrong when the kernel ran on one problem, or "". Raises a CannotCheckError."""
        if kernel.family not in self._families:
            raise CannotCheckError(f"the swept version of {kernel.family} is not in this machine's cache")
        if self._device is None:
            raise CannotCheckError(f"this machine has no {self._scope.arch} device")
        return self._checker(kernel.family).failure(kernel.config, problem)

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _device(self) -> Device | None:
        here = [cpu_device()] if self._scope.arch == CPU.name else survey_gpus().devices
        alike = [device for device in here if device.arch == self._scope.arch]
        return min(alike, key=lambda device: device.name != self._scope.device, default=None)

    def _new_checker(self, name: str) -> Checker:
        family, device = self._families[name], self._device
        assert isinstance(family, UserFamily)
        assert device is not None
        checker = Checker(family, device, architecture_of(device), lambda: self._take_device(device))
        return self._resources.enter_context(closing(checker))

    def _wait_for(self, device: Device) -> None:
        """Takes turns with sweeps, whose timings a check would disturb."""
        print(f"Checking the picked kernels on ragged shapes, on {device.name}", file=sys.stderr)
        lock = self._resources.enter_context(closing(DeviceLock(device)))
        lock.acquire(lambda: print("Waiting for a sweep on this device", file=sys.stderr))


class _Search:
    """Finds the widest size rules under which one kernel passes its checks.

    A failure can cost a worker or a time-out. So after the first, the search starts from the shapes that
    passed and widens step by step, and meets few more.
    """

    def __init__(
        self,
        kernel: Candidate,
        passed: Collection[Shape],
        failed: Collection[Shape],
        failure: Callable[[Shape], str],
    ) -> None:
        """`failed` are shapes that the rules must not admit. `failure` runs the kernel, and is cached."""
        self.failures: dict[Shape, str] = {}
        self._kernel, self._passed, self._failed, self._failure = kernel, passed, failed, failure
        self._anchor, self._narrowest = min(passed, key=prod), envelope(passed)
        tiles = [count for count in map(kernel.count, kernel.config) if count <= _LARGEST_TILE]
        self._two_tiles = max(_TWO_TILES, 2 * max(tiles, default=0))

    def rules(self) -> SizeRules | None:
        """None if it fails even between the shapes that it passed on."""
        if not self._passes([self._anchor]):
            return None
        widest = []
        for axis in range(len(self._anchor)):
            if (rule := self._widest(axis)) is None:
                return None
            widest.append(rule)
        if self._passes(self._corners(tuple(widest))):
            return tuple(widest)
        alone = all(self._holds(axis, rule) for axis, rule in enumerate(self._narrowest))
        return self._narrowest if alone and self._passes(self._corners(self._narrowest)) else None

    def _widest(self, axis: int) -> SizeRule | None:
        """For one size, while the others stay at those of a shape that passed."""
        legal, rule, earlier = self._kernel.sizes[axis], self._narrowest[axis], len(self.failures)
        if self._holds(axis, legal):
            return legal
        if not self._holds(axis, rule):
            return None
        hung = any(reason.startswith(HUNG) for reason in list(self.failures.values())[earlier:])
        if self._holds(axis, wider := replace(rule, maximum=legal.maximum)):
            rule = wider
        for prime in () if hung else _primes(rule.multiple_of // legal.multiple_of):
            while rule.multiple_of % (prime * legal.multiple_of) == 0 and self._holds(
                axis, wider := replace(rule, multiple_of=rule.multiple_of // prime)
            ):
                rule = wider
        return wider if self._holds(axis, wider := replace(rule, minimum=legal.minimum)) else rule

    def _holds(self, axis: int, rule: SizeRule) -> bool:
        """Tries remainders of every alignment after whole tiles, sizes below a tile, and large sizes."""
        step = rule.multiple_of
        lowest, whole = _round_up(rule.minimum, step), self._whole(axis, rule)
        remainders = [
            step << shift for shift in range(8) if shift < 2 or step << shift <= min(whole, _ALIGNMENT)
        ]
        sizes = [
            *(whole + rest for rest in remainders),
            2 * whole - step,
            *range(lowest, lowest + 3 * step, step),
        ]
        largest = max(self._passed, key=lambda shape: (shape[axis], -prod(shape)))
        cases = [*((self._anchor, size) for size in sizes), (largest, largest[axis] - step)]
        return self._passes(
            (*shape[:axis], size, *shape[axis + 1 :]) for shape, size in cases if rule.admits(size)
        )

    def _corners(self, rules: SizeRules) -> Iterator[Shape]:
        """Shapes whose sizes are all ragged at once or all small, and any admitted one that has failed."""
        columns = []
        for axis, rule in enumerate(rules):
            step, highest = rule.multiple_of, rule.maximum - rule.maximum % rule.multiple_of
            lowest = _round_up(rule.minimum, step)
            ragged = max(lowest, min(self._whole(axis, rule) + step, highest - step))
            columns.append((ragged, min(lowest + 2 * step, highest), lowest))
        yield from zip(*columns, strict=True)
        yield from (shape for shape in self._failed if all(map(SizeRule.admits, rules, shape)))

    def _whole(self, axis: int, rule: SizeRule) -> int:
        """A size of several whole tiles, no smaller than the least that passed."""
        least = self._narrowest[axis].minimum
        size = _SMALL_BATCH if axis >= _BATCH_AXIS else _round_up(max(least, self._two_tiles), _ALIGNMENT)
        return _round_up(max(size, least), rule.multiple_of)

    def _passes(self, shapes: Iterable[Shape]) -> bool:
        for shape in shapes:
            if shape not in self._kernel.never and (reason := self._failure(shape)):
                self.failures[shape] = reason
                return False
        return True


def _round_up(size: int, step: int) -> int:
    return size + -size % step


def _primes(number: int) -> Iterator[int]:
    """Its distinct prime factors."""
    for factor in range(2, isqrt(number) + 1):
        if number % factor == 0:
            yield factor
        while number % factor == 0:
            number //= factor
    if number > 1:
        yield number
