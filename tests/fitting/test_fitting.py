import json
import random

import numpy as np
import pytest

import workbench
from workbench.families.registry import builtin_family
from workbench.fitting.cost_fitting import _boost
from workbench.model.architecture import architecture
from workbench.model.config import Config
from workbench.model.reading import Stage
from workbench.policies.candidate import SizeRule, probe

KINDS = ["table", "tree", "model"]
A, B, C = (16, 64, 64), (512, 64, 64), (64, 128, 128)


def picked(policy, *shapes):
    return [policy.pick(*shape).kernel for shape in shapes]


def test_on_synthetic_data_learning_beats_one_kernel_and_the_nearest_shape(fitted, synthetic_db):
    nearest = workbench.fit_policy(synthetic_db, "table", vendor=False).held_out.mean
    tree, model = fitted("tree"), fitted("model")
    assert model.held_out.mean > tree.held_out.mean > nearest > tree.budgets["mean"][0]
    assert model.validation.by_top_k[8].mean > model.validation.by_top_k[2].mean > model.held_out.mean
    assert len(tree.selector.kernels) <= 16
    assert len(tree.selector.leaves) <= 24
    assert tree.budgets["mean"].is_monotonic_increasing


@pytest.mark.parametrize("kind", KINDS)
def test_every_pick_is_legal_by_the_familys_own_rules(fitted, kind, random_shapes):
    family, arch, own = builtin_family("hopper"), architecture("sm_90"), 0
    for shape in random_shapes(300):
        problem, pick = workbench.Problem(*shape, "bf16"), fitted(kind).pick(*shape)
        assert pick.why
        if pick.kernel != "vendor":
            own += 1
            rules = family.constraints(Config(pick.knobs), arch, problem.spec)
            assert not any(rule.violation(problem) for rule in rules)
    assert 0 < own < 300


