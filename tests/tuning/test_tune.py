import json
import warnings
from types import SimpleNamespace

import pandas as pd
import pytest

import workbench
from tests.tuning.simulated import Card, time_us
from workbench import InputError, Problem, WorkbenchError, reports
from workbench.cli.main import run
from workbench.model.reading import Status
from workbench.sweeps import sweep
from workbench.sweeps.guided import legal_kernels
from workbench.sweeps.hosts import Hosts
from workbench.sweeps.plan import plan_sweep
from workbench.tuning.whole_model import tune as tune_module

pytestmark = pytest.mark.filterwarnings("ignore::workbench.formats.tally.FileWarning")

MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
MODEL |= {"num_hidden_layers": 10, "dtype": "bfloat16"}
QUICK = {"m": [8, 640], "top_k": 3, "refine": 0, "progress": False}


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


@pytest.fixture
def clock(monkeypatch, card):
    """Each job takes one second."""
    now = SimpleNamespace(s=0)
    card.after_job = lambda: setattr(now, "s", now.s + 1)
    for module in (sweep, tune_module):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.s))
    return now


def test_the_report_sums_the_picks_times_and_a_second_call_measures_nothing(card, db, tmp_path):
    options = QUICK | {"refine": 1, "db": db}
    policy = workbench.tune(MODEL | {"vocab_size": 5001}, **options)
    assert [each.scope.what for each in policy.policies] == ["bf16, rcr", "bf16, rcr, swiglu"]
    layers = [
        Problem(640, 3072, 2048, "bf16"),
        Problem(640, 2048, 2048, "bf16"),
        Problem(640, 2048, 8192, "bf16"),
    ]
    layers.append(gate_up := Problem(640, 16384, 2048, "bf16", activation="swiglu"))
    head_us = time_us(Problem(640, 5001, 2048), {})
    loaded = workbench.load_policy(policy.export(tmp_path / "policy.json")[0])
    before = sum(10 * time_us(each, {}) for each in layers) + head_us
    after = sum(10 * time_us(each, loaded.pick(each).knobs) for each in layers) + head_us
    row = policy.report.passes.set_index("tokens").loc[640]
    assert after < before
    assert row.tolist() == pytest.approx(
        [before / 1e3, after / 1e3, before / after, head_us / before], rel=1e-4
    )
    assert "No kernel for lm_head (bf16, rcr): " in repr(policy)
    assert policy.complete
    # The bundled model guides. Only the layers that take most of the time are refined.
    assert card.screened[layers[1]] == 1 + 3 < card.screened[gate_up]

    measured = card.finals.total()
    again = workbench.tune(MODEL | {"vocab_size": 5001}, **options)
    assert card.finals.total() == measured
    assert again.report.df.equals(policy.report.df)


def test_a_card_with_no_bundled_model_is_sampled_first(monkeypatch, db):
    card = Card(monkeypatch, "Another Hopper")
    problems = [Problem(m, n, 4096, "bf16") for m in (8, 64, 256, 1024) for n in (2048, 4096, 6144)]
    options = {"max_instances": 24, "top_k": 4, "refine": 0, "db": db, "progress": False}
    policy = workbench.tune(problems, **options)
    legal = legal_kernels(plan_sweep(problems, None, tune_module.choose_target(), max_instances=24))
    in_full = [problem for problem in problems if card.screened[problem] == 1 + len(legal[problem])]
    assert (len(in_full), {problem.M for problem in in_full}) == (6, {8, 64, 256, 1024})
    assert list(card.screened.values()).count(1 + 4) == 6
    best_us = sum(min(time_us(p, c) for c in [{}, *(k.config for k in legal[p])]) for p in problems)
    assert policy.report.passes["after_ms"].item() * 1e3 < 1.03 * best_us
    assert "as given" in repr(policy)
    workbench.tune(problems, **options)
    assert set(card.finals.values()) == {1}


def test_a_budget_leaves_the_rest_to_the_vendor_and_the_same_call_resumes(card, clock, db):
    partial = workbench.tune(MODEL, time_budget_s=2.5, db=db, **QUICK)
    df = partial.report.df
    assert not partial.complete
    assert set(df["layer"][df["status"] != "not measured"]) == {"gate_up", "down"}
    assert df["kernel"][df["status"] == "not measured"].unique().tolist() == ["vendor"]
    assert partial.pick(Problem(8, 3072, 2048, "bf16")).kernel == "vendor"
    assert partial.report.passes["uncovered"][0] == pytest.approx((3072 + 2048) / (3072 + 2048 + 3 * 8192))
    assert "Partial (out of time): 5 of 8 problems" in repr(partial)
    further = workbench.tune(MODEL, time_budget_s=1.5, db=db, **QUICK)
    assert (further.report.df["status"] == "not measured").sum() == 3
    loaded = workbench.load_policy(further.export(db.with_name("partial.json"))[0])
    assert loaded.picks(MODEL, m=QUICK["m"]).equals(further.picks(MODEL, m=QUICK["m"]))
    assert workbench.tune(MODEL, time_budget_s=100, db=db, **QUICK).complete
    assert set(card.screened.values()) == {1 + 3}


