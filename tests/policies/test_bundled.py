"""The recordings and the policies that come with the workbench."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import bench_figures
import pandas as pd
import pytest
import renew

import workbench
from workbench.cli.main import run
from workbench.families.registry import builtin_family, missing_toolchain
from workbench.fitting.learner import Learner, folds
from workbench.fitting.public import policy_for
from workbench.fitting.training_data import Readings, gather
from workbench.model import columns
from workbench.model.architecture import architecture
from workbench.model.config import Config
from workbench.model.paths import bundled
from workbench.policies import loading
from workbench.policies.candidate import VENDOR, first_legal
from workbench.policies.fitted import Recipe, weighted_mean
from workbench.policies.loading import bundled_policies
from workbench.policies.policy import PolicyWarning
from workbench.results.database import reading
from workbench.results.frames import read_runs
from workbench.results.recordings import recording, recordings
from workbench.sweeps.guided import guide
from workbench.sweeps.plan import plan_sweep
from workbench.sweeps.target import choose_target
from workbench.widgets.state.policies import built_in_policies
from workbench.widgets.state.sources import recorded_sources

DENSE, LAYERS = "recorded:h100-dense", "recorded:h100-layers"
NAMES = [policy.name for policy in bundled_policies()]
each_policy = pytest.mark.parametrize("policy", NAMES, indirect=True)


@pytest.fixture
def policy(request):
    return workbench.load_policy(f"bundled:{request.param}")


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """Those that "bundled" goes by, whatever this machine has."""
    found = []
    monkeypatch.setattr(loading, "survey_gpus", lambda: SimpleNamespace(devices=found))
    return found


def test_recordings_are_small_and_labelled():
    assert 0 < sum(path.stat().st_size for path in bundled("data").rglob("*.*")) < 15_000_000
    for name in recordings():
        with reading(recording(name)) as sql:
            assert set(read_runs(sql)["origin"]) == {"recorded"}
        assert f"`{name.removeprefix('recorded:')}`" in bundled("docs", "concepts.md").read_text()


def test_a_recording_cannot_be_written_to():
    before = recording(DENSE).read_bytes()
    with pytest.raises(workbench.InputError, match="read-only"):
        workbench.sweep("8x8x8", family="vendor", db=DENSE, progress=False)
    assert recording(DENSE).read_bytes() == before
    with pytest.raises(workbench.InputError, match=DENSE):
        workbench.open_results("recorded:h900")


@pytest.mark.parametrize("name", [name for name in recordings() if renew.parsed(name)[1].pick])
def test_the_published_rows_are_the_recordings(name, tmp_path):
    results = workbench.open_results(name)
    bench_figures.record(results, tmp_path / "rows.csv", renew.parsed(name)[1].pick)
    published = pd.read_csv(bundled("data", "benchmarks", "vs_vendor.csv"))
    assert len(pd.read_csv(tmp_path / "rows.csv").merge(published)) == len(
        results.df.groupby(columns.PROBLEM)
    )


def test_the_unseen_suite_shares_no_layer_with_the_others_or_with_a_bundled_policy():
    groups = {
        suite: {(p.N, p.K) for p in workbench.load_problems(suite)} for suite in ("unseen", "dense", "layers")
    }
    assert not groups["unseen"] & (groups["dense"] | groups["layers"])
    assert len(groups["layers"]) >= 30
    fitted = {shape[1:] for policy in bundled_policies() for shape in policy.shapes}
    assert fitted >= groups["layers"]
    assert not fitted & groups["unseen"]


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_rescoring_the_bundled_policy_gives_the_figure_in_its_file(card):
    policy = workbench.load_policy(f"bundled:{card}-bf16")
    scores = workbench.score_policies("bundled", f"recorded:{card}-layers").summary.iloc[0]
    assert scores["policy"] == policy.name
    assert scores["efficiency"] == pytest.approx(policy.held_out.mean, abs=1e-4)
    assert scores["missing"] == 0
    assert scores["held_out_speedup"] > 1
    assert policy.held_out.shapes >= 300


def test_a_tree_fitted_on_the_recording_holds_up_on_unseen_layers():
    """One of the five folds, with the default budget."""
    readings = Readings(LAYERS)
    matrix = gather(readings.select(readings.scopes()[0]), [], vendor=True).matrix
    withheld, recipe = folds(matrix, seed=0)[0], Recipe("tree", 16, 64, 0.01, "vendor", True, 0)
    tree = Learner(matrix.take(~withheld), recipe, lambda shapes: [VENDOR] * len(shapes)).selector()
    assert len(tree.leaves) <= 64
    assert len(tree.kernels) <= 16
    unseen = matrix.take(withheld)
    efficiencies = [
        unseen.efficiency(shape, first_legal(tree.rank(shape)[0], shape)) for shape in unseen.shapes
    ]
    assert weighted_mean(efficiencies, unseen.weights) >= 0.96


def test_bundled_means_the_one_for_the_problem_and_each_has_a_name():
    assert workbench.load_policy("bundled").name == "h100-bf16"
    assert workbench.load_policy("bundled", dtype="fp8").scope.d_operands == ("bias",)
    assert workbench.load_policy("bundled:h100-bf16-rrr").scope.layout == "rrr"
    scores = workbench.score_policies("bundled", "recorded:h100-quantized", dtype="mxfp4")
    assert scores.summary["missing"].tolist() == [0]
    options = {"family": "hopper", "arch": "sm_90", "layout": "rrr", "compile_only": True, "progress": False}
    guided = workbench.sweep("200x4096x4096", top_k=1, policy="bundled", **options)
    assert guided.df["status"].tolist() == ["compiled"]
    for name, dtype in (("bundled:h100-fp4", None), ("bundled", "fp32")):
        with pytest.raises(workbench.InputError, match="bundled:h100-mxfp4"):
            workbench.load_policy(name, dtype=dtype)


@pytest.mark.parametrize(
    ("device", "card"),
    [
        ("NVIDIA H200", "h200"),
        ("NVIDIA H200 NVL", "h200"),
        ("NVIDIA H100 PCIe", "h100"),
        ("NVIDIA H20", "h100"),
    ],
)
def test_bundled_means_the_one_for_this_card_unless_it_is_scored_on_anothers_times(gpus, device, card):
    gpus.append(SimpleNamespace(name=device, arch="sm_90"))
    assert workbench.load_policy("bundled", dtype="fp16").name == f"{card}-fp16"
    scores = workbench.score_policies("bundled", "recorded:h100-quantized", dtype="int8")
    assert scores.summary["policy"].tolist() == ["h100-int8"]


@each_policy
def test_every_kernel_that_a_bundled_policy_names_is_still_legal_and_keeps_its_name(policy):
    family, arch = builtin_family(policy.sources[0].family), architecture(policy.scope.arch)
    spec = family.spec(policy.scope.problem(max(policy.shapes)))
    for kernel in policy.selector.kernels:
        assert family.reject(kernel.config, arch, spec) is None
        assert family.kernel_name(kernel.config, spec) == kernel.name


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name.startswith("h100") or f"h100{name[4:]}" not in NAMES]
)
def test_matmul_builds_a_bundled_policys_pick_from_todays_kernels(name, monkeypatch):
    """Its picks for a decoding step and for a large GEMM, and a kernel of each of its pipelines."""
    pytest.importorskip("torch", reason="torch is not installed")
    from workbench.runtime import kernels

    policy, arch = workbench.load_policy(f"bundled:{name}"), architecture("sm_90")
    if missing := missing_toolchain(builtin_family(policy.sources[0].family), arch):
        pytest.skip(missing)
    card = SimpleNamespace(name=policy.scope.device, cu_count=policy.scope.cu_count)
    monkeypatch.setattr(kernels, "describe", lambda where: (card, arch))
    ours = [shape for shape in policy.shapes if policy.pick(policy.scope.problem(shape)).family != "vendor"]
    for shape in (min(ours), max(ours)):
        built = kernels.picked_kernel(None, None, policy.scope.problem(shape), name)
        assert built.artifact.config == policy.pick(policy.scope.problem(shape)).knobs
    for kernel in {kernel.config["pipeline"]: kernel for kernel in policy.selector.kernels}.values():
        shape = next(shape for shape in reversed(policy.shapes) if kernel.admits(shape))
        assert kernels.build_if_legal(built.family, kernel.config, policy.scope.problem(shape), arch)


def test_the_bundled_policies_pick_what_they_picked_when_released():
    """`scripts/renew.py` writes a policy's rows together with the policy."""
    table = pd.read_csv(Path(__file__).with_name("bundled_picks.csv"))
    assert set(table["policy"]) == set(NAMES)
    for row in table.itertuples():
        problem = workbench.Problem(row.M, row.N, row.K, experts=row.experts)
        assert workbench.load_policy(f"bundled:{row.policy}").pick(problem).kernel == row.kernel


