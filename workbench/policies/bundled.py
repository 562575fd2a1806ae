"""The fitted policies that come with the workbench."""

import json
from functools import cache

from workbench.model.paths import bundled
from workbench.model.problem import Problem
from workbench.policies.fitted import FittedPolicy
from workbench.policies.policy_file import read_policy

BUNDLED = "bundled"


@cache
def bundled_policies() -> tuple[FittedPolicy, ...]:
    paths = sorted(bundled("data", "policies").glob("*.json"))
    return tuple(read_policy(json.loads(path.read_text()), path.stem, str(path)) for path in paths)


def bundled_policy(problem: Problem, arch: str | None, device: str) -> FittedPolicy | None:
    """The one for this kind of problem: for the card in the device's name, or else of its architecture."""
    fitting = [
        policy
        for policy in bundled_policies()
        if policy.scope.covers(problem) and arch in (None, policy.scope.arch)
    ]
    return min(fitting, key=lambda policy: _card(policy) not in device.lower(), default=None)


def _card(policy: FittedPolicy) -> str:
    """A file is named as in `h200-fp8`."""
    return policy.name.partition("-")[0]
