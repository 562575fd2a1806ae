"""`scripts/renew.py`, with the `cpu` family in place of a GPU's."""

import json
import lzma

import bench_peers
import pandas as pd
import pytest
import renew

import workbench
from workbench.families.registry import builtin_family
from workbench.policies.loading import bundled_policies
from workbench.results.recordings import recordings


class Peer(type(builtin_family("vendor"))):
    name = "peer"


@pytest.fixture
def step(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return lambda line: (renew.main(line.split()), "".join(capfd.readouterr()))


def test_every_bundled_name_can_be_renewed():
    policies = set()
    for name in recordings():
        card, recording = renew.parsed(name.removeprefix("recorded:"))
        policies |= {f"{card}-{policy}" for policy in recording.dtypes.values() if policy}
    assert policies == {policy.name for policy in bundled_policies()}
    assert {each.race for each in renew.RECORDINGS.values()} <= {None, *bench_peers.RACES}


def test_one_sweep_gives_a_recording_a_policy_and_a_race(step, tmp_path, monkeypatch, quick_sweeps):
    monkeypatch.setitem(renew.RECORDINGS, "x", renew.Recording("small", {"fp32": "y"}, pick="best", race="x"))
    monkeypatch.setitem(bench_peers.RACES, "x", bench_peers.Race("small", "fp32", Peer()))
    record = "record out cpu-x --races --problems 8x64x64,32x96x64 --max-instances 2"
    renew.record("cpu-x", tmp_path / "out", True, "8x64x64", max_instances=2, time_budget_s=0.001)
    status, printed = step("pack out/cpu-x.db --root root")
    assert (status, "is not complete" in printed, (tmp_path / "root").exists()) == (1, True, False)
    assert step(record)[0] == step("pack out/cpu-x.db --root root --races")[0] == 0

    data = tmp_path / "root" / "data"
    (tmp_path / "kept.db").write_bytes(lzma.decompress((data / "recordings" / "cpu-x.db.xz").read_bytes()))
    kept = workbench.open_results(tmp_path / "kept.db").df
    assert kept["family"].value_counts().to_dict() == {"cpu": 4, "vendor": 2}
    assert set(kept["origin"]) == {"recorded"}
    assert pd.read_csv(data / "benchmarks" / "vs_peers.csv")["peer"].tolist() == ["peer", "torch"] * 2
    assert pd.read_csv(data / "benchmarks" / "vs_vendor.csv")["kernel"].str.startswith("cpu").sum() == 2
    policy = workbench.load_policy(data / "policies" / "cpu-y.json")
    assert (policy.recipe.kind, sorted(policy.shapes)) == ("model", [(8, 64, 64), (32, 96, 64)])
    picks = pd.read_csv(tmp_path / "root" / renew.PICKS)
    assert picks["kernel"].tolist() == policy.picks(picks[["M", "N", "K"]])["kernel"].tolist()
    sources = {"cpu": builtin_family("cpu").source_hash}
    index = json.loads((data / "kernel_sources.json").read_text())
    assert index == {"bundled:cpu-y": sources, "recorded:cpu-x": sources}


def test_another_card_an_unknown_name_and_an_unseen_layer_are_refused(step, tmp_path):
    status, printed = step("record out z900-dense cpu-sparse")
    assert status == 1
    assert "z900-dense is named after another card" in printed
    assert "CARD-weight-only" in printed

    shape = workbench.load_problems("unseen")[0]
    rows = pd.DataFrame({"M": [1], "N": shape.N, "K": shape.K, "kernel": "k", "latency_us": 5.0})
    workbench.import_results(rows.assign(dtype="bf16", device="NVIDIA H200"), tmp_path / "h200-layers.db")
    status, printed = step("pack h200-layers.db --root root")
    assert (status, "of the suite unseen" in printed, (tmp_path / "root").exists()) == (1, True, False)
