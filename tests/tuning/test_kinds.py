"""Policies for batches, activations, wider outputs and accumulation."""

import pandas as pd
import pytest

import workbench
from tests.policies.fixtures import problem_of
from workbench import InputError, Problem
from workbench.policies.policy import PolicyWarning

pytestmark = pytest.mark.usefixtures("quick_sweeps")

A, B, C = (16, 64, 64), (512, 64, 64), (64, 128, 128)
PLAIN = {"batched": False, "activation": "", "accumulate": False, "out_dtype": "bf16"}
KINDS = {
    "plain": ((), {}),
    "batched": ((4,), {}),
    "gelu": ((), {"activation": "gelu"}),
    "swiglu": ((), {"activation": "swiglu"}),
    "accumulating": ((), {"accumulate": True}),
    "fp32": ((), {"out_dtype": "fp32"}),
}
"""Each kind's batch size, if any, and its options."""


def problems(kind, dtype="bf16"):
    batch, options = KINDS[kind]
    return [problem_of((*shape, *batch), dtype, **options) for shape in (A, B, C)]


def filters(kind):
    batch, options = KINDS[kind]
    return PLAIN | options | {"batched": bool(batch)}


@pytest.fixture
def mixture(plant):
    """The same sizes in every kind. Each kind has its own winner, which is named after it."""
    for kind, (batch, options) in KINDS.items():
        times = {name: 1 if name == kind else 2 for name in KINDS} | {"vendor": 3}
        db = plant({(*shape, *batch): times for shape in (A, B, C)}, **options)
    return db


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_fitted_saved_scored_and_exported_apart(mixture, kind, tmp_path):
    (path,) = workbench.fit_policy(mixture, "table", **filters(kind)).export(tmp_path / "policy.json")
    policy = workbench.load_policy(path)
    assert policy.scope.spec == problems(kind)[0].spec
    assert policy.picks(problems(kind))["kernel"].tolist() == [kind] * 3
    assert workbench.score_policies(policy, mixture).df["speedup"].tolist() == [3] * 3
    rule = workbench.score_policies(lambda problem: kind, mixture, **filters(kind))
    assert rule.df[["efficiency", "batch"]].to_numpy().tolist() == [[1, problems(kind)[0].batch]] * 3

    table = pd.read_csv(policy.export(tmp_path / "picks.csv")[0], keep_default_na=False)
    assert set(workbench.load_problems(table)) == set(problems(kind))

    for other in KINDS.keys() - {kind}:
        pick = policy.pick(problem := problems(other)[0])
        assert pick.kernel == "vendor"
        assert pick.why.startswith(
            f"the policy covers only {policy.scope.spec}, not 16x64x64 in {problem.spec}"
        )
        if other != "plain":
            with pytest.raises(InputError, match=f"is in {problem.spec}, and the policy covers"):
                policy.export(tmp_path / "other.csv", problems=[problem])


def test_a_mixture_names_the_filters_and_a_bad_filter_is_refused(mixture):
    with pytest.raises(InputError, match="out_dtype='bf16' activation='gelu' accumulate=False batched=False"):
        workbench.fit_policy(mixture)
    for name, value, accepted in (("activation", "relu", "'', 'gelu'"), ("batched", "yes", "False, True")):
        with pytest.raises(InputError, match=f"unknown {name} '{value}'; accepted: {accepted}"):
            workbench.fit_policy(mixture, **{name: value})


def test_problems_and_baselines_of_another_kind_are_never_taken_silently(mixture):
    gelu = {"kind": "table", "activation": "GELU"}
    with pytest.raises(InputError, match="none of these problems is of the kind bf16, rcr, gelu"):
        workbench.fit_policy(mixture, problems=problems("swiglu"), **gelu)
    with pytest.warns(PolicyWarning, match="3 of the 4 problems are not of the kind"):
        policy = workbench.fit_policy(mixture, problems=[A, *problems("batched")], **gelu)
    assert policy.shapes == (A,)
    with pytest.warns(PolicyWarning, match="baseline table does not cover bf16, rcr, batched"):
        workbench.fit_policy(mixture, "table", baseline=policy, batched=True)
    with pytest.raises(InputError, match="covers bf16, rcr, gelu, and the results hold only"):
        workbench.score_policies(policy, mixture, accumulate=True)


