"""A problem's inputs. They depend on nothing but the problem, so every kernel sees the same ones."""

from collections.abc import Mapping

from workbench.model.problem import Problem
from workbench.numerics.arrays import Arrays
from workbench.numerics.operands import Array, Operands


def draw_inputs(problem: Problem, arrays: Arrays) -> dict[str, Array]:
    """Each input by name, dense and as it is stored. Random, because zeros draw less power and run faster."""
    shapes = {"a": (problem.M, problem.K), "b": (problem.N, problem.K)}
    return {
        name: arrays.normal(
            shape[::-1] if _k_is_outer(problem, name) else shape, problem.signature.dtype, seed
        )
        for seed, (name, shape) in enumerate(shapes.items())
    }


def as_operands(problem: Problem, stored: Mapping[str, Array], out: Array) -> Operands:
    a, b = (stored[name].T if _k_is_outer(problem, name) else stored[name] for name in "ab")
    return Operands(problem, a, b, out, {name: x for name, x in stored.items() if name not in ("a", "b")})


def _k_is_outer(problem: Problem, name: str) -> bool:
    return problem.layout[0] == "c" if name == "a" else problem.layout[1] == "r"