def test_the_index_has_the_source_of_each_recording_and_policy():
    found = {f"bundled:{p.name}": {s.family: s.source_hash for s in p.sources} for p in bundled_policies()}
    query = "SELECT family, source_hash FROM kernels WHERE family != 'vendor'"
    for name in recordings():
        with reading(recording(name)) as sql:
            found[name] = dict(sql.execute(query))
    assert json.loads(bundled("data", "kernel_sources.json").read_text()) == found


def test_the_menus_say_what_is_of_earlier_kernels(monkeypatch):
    old = workbench.load_policy("bundled:h100-bf16").sources[0].source_hash
    monkeypatch.setattr(type(builtin_family("hopper")), "has_source", lambda _, used: used == old)
    policies = {option.value: option.label for option in built_in_policies()}
    assert policies["bundled:h100-bf16"] == "h100-bf16"
    assert policies["bundled:h100-fp8-block"] == "h100-fp8-block (earlier kernels)"
    labels = {source.key: source.label for source in recorded_sources()}
    assert labels[DENSE] == "Recorded: h100-dense"
    assert labels["recorded:h100-triton"] == "Recorded: h100-triton (earlier kernels)"


def test_a_guided_sweep_a_pick_and_matmul_say_that_a_policy_is_of_earlier_kernels(capsys, monkeypatch):
    note, name = "h100-bf16 was fitted to earlier kernels of hopper", "bundled:h100-bf16"
    assert run(["pick", name, "16x4096x4096"]) == 0
    assert note in capsys.readouterr().err
    problem = workbench.Problem(16, 4096, 4096, "bf16")
    plan = plan_sweep([problem], None, choose_target("hopper", "sm_90", compile_only=True))
    assert any(note in warning for warning in guide(plan, 1, name, Path(), "burst").warnings)

    pytest.importorskip("torch", reason="torch is not installed")
    from workbench.runtime import kernels

    card = SimpleNamespace(name="NVIDIA H100 80GB HBM3", cu_count=132)
    monkeypatch.setattr(kernels, "describe", lambda where: (card, architecture("sm_90")))
    monkeypatch.setattr(kernels, "warn_once", (warned := []).append)
    kernels.policy_on(None, None, problem.spec, object())
    assert [note in warning for warning in warned] == [True]


