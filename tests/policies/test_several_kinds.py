"""One policy for several kinds of GEMM, and rankings that one kind borrows from another."""

import json
from dataclasses import replace

import pandas as pd
import pytest

import workbench
from workbench import InputError, Problem
from workbench.families.registry import builtin_family
from workbench.model.architecture import architecture
from workbench.model.config import Config
from workbench.policies.loading import bundled_policies, bundled_policy
from workbench.policies.rules.catalogue import family_rejection

KINDS = [{"activation": "swiglu"}, {"d_operands": ["bias"]}, {}, {"experts": 4}]
SPACE = {"tile_m": 48, "tile_n": 64, "micro_n": 16, "pipeline": "pack_ab"}


@pytest.fixture(scope="module")
def joined(tmp_path_factory, quick_sweeps):
    """A store with four kinds, and the file of a policy for them all."""
    folder = tmp_path_factory.mktemp("kinds")
    problems = [Problem(8, 64, 32, "fp32", **kind) for kind in KINDS]
    workbench.sweep(problems, SPACE, family="cpu", db=folder / "my.db", progress=False)
    parts = [
        workbench.fit_policy(
            folder / "my.db",
            "table",
            vendor=False,
            activation=each.activation or "",
            d_operands=each.d_operands,
            grouped=each.experts > 1,
        )
        for each in problems
    ]
    return folder / "my.db", workbench.load_policy(parts).export(folder / "all.json")[0]


def test_a_file_holds_several_kinds_and_each_problem_goes_to_its_own(joined, tmp_path):
    policy = workbench.load_policy(joined[1])
    assert [part.scope.what for part in policy.policies][::3] == ["fp32, rcr, swiglu", "fp32, rcr, grouped"]
    picks = policy.picks([Problem(8, 64, 32, dtype, **kind) for kind in KINDS for dtype in ("fp32", None)])
    assert set(picks["why"]) == {"the table has this shape"}
    assert "Policies for 4 kinds" in str(policy)
    assert policy.export(tmp_path / "again.json")[0].read_text() == joined[1].read_text()


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ({"d_operands": ["bias", "residual"]}, "borrowed from fp32, rcr, bias, where"),
        ({"d_operands": ["bias"], "activation": "swiglu"}, "borrowed from fp32, rcr, swiglu, where"),
        ({"layout": "crr"}, "borrowed from fp32, rcr, where"),
        ({"experts": 4, "activation": "relu"}, "borrowed from fp32, rcr, grouped, where"),
        ({"batch": 2}, "the policy covers only fp32, rcr, swiglu; "),
        ({"dtype": "bf16"}, "the policy covers only"),
    ],
)
def test_another_kind_borrows_from_the_nearest_with_the_same_sizes_and_bytes(joined, kind, why):
    pick = workbench.load_policy(joined[1]).pick(Problem(8, 64, 32, **{"dtype": "fp32"} | kind))
    assert pick.why.startswith(why)
    assert (pick.family == "cpu") == why.startswith("borrowed")


def test_commands_take_the_file(joined, cli, write, tmp_path):
    db, path = joined
    assert cli(f"pick {path} 8x64x32 --activation swiglu")[1].startswith("cpu_fp32")
    scores = workbench.score_policies(path, db, baseline=path)
    for part in workbench.load_policy(path).policies:
        subtitle = workbench.plots.policy_speedups(scores, part.name).layout.title.subtitle.text
        assert subtitle.startswith(f"{part.scope.what} on ")
        assert f"shapes in ({part.scope.what}) have no efficiency" in str(scores)
    summary = scores.summary
    assert sorted(summary["policy"])[:2] == ["all.json (fp32, rcr)", "all.json (fp32, rcr, bias)"]
    assert summary["speedup"].tolist() == [1] * 4
    assert len(workbench.score_policies(path, db, grouped=True).summary) == 1

    status, _, error = cli(f"export {path} -o all.hpp")
    assert (status, "give problems of one kind" in error) == (2, True)
    gated = write("gated.csv", "M,N,K,activation\n8,64,32,swiglu\n")
    assert cli(f"export {path} --problems {gated} -o gated-picks.csv")[0] == 0
    assert pd.read_csv(tmp_path / "gated-picks.csv")["activation"].tolist() == ["swiglu"]


def test_what_cannot_be_one_policy_is_refused(joined, write):
    part = workbench.load_policy(joined[1]).policies[0]
    for sources, cause in (
        ([part, part], "2 policies for fp32, rcr, swiglu"),
        ([part, "vendor"], "is a rule"),
    ):
        with pytest.raises(InputError, match=cause):
            workbench.load_policy(sources)
    for parts, cause in (([], "holds no policy"), ([{}], "lacks 'scope'"), ("x", "is no list")):
        document = json.loads(joined[1].read_text()) | {"policies": parts}
        with pytest.raises(InputError, match=cause):
            workbench.load_policy(write("bad.json", json.dumps(document)))


@pytest.mark.parametrize("dtype", sorted({policy.scope.dtype for policy in bundled_policies()}))
def test_bundled_picks_exist_with_and_without_a_bias(dtype):
    policy = workbench.load_policy("bundled", arch="sm_90", dtype=dtype)
    for d_operands in ([], ["bias"]):
        problem = Problem(16, 6144, 4096, dtype, d_operands=d_operands)
        assert policy.pick(problem).kernel != "vendor"
        assert bundled_policy(problem.spec, "sm_90", "NVIDIA H200").name.startswith("h200")


@pytest.mark.parametrize(
    "kind", [{"activation": "swiglu"}, {"layout": "crr"}, {"out_dtype": "fp32"}, {"dtype": "fp16"}]
)
def test_a_borrowed_pick_is_legal_by_its_familys_rules_for_the_new_kind(kind):
    policy, hopper = workbench.load_policy("bundled:h100-bf16"), builtin_family("hopper")
    shapes = [(1, 4096, 4096), (16, 6144, 4096), (200, 1032, 520), (4096, 28672, 4096), (777, 512, 64)]
    picks = {
        problem: policy.pick(problem) for problem in (Problem(*s, **{"dtype": "bf16"} | kind) for s in shapes)
    }
    ours = {problem: pick for problem, pick in picks.items() if pick.family == "hopper"}
    assert ours
    for problem, pick in ours.items():
        assert family_rejection(hopper, Config(pick.knobs), problem, architecture("sm_90")) is None
        assert pick.kernel == hopper.kernel_name(pick.knobs, problem.spec)


def test_kernels_whose_rules_are_not_a_familys_are_never_lent(joined):
    plain = workbench.load_policy(joined[1]).policies[2]
    rows = {
        s: tuple(replace(k, rules_from="readings") for k in row) for s, row in plain.selector.rows.items()
    }
    imported = replace(plain, selector=type(plain.selector)(rows))
    assert imported.pick(8, 64, 32).family == "cpu"
    assert imported.pick(Problem(8, 64, 32, "fp32", d_operands=["bias"])).family == "vendor"