def test_without_a_budget_only_refinement_is_cut_short(card, clock, db, monkeypatch):
    monkeypatch.setattr(tune_module, "REFINE_UNTIL_S", 2)
    card.warnings = ["another process is using GPU 0"]
    policy = workbench.tune(MODEL, db=db, **QUICK | {"refine": 2})
    assert policy.complete
    assert "Refinement did not finish (out of time)" in repr(policy)
    assert repr(policy).count("While measuring, another process is using GPU 0.") == 1


def test_no_time_at_all_is_an_error_that_says_how_to_go_on(card, db):
    with pytest.raises(WorkbenchError, match=r"out of time.*the same call resumes"):
        workbench.tune(MODEL, time_budget_s=0.001, db=db, **QUICK)


@pytest.mark.parametrize("status", [Status.MISMATCH, Status.CRASHED])
def test_a_kernel_that_failed_on_one_layer_is_picked_on_none(card, tmp_path, status):
    problems = [Problem(8, 4096, k, "bf16") for k in (4096, 4160)]
    options = {"top_k": 3, "refine": 0, "progress": False}
    winner = workbench.tune(problems, db=tmp_path / "a.db", **options).pick(problems[0])
    card.status = lambda p, kernel: status if (p, kernel.config) == (problems[1], winner.knobs) else Status.OK
    policy = workbench.tune(problems, db=tmp_path / "b.db", **options)
    assert policy.failures["kernel"].tolist() == [winner.kernel]
    assert policy.pick(problems[0]).kernel not in (winner.kernel, "vendor")
    assert f"{status}: {winner.kernel}" in repr(policy)


def test_failures_are_kept_for_each_kind_and_a_second_call_says_again_that_nothing_passed(card, db):
    problems = [Problem(8, 4096, 4096, "bf16", d_operands=added) for added in ([], ["bias"])]
    options = {"max_instances": 4, "refine": 0, "progress": False}
    winner = workbench.tune(problems, db=db.with_name("a.db"), **options).pick(problems[0])
    card.status = lambda _, kernel: Status.MISMATCH if kernel.config == winner.knobs else Status.OK
    failures = workbench.tune(problems, db=db.with_name("b.db"), **options).failures
    assert sorted(failures["d_operands"]) == ["", "bias"]

    card.status = lambda *_: Status.MISMATCH
    for _ in range(2):
        with pytest.raises(WorkbenchError, match="no kernel passed on any layer"):
            workbench.tune(problems, db=db, **options)


def test_a_layer_too_large_for_the_card_is_not_covered(card, db):
    problems = [Problem(8, 4096, 4096, "bf16"), Problem(8, 2**20, 2**16, "bf16", name="<b>huge")]
    report = workbench.tune(problems, top_k=1, refine=0, db=db, progress=False).report
    assert report.df["status"].tolist() == ["tuned", "no kernel"]
    assert report.passes["uncovered"].item() > 0.99
    assert "&lt;b&gt;huge (bf16, rcr): problem 8x1048576x65536" in report._repr_html_()


@pytest.mark.parametrize(
    "option", [{"top_k": 0}, {"refine": -1}, {"time_budget_s": 0}, {"mode": "x"}, {"tp": 3}]
)
def test_bad_options(option):
    with pytest.raises(InputError, match=next(iter(option))):
        workbench.tune(MODEL, **option)


def test_the_report_says_what_accelerate_will_not_deliver(card, db):
    config = MODEL | {"quantization_config": {"quant_method": "fp8"}}
    report = workbench.tune(config, db=db, **QUICK).report
    assert report.passes["speedup"].max() > 1.01
    assert report.remarks[0].endswith("to PyTorch, since it runs no quantised layer.")
    assert report.remarks[1] == "Without those layers' gain, the speedup is 1.000x."
    plain = workbench.tune(MODEL, db=db, **QUICK)
    assert "accelerate leaves" not in repr(plain)
    assert plain.name == "the policy for the model"


def test_with_no_gpu_tune_does_not_advise_an_option_that_it_lacks(monkeypatch, db):
    monkeypatch.setattr(Hosts, "gpu_architectures", ())
    with pytest.raises(WorkbenchError, match="can run hopper") as refusal:
        workbench.tune(MODEL, family="hopper", db=db)
    assert "architecture" not in str(refusal.value)
    with pytest.raises(WorkbenchError, match="give an architecture"):
        workbench.sweep("8x8x8", family="hopper", db=db)


