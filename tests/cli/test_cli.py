import io
import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pandas as pd
import pytest

import workbench
from workbench.cli.main import run

ONE_KERNEL = {"pipeline": ["pack_ab"], "tile_m": [48], "tile_n": [64], "micro_n": [16]}
ON_CPU = "sweep --family cpu --problems 8x8x8"


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch, db):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMM_WORKBENCH_DB", str(db))

    def cli(line, space=None):
        (tmp_path / "sweep.json").write_text(space if isinstance(space, str) else json.dumps(space))
        status = run([*line.split(), *([] if space is None else ["sweep.json"])])
        return status, *capfd.readouterr()

    return cli


def test_sweep_prints_winners_and_writes_every_row(cli):
    status, out, err = cli(
        "sweep --family cpu --problems 40x40x40 --problems 8x9x10 --csv all.csv", ONE_KERNEL
    )
    assert status == 0
    assert pd.read_csv(io.StringIO(out))["kernel"].tolist() == ["cpu_fp32_pack_ab_48x64x256_6x16"] * 2
    assert sorted(pd.read_csv("all.csv")["family"]) == ["cpu", "cpu", "vendor", "vendor"]
    assert "CPU" in err


@pytest.mark.parametrize(
    "body", ["def gemm(a, b, out): pass", "def gemm(a, b, out): pass\ndef reject(problem): return 'never'"]
)
def test_a_wrong_kernel_or_an_unsolved_problem_exits_1(cli, write, body):
    write("k.py", f'DEVICE = "cpu"\n{body}')
    status, out, err = cli("sweep --family k.py --problems 8x8x8")
    assert (status, len(out.splitlines())) == (1, 1)
    assert "no ok kernel but the baseline" in err
    assert "k.py on 8x8x8: " in err


def test_a_compile_only_sweep_shows_no_speed(cli):
    status, _, err = cli(f"{ON_CPU} --compile-only --csv all.csv", ONE_KERNEL)
    rows = pd.read_csv("all.csv")
    assert (status, rows["status"].tolist()) == (0, ["compiled"])
    assert rows[["latency_us", "tflops", "speedup"]].isna().all(axis=None)
    assert "nothing was run" in err


def test_a_compile_only_sweep_prints_each_build_with_its_shapes(cli, db):
    pytest.importorskip("triton", reason="triton is not installed")
    line = "sweep --family triton --arch gfx950 --problems 256x256x256,512x512x512,255x255x255"
    _, out, _ = cli(line, {"pipeline": "plain", "tile_m": 64, "tile_n": 64, "tile_k": 32})
    printed = pd.read_csv(io.StringIO(out))
    assert printed["shapes"].tolist() == ["255x255x255", "256x256x256 512x512x512"]
    results, name = workbench.open_results(db), printed["kernel"][0]
    with pytest.raises(workbench.InputError, match="give shape"):
        workbench.inspect_kernel(results, name)
    code = workbench.inspect_kernel(results, name, shape="512x512x512")
    assert code.figures["registers"] == printed["registers"][1]


def test_expand_reads_ranges_and_cks_sections_and_explains_the_rest(cli):
    space = {
        "tile_config": {
            "tile_m": {"min": 24, "max": 48, "step": 8},
            "tile_n": {"values": [64]},
            "micro_n": 16,
        },
        "trait_config": {"pipeline": {"values": ["pack_b"]}},
    }
    _, legal, _ = cli("expand --family cpu", space)
    assert legal.split() == ["cpu_fp32_pack_b_24x64x256_6x16", "cpu_fp32_pack_b_48x64x256_6x16"]
    _, rejected, _ = cli("expand --family cpu --rejected", space)
    assert [line.split("\t")[1] for line in rejected.splitlines()] == [
        "tile_m must be a multiple of micro_m"
    ] * 2


def test_an_unknown_pipeline_is_rejected_with_a_warning(cli):
    status, out, err = cli("expand --family cpu", ONE_KERNEL | {"pipeline": ["pack_b", "newer"]})
    assert (status, len(out.split())) == (0, 1)
    assert "pipeline 'newer' is unknown here" in err


def test_shapes_prints_what_it_can_read_back(cli, write):
    status, out, _ = cli("shapes dense 1x2x3 --dtype fp16")
    assert (status, out[:6]) == (0, "M,N,K,")
    assert workbench.load_problems(write("s.csv", out)) == workbench.load_problems(
        ["dense", "1x2x3"], dtype="fp16"
    )


def test_shapes_sets_the_kind_and_prints_it(cli, write):
    _, out, _ = cli("shapes 8x8x8 --dtype bf16 --batch 4 --activation swiglu --accumulate --out-dtype fp32")
    kind = {"batch": 4, "activation": "swiglu", "accumulate": True, "out_dtype": "fp32"}
    assert workbench.load_problems(write("s.csv", out)) == [workbench.Problem(8, 8, 8, "bf16", **kind)]
    assert out.startswith("M,N,K,dtype,layout,out_dtype,d_operands,fast_accumulation,name,weight,")


