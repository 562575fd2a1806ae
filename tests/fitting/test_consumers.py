"""The config files of vLLM, SGLang and AITER, written under their names and read back by their lookups."""

import json
from dataclasses import replace

import pytest

import workbench
from workbench.fitting import training_data
from workbench.fitting.ragged import RaggedChecks
from workbench.policies.candidate import ANY_SIZES, CHECKED
from workbench.policies.rules.vllm import KNOBS

BLOCK_KERNEL = """
    import time
    import numpy as np

    DEVICE, DTYPES = "cpu", ["fp8_block"]
    ALIASES = {"tile_m": "BLOCK_SIZE_M"}
    SPACE = {"BLOCK_SIZE_M": [16, 64], "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
    SPACE |= {"num_warps": 4, "num_stages": 3}

    def gemm(a, b, out, *, a_scale, b_scale, BLOCK_SIZE_M, **rest):
        out[:] = (a.astype("f4") * a_scale) @ (b.astype("f4") * b_scale).T
        time.sleep(0.005 * ((BLOCK_SIZE_M == 16) != (len(a) <= 16)))
"""


def test_vllm_files_round_trip_through_their_naming_and_lookup(write, db, tmp_path, quick_sweeps):
    results = workbench.sweep(
        "8x128x128,16x128x128,64x128x128", family=write("block.py", BLOCK_KERNEL), db=db
    )
    policy, device = workbench.fit_policy(results, "table"), results.df["device"][0].replace(" ", "_")
    for consumer, block in (("vllm", "[128,128]"), ("sglang", "[128, 128]")):
        config, side = policy.export(tmp_path / consumer, consumer, db=db)
        assert config.name == f"N=128,K=128,device_name={device},dtype=fp8_w8a8,block_shape={block}.json"
        entries = json.loads(config.read_text())
        assert [(m, list(knobs)) for m, knobs in entries.items()] == [
            (m, list(KNOBS)) for m in ("8", "16", "64")
        ]
        assert [knobs["BLOCK_SIZE_M"] for knobs in entries.values()] == [
            policy.pick(m, 128, 128).knobs["tile_m"] for m in (8, 16, 64)
        ]
        assert "block.py" in side.read_text()
        assert "own entry withheld" in side.read_text()
    assert not workbench.score_policies(tmp_path / "vllm", db, baseline=policy).df["changed"].any()
    config.unlink()
    with pytest.raises(workbench.InputError, match="exists"):
        policy.export(tmp_path / "sglang", "sglang")
    assert not config.exists()


def test_vllm_is_refused_for_another_kernel(fitted, plant, tmp_path):
    with pytest.raises(workbench.InputError, match="timed hopper in bf16"):
        fitted("tree").export(tmp_path / "out", "vllm")
    for family, knobs, cause in (
        ("a.py", "k", "exactly the knobs"),
        ("b.py", tuple((k, 256) for k in KNOBS), "divide 128"),
    ):
        db = plant({(16, 128, 128): {knobs: 1}}, dtype="fp8_block", family=family)
        with pytest.raises(workbench.InputError, match=cause):
            workbench.fit_policy(db, family=family).export(tmp_path / "out", "vllm")
    db = plant(
        {(16, 128, 128): {tuple((k, 64) for k in KNOBS): 1}}, "fp8_block", family="c.py", accumulate=True
    )
    with pytest.raises(workbench.InputError, match="cover no accumulation into C"):
        workbench.fit_policy(db, family="c.py").export(tmp_path / "out", "sglang")
    assert not (tmp_path / "out").exists()


def config(rows, **more):
    return tuple((dict(zip(KNOBS, (rows, 64, 128, 1, 4, 2), strict=True)) | more).items())