def test_the_command_replaces_only_its_own_policy(card, db, write, capsys):
    config, output = write("config.json", json.dumps(MODEL)), db.with_name("policy.json")

    def tune(*flags):
        return run(["tune", str(config), "--db", str(db), "--top-k", "1", "--refine", "0", *flags])

    assert tune("--m", "8", "--tp", "2", "-o", str(output), "--format", "csv") == 0
    assert "8,qkv,8x1536x2048," in capsys.readouterr().out
    assert tune("--m", "8,16", "--tp", "2", "-o", str(output)) == 0
    written, measured = output.read_text(), card.screened.total()
    assert tune("--m", "32", "-o", str(output)) == 2
    assert tune("--m", "32", "-o", str(db.with_name("policy.csv"))) == 2
    assert card.screened.total() == measured
    assert "the ending of policy.csv means csv" in capsys.readouterr().err
    assert tune("--m", "8", "--tp", "2", "-o", str(output)) == tune("-o", str(config)) == 2
    assert capsys.readouterr().err.count("--force replaces it") == 2
    assert (output.read_text(), json.loads(config.read_text())) == (written, MODEL)


@pytest.mark.filterwarnings("ignore:.*shapes were never measured")
def test_other_commands_take_the_models_options_and_score_sums_the_time(card, db, write, capsys):
    config, output = str(write("config.json", json.dumps(MODEL))), str(db.with_name("policy.json"))
    policy = workbench.tune(config, tp=2, db=db, **QUICK)
    policy.export(output)
    scores = workbench.score_policies(policy, db, problems=config, tp=2, m=640, activation="")
    plain = policy.report.df.query("tokens == 640 and layer != 'gate_up'")
    row = scores.summary.iloc[0]
    assert [row.baseline_total_ms, row.total_ms] == pytest.approx(
        plain[["before_ms", "after_ms"]].sum().tolist()
    )
    assert f"{row.baseline_total_ms / row.total_ms:.3f}x, from " in repr(scores)
    assert policy.picks(config, tp=2, m=5)["N"].tolist() == [1536, 2048, 8192, 2048]
    assert workbench.fit_policy(db, "table", problems=config, tp=2, m=8, activation="swiglu").shapes == (
        (8, 8192, 2048),
    )
    assert run(["pick", output, "--problems", config, "--tp", "4", "--m", "7"]) == 0
    assert "\n7,768,2048," in capsys.readouterr().out
    for command in (
        ["sweep"],
        ["compare", "cpu", "cpu"],
        ["score", output],
        ["export", output, "-o", "x.csv"],
    ):
        assert run([*command, "--problems", config, "--tp", "3"]) == 2
        assert "tp=3 does not divide" in capsys.readouterr().err
    with pytest.raises(InputError, match="tp=3 does not divide"):
        reports.performance_gate(config, baseline="absent.csv", tp=3)
    with pytest.raises(InputError, match="give its config as the problems too"):
        workbench.fit_policy(db, tp=2)


def test_accelerate_asks_only_for_what_was_tuned(quick_sweeps, db):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    from workbench.runtime.accelerate import _Plan

    sizes = {
        "hidden_size": 32,
        "moe_intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    sizes |= {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "vocab_size": 48}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)).eval()
    policy = workbench.tune(model, m=4, family="cpu", max_instances=1, refine=0, db=db, progress=False)
    tuned = {(each.scope.spec, *shape[1:3]) for each in policy.policies for shape in each.shapes}
    asked = {(problem.spec, problem.N, problem.K) for problem, _ in _Plan(model, policy).gemms}
    assert [sizes for _, *sizes in tuned - asked] == [[4, 32]]  # The router is no nn.Linear.
    assert asked < tuned
    assert policy.report.df.query("left_to_pytorch != ''")["layer"].tolist() == ["router"]
    df = policy.report.df.set_index("layer")
    assert df.at["expert_gate_up", "shape"] == "8x32x32 (4 experts)"
    assert (df["after_us"] <= df["before_us"]).all()
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):  # The vendor's library may win every layer.
        before = model(tokens := torch.arange(3)[None]).logits
        workbench.accelerate(model, policy)
        torch.testing.assert_close(model(tokens).logits, before)


def test_picks_between_the_measured_sizes_follow_the_waves(card, db, tmp_path):
    measured, n, k = (512, 768, 1024, 1536, 2048), 4096, 8192
    policy = workbench.tune([Problem(m, n, k, "bf16") for m in measured], refine=0, db=db, progress=False)
    loaded = workbench.load_policy(policy.export(tmp_path / "policy.json")[0])
    assert "Estimated, not measured: " in repr(loaded)
    assert "Fitted on 5 shapes" in repr(loaded)
    assert "Warning" not in repr(loaded)

    def speedup(m, picked_at):
        problem = Problem(m, n, k, "bf16")
        return time_us(problem, {}) / time_us(problem, loaded.pick(Problem(picked_at, n, k, "bf16")).knobs)

    between = range(513, 2048, 7)
    by_next_larger = [speedup(m, next(each for each in measured if each >= m)) for m in between]
    assert min(by_next_larger) < 0.85
    assert min(speedup(m, m) for m in between) > 0.96
    (table,) = policy.export(tmp_path / "table.csv")
    assert len(pd.read_csv(table, comment="#")) > len(measured)
