"""Finding a policy from its source: a file, a folder, a function, a rule's name or a bundled one's."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from workbench.families.registry import FAMILY_NAMES
from workbench.families.user.loading import import_file
from workbench.model.architecture import canonical_name
from workbench.model.errors import InputError, one_line, unknown
from workbench.model.paths import bundled
from workbench.model.problem import Problem
from workbench.model.reading import BASELINE
from workbench.model.spec import GemmSpec
from workbench.model.text import parse_json, read_text
from workbench.policies.file import is_policy, read_policy
from workbench.policies.fitted import FittedPolicy, nearest_for
from workbench.policies.policy import Policy
from workbench.policies.policy_set import PolicySet, fitted_in
from workbench.policies.rules import aiter_triton, vllm
from workbench.policies.rules.rules import (
    AiterRule,
    FunctionRule,
    Rule,
    RulePolicy,
    TileRule,
    VendorRule,
    VllmMoeRule,
    VllmRule,
)
from workbench.policies.rules.tile_rules import DISPATCHER, profile_files, read_profile
from workbench.toolchains.devices import survey_gpus

PolicySource = Policy | str | os.PathLike[str] | Callable[..., Any]
BUNDLED = "bundled"


def read_unbound(source: PolicySource | Sequence[PolicySource], **wanted: Any) -> Policy:
    """Reads a policy, leaving a rule for the caller to bind.

    For "bundled", `wanted` says which: it has any of `Scope.filters`, and `families`.
    """
    if isinstance(source, str) and source.partition(":")[0] == BUNDLED:
        return _bundled(source, wanted)
    if isinstance(source, list | tuple):
        return _joined([read_unbound(each, **wanted) for each in source])
    return source if isinstance(source, Policy) else _read(source)


def _joined(policies: Sequence[Policy]) -> PolicySet:
    if rules := [policy.name for policy in policies if not fitted_in(policy)]:
        raise InputError(f"{rules[0]} is a rule, and only fitted policies can be joined into one")
    name = " + ".join(dict.fromkeys(policy.name for policy in policies)) or "the list"
    return PolicySet(name, tuple(part for policy in policies for part in fitted_in(policy)))


def _read(source: object) -> Policy:
    if callable(source):
        name = getattr(source, "__name__", type(source).__name__)
        return RulePolicy(name, FunctionRule(source, name))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{one_line(repr(source), 80)} is no policy; accepted: a file, a function or a name")
    text = os.fspath(source)
    rule, at, count = text.partition("@")
    if isinstance(source, str) and text == BASELINE:
        return RulePolicy(text, VendorRule())
    if isinstance(source, str) and rule in (DISPATCHER, *profile_files()) and not os.path.isfile(text):  # noqa: PTH113
        if at and not re.fullmatch(r"[1-9][0-9]{0,5}", count):
            raise InputError(f"the CU count in {text!r} must be a whole number from 1")
        profile = None if rule == DISPATCHER else read_profile(rule)
        return RulePolicy(text, TileRule(profile, int(count) if at else None))
    file, _, function = text.rpartition(":")
    if file.endswith(".py") or text.endswith(".py"):
        return _from_module(*((file, function) if file.endswith(".py") else (text, "select")))
    path = Path(text).expanduser()
    if not text or not os.path.exists(path):  # noqa: PTH110
        names = ", ".join([BASELINE, BUNDLED, DISPATCHER, *profile_files()])
        raise InputError(f"there is no policy {text!r}; accepted: a file, file.py:function, {names}")
    return _from_folder(path) if path.is_dir() else _from_file(path)


@cache
def bundled_policies() -> tuple[FittedPolicy, ...]:
    paths = sorted(bundled("data", "policies").glob("*.json"))
    read = (read_policy(json.loads(path.read_text()), path.stem, str(path)) for path in paths)
    return tuple(policy for each in read for policy in fitted_in(each))


def bundled_policy(
    spec: GemmSpec, arch: str | None, device: str, families: Collection[str] = ()
) -> FittedPolicy | None:
    """The bundled policy for a kind of GEMM, which may borrow: the card's own, or else another of `arch`.

    Among those for one kind, a policy of one of `families` comes first, and the default family wins a tie.
    """

    def remoteness(policy: FittedPolicy) -> tuple[int, ...]:
        card, family = policy.name.partition("-")[0], policy.sources[0].family  # A name is like h200-fp8.
        return family not in families, card not in device.lower(), FAMILY_NAMES.index(family)

    suited = [policy for policy in bundled_policies() if arch in (None, policy.scope.arch)]
    return nearest_for(sorted(suited, key=remoteness), spec)


def _bundled(name: str, wanted: Mapping[str, Any]) -> Policy:
    named = {f"{BUNDLED}:{policy.name}": policy for policy in bundled_policies()}
    if name != BUNDLED:
        if name not in named:
            raise unknown("policy", name, named)
        return named[name]
    arch, device, dtype = wanted.get("arch"), wanted.get("device"), wanted.get("dtype") or "bf16"
    if not device and (gpu := next(iter(survey_gpus().devices), None)):
        arch, device = arch or gpu.arch, gpu.name
    plain = Problem(1, 1, 1, dtype if isinstance(dtype, str) else dtype[0], wanted.get("layout") or "rcr")
    operands = wanted.get("d_operands")
    if isinstance(operands, str):
        operands = tuple(filter(None, operands.split("+")))
    spec = replace(plain, d_operands=operands or (), experts=2 if wanted.get("grouped") else 1).spec
    families = wanted.get("families", ())
    if policy := bundled_policy(spec, arch and canonical_name(arch), device or "", families):
        # The policy as it was fitted has its scores, and it still lends its ranking to the problems.
        fitted = named[f"{BUNDLED}:{policy.name}"]
        only_operands = replace(fitted.scope.spec, epilogue=spec.epilogue) == spec
        return fitted if operands is None and only_operands else policy
    what = ", ".join([str(plain.dtype), plain.layout, *(operands or ()), *["grouped"] * spec.grouped])
    offered = "; ".join(f"{key} ({policy.scope.what})" for key, policy in named.items())
    where = f"the architecture {arch!r}" if arch else "any GPU"
    raise InputError(f"no bundled policy covers {what} on {where}; give one by name: {offered}")


def _from_file(path: Path) -> Policy:
    data = parse_json(read_text(path), str(path))
    if is_policy(data):
        return read_policy(data, path.name, str(path))
    if aiter_triton.is_aiter(data):
        return RulePolicy(path.name, _aiter_rule([path]))
    if not vllm.is_vllm(data):
        raise InputError(
            f"{path} is neither a policy file, nor a config of vLLM or of AITER's Triton kernels"
        )
    return RulePolicy(path.name, _vllm_rule([path]))


def _from_folder(folder: Path) -> Policy:
    # SGLang keeps its files two folders down. A file that ends in _down is for a kernel with other knobs.
    paths = sorted([*folder.glob("*.json"), *folder.glob("configs/triton_*/*.json")])
    if found := [
        p for p in paths if (vllm.weight_of(p) or vllm.layer_of(p)) and not p.stem.endswith("_down")
    ]:
        return RulePolicy(folder.resolve().name, _vllm_rule(found))
    if found := list(filter(aiter_triton.is_named_as_config, paths)):
        return RulePolicy(folder.resolve().name, _aiter_rule(found))
    raise InputError(f"{folder} is a folder with no configs of vLLM or of AITER's Triton kernels in it")


def _vllm_rule(paths: Sequence[Path]) -> Rule:
    if not any(map(vllm.layer_of, paths)):
        return VllmRule(_by_name(paths, vllm.weight_of, vllm.read_entries))
    if not all(map(vllm.layer_of, paths)):
        raise InputError(
            f"{paths[0].parent} has configs of both the dense and the MoE kernel; keep one kernel's"
        )
    return VllmMoeRule(_by_name(paths, vllm.layer_of, vllm.read_entries), vllm.moe_dtype_of(paths[0]))


def _aiter_rule(paths: Sequence[Path]) -> Rule:
    tables = _by_name(paths, aiter_triton.weight_of, aiter_triton.read_table)
    return AiterRule(tables, aiter_triton.dtype_of(paths[-1]))


def _by_name(
    paths: Sequence[Path], sizes_of: Callable[[Path], Any], read: Callable[[Any, str], Any]
) -> dict[Any, Any]:
    """Each file's content, under the sizes in its name."""
    found: dict[Any, Any] = {}
    for path in paths:
        content = read(parse_json(read_text(path), str(path)), str(path))
        if found.setdefault(sizes_of(path), content) != content:
            advice = "keep those of one device and one datatype"
            raise InputError(f"{path.parent} has several configs for the sizes of {path.name}; {advice}")
    return found


def _from_module(file: str, function: str) -> Policy:
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        module = import_file(path.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(one_line(f"{path}: {type(error).__name__}: {error}")) from None
    finally:
        sys.path.remove(folder)
    if not callable(getattr(module, function, None)):
        raise InputError(f"{path} defines no function {function!r}")
    name = f"{path.name}:{function}"
    return RulePolicy(name, FunctionRule(getattr(module, function), name))