@pytest.fixture
def plant_file(plant, monkeypatch):
    """Plants the times of a kernel file whose configs are legal on every shape."""
    monkeypatch.setattr(training_data, "envelope", lambda passed: ANY_SIZES[: len(min(passed))])
    for step in ("at_best", "run"):
        monkeypatch.setattr(
            RaggedChecks, step, lambda _, kernel, *shapes: replace(kernel, rules_from=CHECKED)
        )
    return lambda cells, dtype, **options: plant(cells, dtype, family="theirs.py", **options)


@pytest.mark.parametrize(
    ("device", "arch", "vllm", "sglang"),
    [
        ("AMD Instinct MI300X VF", "gfx942", "AMD_Instinct_MI300X", "AMD_Instinct_MI300X_VF"),
        ("AMD Instinct MI300X HF", "gfx942", "AMD_Instinct_MI300X_HF", "AMD_Instinct_MI300X_HF"),
        ("AMD Radeon Graphics", "gfx1151", "AMD_Radeon_8060S", "AMD_Radeon_Graphics"),
        ("AMD Radeon AI PRO R9700", "gfx1201", "AMD_Radeon_R9700", "AMD_Radeon_AI_PRO_R9700"),
        ("AMD Instinct MI250X / MI250", "gfx90a", "AMD_Instinct_MI250X_MI250", "AMD_Instinct_MI250X___MI250"),
    ],
)
def test_an_amd_card_has_the_name_that_each_server_looks_for(
    plant_file, tmp_path, device, arch, vllm, sglang
):
    knobs = config(16, kpack=2, matrix_instr_nonkdim=16, waves_per_eu=0)
    db = plant_file({(16, 256, 128): {knobs: 1}}, "fp8_block", device=device, arch=arch)
    policy = workbench.fit_policy(db, "table")
    for server, name in (("sglang", sglang), ("vllm", vllm)):
        path, side = policy.export(tmp_path / server, server)
        assert path.name.startswith(f"N=256,K=128,device_name={name},dtype=")
        assert json.loads(path.read_text()) == {"16": dict(knobs)}
    assert ("amd-smi" in side.read_text()) == (arch == "gfx90a")


def test_aiters_file_has_only_bounds_that_it_tries_and_is_scored_by_its_own_lookup(plant_file, tmp_path):
    small, large = (
        config(16, NUM_KSPLIT=4, cache_modifier=".cg"),
        config(128, NUM_KSPLIT=1, cache_modifier=None),
    )
    cells = {(m, 256, 512): {small: 1 + (m > 20), large: 2 - (m > 20)} for m in (2, 20, 30, 9000)}
    db = plant_file(cells, "bf16", arch="gfx950")
    path, side = workbench.fit_policy(db, "table").export(tmp_path / "out", "aiter-triton", db=db)
    assert path.name == "gfx950-GEMM-A16W16-N=256-K=512.json"
    assert json.loads(path.read_text()) == {
        "M_LEQ_4": dict(small),
        "M_LEQ_32": dict(large),
        "any": dict(large),
    }
    # M = 20 shares its bound with M = 30, and takes twice its best time.
    assert f"(not held out): {0.5**0.25:.1%}" in side.read_text()
    picks = workbench.load_policy(tmp_path / "out").picks("4x256x512,5x256x512,4x256x256")
    assert [name[:16] for name in picks["kernel"]] == ["BLOCK_SIZE_M=16_", "BLOCK_SIZE_M=128", "vendor"]


@pytest.mark.parametrize(
    ("knobs", "options", "cause"),
    [
        (config(16), {}, "for AMD's GPUs"),
        (config(16, unroll=2), {"arch": "gfx942"}, "exactly the knobs"),
        (config(16), {"arch": "gfx942", "activation": "relu"}, "cover no relu activation"),
    ],
)
def test_aiter_is_refused_for_another_kernel(plant_file, tmp_path, knobs, options, cause):
    policy = workbench.fit_policy(plant_file({(16, 128, 128): {knobs: 1}}, "bf16", **options), "table")
    with pytest.raises(workbench.InputError, match=cause):
        policy.export(tmp_path / "out", "aiter-triton")
