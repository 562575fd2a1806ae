"""The recordings, the policies and the figures that come with the workbench."""

import pandas as pd
import pytest

import workbench
from workbench.families.registry import builtin_family, missing_toolchain
from workbench.model.architecture import architecture
from workbench.model.config import Config
from workbench.model.paths import bundled
from workbench.policies.bundled import bundled_policies
from workbench.results.recordings import recording, recordings
from workbench.workflows import benchmark

DENSE = "recorded:h100-dense"


def test_recordings_are_small_and_labelled():
    assert 0 < sum(path.stat().st_size for path in recordings().values()) < 10_000_000
    for name in recordings():
        assert set(workbench.open_results(name).runs["origin"]) == {"recorded"}


def test_a_recording_cannot_be_written_to():
    before = recording(DENSE).read_bytes()
    with pytest.raises(workbench.InputError, match="read-only"):
        workbench.sweep("8x8x8", family="vendor", db=DENSE, progress=False)
    assert recording(DENSE).read_bytes() == before
    with pytest.raises(workbench.InputError, match=DENSE):
        workbench.open_results("recorded:h900")


def test_the_published_rows_are_the_recordings(tmp_path):
    results = workbench.open_results(DENSE, run=1)
    benchmark.record(results, tmp_path / "rows.csv")
    published = pd.read_csv(bundled("data", "benchmarks", "vs_vendor.csv"))
    assert len(pd.read_csv(tmp_path / "rows.csv").merge(published)) == len(workbench.load_problems("dense"))
    assert f"{results.speedup:.3f}x" in bundled("docs", "figures.md").read_text()


def test_the_unseen_suite_shares_no_layer_with_the_others():
    groups = {
        suite: {(p.N, p.K) for p in workbench.load_problems(suite)} for suite in ("unseen", "dense", "layers")
    }
    assert not groups["unseen"] & (groups["dense"] | groups["layers"])
    assert len(groups["layers"]) >= 30


def test_rescoring_the_bundled_policy_gives_the_figure_in_its_file():
    policy = workbench.load_policy("bundled", arch="sm_90")
    scores = workbench.score_policies(policy, DENSE, run=1).summary.iloc[0]
    assert scores["efficiency"] == pytest.approx(policy.held_out.mean, abs=1e-4)
    assert scores["missing"] == 0
    assert scores["held_out_speedup"] > 1


@pytest.mark.parametrize("policy", bundled_policies(), ids=lambda policy: policy.name)
def test_every_kernel_that_a_bundled_policy_names_still_builds(policy):
    pytest.importorskip("torch", reason="torch is not installed")
    from workbench.runtime.kernels import build_if_legal

    arch, problem = architecture(policy.scope.arch), policy.scope.problem((4096, 4096, 4096))
    families = {source.family: builtin_family(source.family) for source in policy.sources}
    for family in families.values():
        if missing := missing_toolchain(family, arch):
            pytest.skip(missing)
    for kernel in policy.selector.kernels:
        built = build_if_legal(families[kernel.family], kernel.config, problem, arch)
        assert built is not None, kernel.name
        assert built.family.kernel_name(kernel.config, built.artifact.signature) == kernel.name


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