def test_bundled_follows_the_family_and_the_grouping(monkeypatch):
    """With made-up policies, for the kinds that only some cards have."""
    triton, dense = (workbench.load_policy(f"bundled:h100-{name}") for name in ("fp8-block", "bf16"))
    hopper = replace(triton, name="h100-fp8-block-z", sources=dense.sources)
    experts = workbench.Problem(64, 512, 512, "bf16", experts=8)
    grouped = replace(dense, name="h100-moe", scope=replace(dense.scope, spec=experts.spec))
    monkeypatch.setattr(loading, "bundled_policies", lambda: (dense, triton, hopper, grouped))
    assert workbench.load_policy("bundled", dtype="fp8_block").name == hopper.name
    assert workbench.load_policy("bundled", dtype="fp8_block", family="triton").name == triton.name
    scores = workbench.score_policies("bundled", "recorded:h100-fp8-block")
    assert scores.summary["policy"].tolist() == [triton.name]
    assert policy_for("bundled", [experts]).name == grouped.name
    with pytest.raises(workbench.InputError, match="covers fp8_block, rcr, grouped"):
        policy_for("bundled", [experts], dtype="fp8_block")


def test_a_policy_says_if_it_was_fitted_to_earlier_kernels():
    policy = workbench.load_policy("bundled:h100-fp8-block")
    family, recorded = builtin_family(policy.sources[0].family), "recorded:h100-fp8-block"
    for source_hash, earlier in (("0123abcd", True), (f"{family.hash_of(family.sources)}-7.1", False)):
        changed = replace(policy, sources=(replace(policy.sources[0], source_hash=source_hash),))
        for text in (str(changed), str(workbench.score_policies(changed, recorded))):
            assert (f"h100-fp8-block was fitted to earlier kernels of {family.name}" in text) == earlier


def test_a_policy_from_before_a_knob_was_added_still_builds():
    pytest.importorskip("torch", reason="torch is not installed")
    from workbench.runtime.kernels import build_if_legal

    policy, family = workbench.load_policy("bundled", arch="sm_90"), builtin_family("hopper")
    if missing := missing_toolchain(family, arch := architecture("sm_90")):
        pytest.skip(missing)
    config = policy.selector.kernels[0].config
    older = Config({knob: value for knob, value in config.items() if knob != "dependent_launch"})
    assert (
        build_if_legal(family, older, policy.scope.problem((4096, 4096, 4096)), arch).artifact.config
        == config
    )


@each_policy
def test_bare_sizes_are_of_the_policys_own_kind_and_an_export_agrees(policy, tmp_path):
    shapes = workbench.load_problems("quantized", experts=8 if policy.scope.spec.grouped else None)[:4]
    (path,) = policy.export(tmp_path / "picks.csv", problems=shapes)
    exported = pd.read_csv(path)
    assert exported["kernel"].tolist() == policy.picks(shapes)["kernel"].tolist()
    assert exported["kernel"].tolist() == [policy.pick(shape).kernel for shape in shapes]
    assert set(exported["kernel"]) != {"vendor"}

    other = workbench.Problem(16, 6144, 4096, policy.scope.dtype, "ccr")
    assert policy.pick(other).kernel == "vendor"
    with pytest.raises(workbench.InputError, match="ccr, and the policy covers"):
        policy.export(tmp_path / "other.csv", problems=[other])


