"""Checking the numbers that public functions take."""

from numbers import Real

from workbench.model.errors import InputError


def check_number(name: str, value: object, kind: type, least: float) -> None:
    usable = hasattr(value, "__index__" if kind is int else "__float__") and not isinstance(value, bool)
    if not usable or not least <= float(value) < 2**63:  # type: ignore[arg-type]
        accepted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{name} cannot be {value!r}; accepted: {accepted} from {least}")


def check_share(name: str, value: object) -> None:
    """A percentage in its place would make a check that nothing can fail."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} cannot be {value!r}; accepted: a share between 0 and 1, as 0.05 is 5%")