def test_kinds_are_swept_fitted_scored_and_picked(cli):
    flags = "--dtype bf16 --batch 3 --activation relu --accumulate --out-dtype fp32"
    status, out, _ = cli(f"{ON_CPU},8x16x8 {flags}", ONE_KERNEL)
    winner = pd.read_csv(io.StringIO(out)).iloc[0]
    assert status == 0
    assert winner[["batch", "activation", "accumulate", "out_dtype"]].tolist() == [3, "relu", True, "fp32"]
    _, out, _ = cli(ON_CPU, ONE_KERNEL)
    assert out.splitlines()[0].endswith("speedup,stage")

    assert cli("fit --kind table -o p.json")[0] == 2
    for chosen in ("--batched", "--activation relu", "--accumulate"):
        assert cli(f"fit --kind table --no-vendor -o p.json --force {chosen}")[0] == 0
        assert "relu, accumulating, batched" in cli(f"score p.json {chosen}")[1]
    assert cli("score p.json --no-batched")[0] == 2
    assert cli(f"pick p.json 8 8 8 {flags}")[1].strip() == winner["kernel"]
    assert cli("pick p.json 8 8 8 --batch 3 --activation gelu")[2].startswith("borrowed from")
    assert cli("pick p.json 8 8 8 --activation gelu")[1] == "vendor\n"


def test_expand_says_when_a_family_lacks_a_kind(cli):
    status, _, err = cli("expand --family ck_tile --arch gfx942 --batch 2")
    assert (status, err) == (2, "error: ck_tile has no batched GEMM\n")


def test_doctor_says_how_to_get_what_is_missing(cli, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    status, out, _ = cli("doctor")
    assert status == 0
    assert "install gcc or clang" in out


@pytest.mark.parametrize(
    ("line", "space", "message"),
    [
        (ON_CPU, {"tile_q": [1]}, "unknown knob 'tile_q'; accepted: pipeline, tile_m"),
        (ON_CPU, {"tile_m": [0]}, "tile_m cannot be 0; accepted: whole numbers from 1"),
        (ON_CPU, {"tile_m": ["big"]}, "tile_m cannot be 'big'"),
        (ON_CPU, {"tile_m": {"min": 1, "max": 9, "step": 0}}, "tile_m: step cannot be 0"),
        (ON_CPU, {"tile_m": {"min": 1, "max": 10**30}}, "at most 10,000,000"),
        (ON_CPU, {f"tile_{axis}": {"min": 1, "max": 999} for axis in "mnk"}, "at most 10,000,000"),
        (ON_CPU, {"tile_m": [7]}, "none of the 12 combinations is legal"),
        (ON_CPU, '{"tile_m": [48], "tile_m": [96]}', "given twice"),
        (ON_CPU, "{\n nonsense", "sweep.json, line 2"),
        pytest.param(ON_CPU, "[" * 100_000, "nested too deeply", id="nested"),
        (f"{ON_CPU} --dtype fp7", None, "unknown dtype 'fp7'; accepted: fp32"),
        (f"{ON_CPU} --dtype int8", None, "cpu has no dtype 'int8'"),
        (f"{ON_CPU} --batch 0", None, "--batch"),
        (f"{ON_CPU} --activation tanh", None, "unknown activation 'tanh'; accepted: gelu"),
        (f"{ON_CPU} --out-dtype bf16", None, "unknown out_dtype for fp32 'bf16'; accepted: fp32"),
        (f"{ON_CPU} --dtype mxfp8 --out-dtype fp32", None, "accepted: fp16, bf16"),
        ("sweep --family cpu --problems 8x9x8 --activation swiglu", None, "swiglu needs an even N"),
        ("shapes 8x8x8 --dtype fp8 --out-dtype fp32", None, "unknown out_dtype for fp8"),
        (f"{ON_CPU} --arch sm_1", None, "unknown architecture 'sm_1'; accepted: cpu"),
        (f"{ON_CPU} --arch sm_90", None, "cannot target sm_90"),
        (f"{ON_CPU} --mode fast", None, "accepted: burst, sustained"),
        (f"{ON_CPU} --layout ccc", None, "unknown layout"),
        (f"{ON_CPU} --kernel-timeout 0", None, "--kernel-timeout"),
        (f"{ON_CPU} --time-budget nan", None, "budget"),
        (f"{ON_CPU} --csv .", None, "it is a folder"),
        (f"{ON_CPU} --csv same --db same", None, "would overwrite same"),
        (f"{ON_CPU} --csv sweep.json", ONE_KERNEL, "would overwrite sweep.json"),
        (f"{ON_CPU} --frobnicate", None, "--frobnicate"),
        (f"{ON_CPU} nothing.json", None, "no sweep file or preset"),
        ("sweep --family cpu --problems 0x8x8", None, "M must be a whole number from 1"),
        ("sweep --family cpu --problems 2000000x2000000x8", None, "GiB"),
        ("sweep --family cublas --problems 8x8x8", None, "unknown family 'cublas'; accepted: hopper"),
        ("sweep --family cpu --family hopper --problems 8x8x8", None, "no architecture in common"),
        ("sweep", None, "--problems"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(cli, db, line, space, message):
    status, out, err = cli(line, space)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not db.exists()


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, workbench; workbench.Problem; workbench.sweep; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "triton", "plotly", "ipywidgets"}.isdisjoint(loaded)
    needing_torch = (
        [] if find_spec("torch") else ["matmul", "grouped_matmul", "add_to_inductor", "accelerate"]
    )
    assert all(getattr(workbench, name) for name in workbench.__all__ if name not in needing_torch)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")  # noqa: PTH110
@pytest.mark.parametrize(
    ("line", "errors_too"), [("--version", False), ("shapes layers", False), ("--help", True)]
)
def test_output_to_a_full_disk_is_one_line(line, errors_too):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "workbench", *line.split()]
        done = subprocess.run(command, stdout=full, stderr=full if errors_too else subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert errors_too or done.stderr == "error: cannot write the output: No space left on device\n"