@pytest.mark.parametrize("kind", ["table", "tree", "model"])
def test_a_selector_learns_the_batch_size(plant, kind):
    batches = (2, 4, 8, 64, 128, 256)
    cells = {
        (m, n, 64, batch): {"few": 10 + batch, "many": 30 + batch / 4}
        for m, n in ((16, 64), (64, 64), (16, 128))
        for batch in batches
    }
    policy = workbench.fit_policy(plant(cells), kind)
    assert [policy.pick(Problem(32, 64, 64, batch=batch)).kernel for batch in (6, 200)] == ["few", "many"]
    assert "in 2 (N, K) groups" in str(policy)
    assert policy.pick(32, 64, 64).why.startswith("the policy covers only bf16, rcr, batched, not")
    assert "give a batch size above 1" in policy.pick(32, 64, 64).why


def test_all_the_kinds_at_once_are_swept_fitted_and_confirmed(db):
    options = {"activation": "swiglu", "accumulate": True, "out_dtype": "fp32"}
    listed = [Problem(8, 64, 32, "bf16", batch=batch, **options) for batch in (2, 3, 5)]
    results = workbench.sweep(listed[:2], family="cpu", max_instances=1, db=db, progress=False)
    policy = workbench.fit_policy(results, "table", vendor=False)
    scores = workbench.score_policies(policy, db, problems=listed[1:], confirm=True, progress=False)
    assert scores.df[["batch", "status", "changed"]].to_numpy().tolist() == [[3, "ok", True], [5, "ok", True]]
    assert "8x64x32 (batch 5)" in str(scores)
    with pytest.raises(InputError, match="swiglu, accumulating, batched, not activation='gelu'"):
        workbench.score_policies(policy, db, confirm=True, activation="gelu")

    knobs = policy.pick(listed[0]).knobs
    sizes = [Problem(8, 64, 32, batch=2), Problem(8, 64, 32)]
    with pytest.warns(PolicyWarning, match="1 of the 2 problems"):
        scores = workbench.score_policies(
            lambda problem: knobs, db, problems=sizes, confirm=True, dtype="bf16", batched=True, **options
        )
    assert (scores.setting["Problems"], scores.df["status"].tolist()) == (policy.scope.what, ["ok"])


@pytest.mark.parametrize("kind", ["tree", "model"])
def test_a_selector_learns_from_the_rows_of_an_expert(plant, kind, tmp_path):
    cells = {
        (rows * experts, n, 64, 1, experts): {"few": 10 + rows, "many": 30 + rows / 4}
        for rows in (2, 8, 64, 256)
        for experts in (8, 32, 128)
        for n in (64, 128)
    }
    plant({A: {"dense": 1}})
    (path,) = workbench.fit_policy(plant(cells), kind, grouped=True).export(tmp_path / "policy.json")
    policy = workbench.load_policy(path)
    asked = [Problem(1024, 64, 64, experts=experts, experts_per_token=2) for experts in (120, 16)]
    assert policy.picks(asked)[["experts", "kernel"]].to_numpy().tolist() == [[120, "few"], [16, "many"]]
    assert "give the number of experts" in policy.pick(1024, 64, 64).why


def test_one_pick_serves_every_routing_of_a_shape(plant):
    shape = (64, 64, 64, 1, 8)
    plant({shape: {"even": 1, "both": 2, "uneven": 9, "fails": 1, "vendor": 9}}, routing="uniform")
    db = plant({shape: {"even": 9, "both": 2, "uneven": 1, "fails": "skipped", "vendor": 9}})
    policy = workbench.fit_policy(db, "table")
    assert policy.pick(problem_of(shape)).kernel == "both"
    assert workbench.score_policies(policy, db).df["speedup"].tolist() == [pytest.approx(4.5)]


def test_a_grouped_pick_is_confirmed_on_the_routing_that_was_swept(db):
    problem = Problem(8, 16, 16, "fp32", experts=3, routing=[6, 0, 2])
    results = workbench.sweep(problem, family="cpu", max_instances=1, db=db, progress=False)
    policy = workbench.fit_policy(results, "table", vendor=False)
    scores = workbench.score_policies(policy, db, confirm=True, progress=False)
    assert "8x16x16 (3 experts)" in str(scores)
    assert set(workbench.open_results(db).df["routing"]) == {"6+0+2"}