def test_a_recordings_name_serves_in_commands_imports_and_plots(db, tmp_path, capsys):
    name = "recorded:h100-quantized"
    run(["results", "--db", name, "-o", str(tmp_path / "rows.csv")])
    run(["import", name, "--db", str(db)])
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert len(rows) == len(workbench.open_results(db).df) > 5000
    run(["score", "bundled", "--db", name, "--dtype", "mxfp8"])
    assert "0 missing" in (printed := capsys.readouterr().out)
    assert "unknown" not in printed

    by_name, read_back = (workbench.plots.heatmap(data, dtype="mxfp4", M=16) for data in (name, rows))
    assert by_name.data[1].text == read_back.data[1].text
    with pytest.raises(workbench.InputError, match="no column dtype"):
        workbench.plots.speedups(rows[["M", "N", "K", "latency_us"]])


def test_another_vendors_config_is_not_completed_with_defaults():
    pytest.importorskip("torch", reason="torch is not installed")
    from workbench.runtime.kernels import build_if_legal

    family, problem = builtin_family("triton"), workbench.Problem(256, 256, 256, "bf16")
    for_amd = Config({knob.name: knob.default[0] for knob in family.knobs(architecture("gfx942"), "bf16")})
    with pytest.warns(PolicyWarning, match="has other knobs on sm_90"):
        assert build_if_legal(family, for_amd, problem, architecture("sm_90")) is None


def test_bundled_is_scored_on_each_datatype_that_is_named_or_else_stored():
    def scored(policy, name, **filters):
        return workbench.score_policies(policy, f"recorded:h100-{name}", **filters).summary["policy"].tolist()

    assert sorted(scored("bundled", "quantized", dtype=["fp8", "mxfp4"])) == ["h100-fp8", "h100-mxfp4"]
    assert scored("bundled", "fp8-block") == ["h100-fp8-block"]
    with pytest.warns(PolicyWarning, match="not scored.*: int8"):
        assert scored("bundled:h100-fp8", "quantized", dtype=["fp8", "int8"]) == ["h100-fp8"]


def test_scoring_on_two_cards_results_says_which_it_leaves_out(db):
    workbench.import_results(["recorded:h100-fp8-block", "recorded:h200-fp8-block"], db)
    with pytest.warns(PolicyWarning, match="not scored.*NVIDIA H200.*--device"):
        workbench.score_policies("bundled", db, dtype="fp8_block")
    scores = workbench.score_policies("bundled", db, device="h200")
    assert scores.summary["policy"].tolist() == ["h200-fp8-block"]


def test_an_efficiency_says_when_it_leaves_shapes_out():
    assert "worst 100.0%) on only " in str(workbench.score_policies("bundled", "recorded:h100-triton"))


def test_bundled_follows_the_problems_in_pick_and_export(write, tmp_path, capsys):
    for dtype, layout, name in (("fp16", "rcr", "h100-fp16"), ("bf16", "rrr", "h100-bf16-rrr")):
        shapes = str(write("shapes.csv", f"M,N,K,dtype,layout\n100,4096,4096,{dtype},{layout}\n"))
        kernel = workbench.load_policy(f"bundled:{name}").pick(100, 4096, 4096).kernel
        assert kernel != "vendor"
        assert (
            run(["pick", "bundled", "--problems", shapes])
            == run(["pick", f"bundled:{name}", "100x4096x4096"])
            == 0
        )
        out, err = capsys.readouterr()
        assert (out.count(kernel), name in err) == (2, True)
        assert (
            run(["export", "bundled", "--problems", shapes, "-o", str(header := tmp_path / f"{name}.cuh")])
            == 0
        )
        assert f"{name} covers" in capsys.readouterr().err
        assert kernel in header.read_text()
        assert "nullptr" in header.read_text()


def test_another_family_and_an_ending_that_names_no_format_are_refused(tmp_path):
    with pytest.raises(workbench.InputError, match=r"the architecture 'H200'; give one by name: .*h200-bf16"):
        workbench.load_policy("bundled", arch="H200")
    with pytest.raises(workbench.InputError, match="kernels of hopper, not of triton"):
        workbench.load_policy("bundled", family="triton")
    with pytest.raises(workbench.InputError, match=r"policy\.yaml names no format"):
        workbench.load_policy("bundled").export(tmp_path / "policy.yaml")
    assert not list(tmp_path.iterdir())
