"""Telling the user something that should not stop the work."""

import warnings


class PolicyWarning(UserWarning):
    """A policy is used on another device, or with other code, than it was fitted on."""


def warn(message: str) -> None:
    warnings.warn(message, PolicyWarning, stacklevel=3)