@pytest.mark.parametrize("kind", KINDS)
def test_a_held_out_group_cannot_be_learned(plant, kind):
    """Each group has a winner of its own, so only a leak could find it."""
    groups = range(1, 6)
    db = plant(
        {
            (m, 64 * g, 64): {f"k{h}": 10 if h == g else 20 for h in groups} | {"vendor": 40}
            for g in groups
            for m in (8, 16, 32)
        }
    )
    policy = workbench.fit_policy(db, kind)
    assert picked(policy, (16, 128, 64)) == ["k2"]
    assert policy.held_out.mean <= 0.5
    assert workbench.score_policies(policy, db).summary["efficiency"][0] == pytest.approx(
        policy.held_out.mean
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel_that_was_ever_wrong_is_never_picked(plant, kind):
    plant({A: {"racy": "mismatch"}})
    db = plant(
        {
            shape: {"racy": 1, "crashy": 2 if shape != C else "crashed", "sound": 5, "vendor": 9}
            for shape in (A, B, C)
        }
    )
    policy = workbench.fit_policy(db, kind, run="last")
    assert picked(policy, A, B, C) == ["sound"] * 3
    assert (policy.held_out.shapes, policy.held_out.worst <= 1, "racy" in str(policy)) == (3, True, True)


def test_a_mended_kernel_competes_again(plant):
    plant({A: {"k": "mismatch", "vendor": 9}})
    assert picked(workbench.fit_policy(plant({A: {"k": 1, "vendor": 9}}, source="2"), "table"), A) == ["k"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_baseline_stays_within_the_margin(plant, kind):
    db = plant({A: {"new": 97, "old": 100, "vendor": 99}, B: {"new": 80, "old": 100, "vendor": 99}})
    between = (32, 64, 64)
    assert picked(workbench.fit_policy(db, kind), A, B) == ["new", "new"]
    assert picked(workbench.fit_policy(db, kind, margin=0.05), A, B) == ["vendor", "new"]
    assert picked(workbench.fit_policy(db, kind, margin=0.05, baseline=lambda p: "old"), A, B) == [
        "old",
        "new",
    ]
    assert picked(workbench.fit_policy(db, kind, margin=0.5, baseline=lambda p: "old"), between) == ["old"]


@pytest.mark.parametrize("kind", KINDS)
def test_weights_decide_which_kernel_a_budget_keeps(plant, kind):
    db = plant({A: {"a": 1, "b": 2, "vendor": 3}, B: {"a": 2, "b": 1, "vendor": 3}}, weights={B: 9})
    assert picked(workbench.fit_policy(db, kind, max_kernels=1), A, B) == ["b", "b"]
    problems = [workbench.Problem(*A, weight=9), B]
    assert picked(workbench.fit_policy(db, kind, max_kernels=1, problems=problems), A, B) == ["a", "a"]


def test_a_tree_minimises_lost_time_and_not_wrong_picks(plant):
    db = plant(
        {(m, 64, 64): {"often": 100, "safe": 101} for m in (1, 2, 3, 4)}
        | {B: {"often": 200, "safe": 100}}
        | {(1, 64, 64): {"often": 100, "safe": 101}}
    )
    assert picked(workbench.fit_policy(db, max_leaves=1), (2, 64, 64)) == ["safe"]
    assert str(workbench.fit_policy(db)).endswith("if M <= 4:\n    often\nelse:\n    safe")


def test_a_table_has_ranges_of_m(plant):
    policy = workbench.fit_policy(plant({A: {"a": 1, "b": 2}, B: {"a": 2, "b": 1}}), "table")
    assert picked(policy, A, (32, 64, 64), B) == ["a", "b", "b"]
    assert "M <= 16: a\n    M > 16: b" in str(policy)
    assert policy.held_out is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_yardstick_is_never_picked_for_its_speed(plant, kind):
    policy = workbench.fit_policy(plant({s: {"k": 9, "vendor": 1} for s in (A, B, C)}, dtype="int8"), kind)
    assert picked(policy, A, B, C) == ["k"] * 3


def test_finals_outrank_a_lucky_screening(plant):
    plant({A: {"lucky": 99, "vendor": 200}})
    db = plant({A: {"steady": 100, "vendor": 200}}, stage=Stage.FINAL)
    assert picked(workbench.fit_policy(db, "table"), A) == ["steady"]


def test_a_kernel_that_missed_the_final_cannot_win_because_the_machine_slowed(plant):
    db = plant({A: {"missed": 50, "finalist": (100, Stage.FINAL), "vendor": (200, Stage.FINAL)}})
    assert picked(workbench.fit_policy(db, "table"), A) == ["finalist"]
    later = plant({A: {"newcomer": 50, "vendor": 200}})
    assert picked(workbench.fit_policy(later, "table"), A) == ["newcomer"]


def test_runs_compare_by_the_baseline_beside_them(plant):
    plant({A: {"quiet": 10, "vendor": 20}})
    assert picked(workbench.fit_policy(plant({A: {"busy": 15, "vendor": 40}}), "table"), A) == ["busy"]


@pytest.mark.parametrize("kind", KINDS)
def test_results_that_hold_only_winners(plant, kind):
    cells = {
        (m, n, 64): {"small" if m < 64 else "large": m * n} for m in (8, 16, 128, 256) for n in (64, 128, 256)
    }
    policy = workbench.fit_policy(plant(cells), kind)
    assert picked(policy, *cells) == [next(iter(results)) for results in cells.values()]
    assert policy.held_out.shapes + policy.held_out.missing == len(cells)


def test_a_kernel_with_unknown_rules_stays_near_where_it_passed(plant):
    policy = workbench.fit_policy(plant({A: {"k": 1}, B: {"k": 1}}))
    assert picked(policy, (48, 64, 64), (47, 64, 64), (1024, 64, 64)) == ["k", "vendor", "vendor"]
    assert picked(workbench.fit_policy(plant({(32, 64, 64): {"k": "skipped"}})), A, (48, 64, 64)) == [
        "k",
        "vendor",
    ]


def test_a_mixture_lists_the_choices(plant):
    for dtype, device in (("bf16", "One"), ("fp16", "One"), ("fp16", "Two")):
        db = plant({A: {f"{dtype}-{device}": 1}}, dtype=dtype, device=device)
    with pytest.raises(workbench.InputError, match=r"device='One' dtype='bf16'; .*device='Two' dtype='fp16'"):
        workbench.fit_policy(db)
    policy = workbench.fit_policy(db, dtype="float16", device="two")
    assert picked(policy, A) == ["fp16-Two"]
    assert policy.pick(workbench.Problem(*A, "bf16")).kernel == "vendor"
    with pytest.warns(UserWarning, match="was fitted on Two"):
        workbench.score_policies(policy, db, device="One")


def test_a_kernel_files_reject_becomes_data(tiled, random_shapes):
    policy = workbench.fit_policy(tiled[1], vendor=False)
    assert picked(policy, (6400, 64, 33), (96, 7, 33)) == [
        "tiled_tile_m=64_tile_n=32",
        "tiled_tile_m=32_tile_n=32",
    ]
    for m, n, k in random_shapes(500):
        knobs = policy.pick(m, n, k).knobs
        assert (m % knobs["tile_m"] == 0 and k >= knobs["tile_n"]) if knobs else (m % 32 or k < 32)


def test_probed_rules_admit_nothing_that_is_refused(random_shapes):
    rng, passed = random.Random(0), [(256, 512, 1024), (1024, 1024, 512)]
    for _ in range(10):
        step, least, most = rng.choice([1, 8, 64, 256]), rng.randint(1, 512), rng.randint(1024, 10**5)

        def accepts(shape, step=step, least=least, most=most):
            return shape[0] % step == 0 and shape[1] >= least and shape[2] <= most

        rules = probe(accepts, passed)
        assert all(all(map(SizeRule.admits, rules, shape)) == accepts(shape) for shape in random_shapes(300))
    assert probe(lambda s: s[0] * s[2] < 2**31, passed)[0].maximum == 1024
    assert probe(lambda s: s[0] & (s[0] - 1) == 0, passed) is None


def test_the_same_fit_writes_the_same_file(plant, tmp_path):
    db = plant({s: {"a": 1 + s[0] / 100, "b": 2, "vendor": 3} for s in (A, B, C)})
    first, second = (
        workbench.fit_policy(db, "model").export(tmp_path / name)[0].read_text() for name in "12"
    )
    assert first == second
    assert json.loads(first)["version"] == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_fitted_policy_survives_its_file(fitted, kind, tmp_path, random_shapes):
    path = fitted(kind).export(tmp_path / "policy.json")[0]
    loaded, shapes = workbench.load_policy(path), random_shapes(100, fitted(kind).shapes[:20])
    assert loaded.picks(shapes).equals(fitted(kind).picks(shapes))
    assert loaded.export(tmp_path / "again.json")[0].read_text() == path.read_text()


def test_a_new_launch_or_timing_version_does_not_excuse_a_wrong_kernel(plant):
    plant({A: {"racy": "mismatch"}})
    db = plant({A: {"racy": 1, "sound": 5}}, source="1-2.1")
    assert picked(workbench.fit_policy(db, "table"), A) == ["sound"]


@pytest.mark.parametrize("sampled", [False, True])
def test_the_stored_trees_predict_what_scikit_learn_fitted(sampled, monkeypatch):
    from sklearn.ensemble import GradientBoostingRegressor

    predictions, fit = [], GradientBoostingRegressor.fit

    def spy(self, rows, *arguments, **options):
        predictions.append(fit(self, rows, *arguments, **options).predict(rows))
        return self

    monkeypatch.setattr(GradientBoostingRegressor, "fit", spy)
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.lognormal(size=400), rng.integers(5, size=400), np.ones(400)])
    targets = np.log(rows[:, 0]) * rows[:, 1]
    forest = _boost(rows, targets, np.ones(400), sampled)
    assert forest.predict(rows) == pytest.approx(predictions[0], abs=1e-5)
    assert np.std(predictions[0] - targets) < np.std(targets) / 4
