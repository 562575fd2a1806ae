"""Tuning vLLM's MoE kernel: the kernel file, the tutorial and the benchmark."""

import json
import re
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest

import workbench
from workbench.cli.main import run
from workbench.families.registry import load_family
from workbench.fitting.ragged import RaggedChecks
from workbench.model.architecture import CPU
from workbench.model.paths import bundled
from workbench.policies.rules.vllm import KNOBS

KERNEL = bundled("notebooks", "tutorials", "vllm_moe.py")
TINY = {"hidden_size": 96, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
TINY |= {"num_attention_heads": 2, "dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def _fit_runs_no_kernel(monkeypatch):
    """The fit's checks are slow, and have tests of their own. The export's check still runs."""
    monkeypatch.setattr(RaggedChecks, "run", lambda _, kernel, *shapes: kernel)


@pytest.mark.skipif(not (find_spec("triton") and find_spec("torch")), reason="triton or torch is missing")
def test_the_kernel_file_follows_the_routing_in_tritons_interpreter():
    program = Path(__file__).with_name("interpreted_vllm_moe.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    verdicts = json.loads(done.stdout.splitlines()[-1])
    assert set(verdicts.values()) == {"ok"}, verdicts


def test_a_new_vllm_is_measured_again(write, monkeypatch):
    family = load_family(write("k.py", "DEVICE = 'cpu'\ndef gemm(a, b, out):\n    from vllm import kernel\n"))
    monkeypatch.setattr(metadata, "version", lambda package: "1.2")
    assert family.compiler(CPU).endswith("numba 1.2, vllm 1.2")


def test_the_tutorial_goes_from_a_config_to_both_folders(execute, tmp_path):
    printed = execute("tutorials/7_vllm_moe.ipynb", config=TINY, tokens=[1, 64])
    assert "VLLM_TUNED_CONFIG_FOLDER" in printed
    assert "checked only at the swept counts" not in printed
    for folder in ("moe_configs", "sglang_moe_configs/configs/triton_*"):
        (path,) = tmp_path.glob(f"{folder}/E=4,N=32,device_name=*.json")
        assert {key: list(knobs) for key, knobs in json.loads(path.read_text()).items()} == {
            key: list(KNOBS) for key in ("1", "64")
        }


def test_the_guide_sweeps_only_what_the_kernel_takes(write, capsys):
    guide = (Path(__file__).parents[2] / "docs" / "vllm-moe.md").read_text()
    flags, kept = re.search(r"shapes config.json (.*) \| grep -E '(.*)' >", guide).groups()
    config = write("config.json", json.dumps(TINY | {"n_shared_experts": 1}))
    assert run(["shapes", str(config), *flags.split()]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if re.search(kept, line)]
    every = workbench.load_problems(config, tp=2, ep=1)
    assert workbench.load_problems("\n".join(lines)) == [each for each in every if each.experts > 1]


def test_the_benchmark_races_a_config_from_outside_the_space(execute, write, tmp_path, monkeypatch):
    monkeypatch.setattr(RaggedChecks, "failure", lambda *arguments: "")
    entries = {"1": dict(zip(KNOBS, (32, 64, 64, 1, 4, 3), strict=True)) | {"SPLIT_K": 1}}
    shipped = write("E=4,N=16,device_name=any.json", json.dumps(entries))
    options = {"config": TINY, "tokens": [8], "kernel": "vllm_moe_stand_in.py", "record_in": "r.csv"}
    assert "x the shipped config" in execute("benchmarks/vllm_moe_tuning.ipynb", shipped=shipped, **options)
    rows = pd.read_csv(tmp_path / "r.csv")
    assert rows[["M", "N", "K", "experts", "peer"]].to_numpy().tolist() == [
        [16, 32, 96, 4, "vllm"],
        [16, 96, 16, 4, "vllm"],
    ]
    assert (rows["peer_us"] > 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8", "fp8_block"])
def test_vllms_kernel_passes_the_check_inside_a_graph(dtype, db):
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")
    options = {"experts": 16, "experts_per_token": 2, "fast_accumulation": dtype == "fp8"}
    problems = [workbench.Problem(m, 384, 512, dtype, **options) for m in (2, 666)]
    space = {"tile_m": [16, 64], "tile_n": 128, "tile_k": 128, "group_m": 1, "warps": 4, "stages": 3}
    rows = workbench.sweep(problems, space, family=KERNEL, db=db, progress=False).df
    rows = rows[rows["family"] == KERNEL.name]
    outcomes = rows[["status", "timing"]].to_numpy().tolist()
    assert outcomes == [["ok", "graph"]] * 4, rows[["M", "kernel", "status", "timing", "reason"]].to_string()
