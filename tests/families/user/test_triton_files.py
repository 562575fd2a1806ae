"""A kernel file that launches Triton kernels, as its author wrote them."""

import pytest

import workbench
from workbench import Problem
from workbench.families.registry import load_family
from workbench.model.architecture import architecture
from workbench.sweeps.cell_details import command_for
from workbench.toolchains.worker import call_in_worker

pytest.importorskip("triton", reason="triton is not installed")
pytest.importorskip("torch", reason="torch is not installed")
pytestmark = pytest.mark.usefixtures("quick_sweeps")

THEIRS = """
    import torch
    import triton
    import triton.language as tl
    BN = 32
    @triton.autotune([triton.Config({"BM": bm, "BN": BN}, num_warps=bm // 16) for bm in (32, 64)], key=["M"])
    @triton.heuristics({"EVEN": lambda args: args["K"] % 32 == 0})
    @triton.jit
    def kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, EVEN: tl.constexpr):
        rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
        acc, ks = tl.zeros((BM, BN), tl.float32), tl.arange(0, 32)
        for k in range(0, K, 32):
            inside = (k + ks < K) | EVEN
            x = tl.load(a + rows[:, None] * K + k + ks, (rows[:, None] < M) & inside, other=0)
            y = tl.load(b + columns[:, None] * K + k + ks, (columns[:, None] < N) & inside, other=0)
            acc = tl.dot(x, tl.trans(y), acc)
        tl.store(c + rows[:, None] * N + columns, acc, (rows[:, None] < M) & (columns < N))

    def matmul(a, b, c):
        assert a.is_cuda and torch.cuda.get_device_properties(a.device).multi_processor_count > 1
        torch.zeros(1, device="cuda")
        (M, K), N = a.shape, len(b)
        kernel[lambda meta: (triton.cdiv(M, meta["BM"]), triton.cdiv(N, meta["BN"]))](a, b, c, M, N, K)
"""
GLUE = """
    from theirs import matmul

    DEVICE, ALIASES = "gpu", {"tile_m": "BM", "tile_n": "BN"}

    def reject(problem, **config):
        return "too short" if problem.K < 8 else None

    def gemm(a, b, out):
        matmul(a, b, out)
"""


@pytest.fixture
def kernel_file(write):
    def kernel_file(old="", new=""):
        write("theirs.py", THEIRS.replace(old, new))
        return write("glue.py", GLUE)

    return kernel_file


@pytest.mark.parametrize(("arch", "instruction"), [("gfx942", "v_mfma"), ("sm_90", "MMA")])
def test_an_autotuned_kernel_compiles_for_a_card_that_is_not_here(kernel_file, db, arch, instruction):
    asking = 'BN = 16 if triton.runtime.driver.active.get_current_target().backend == "hip" else 32'
    file = kernel_file("BN = 32", asking) if arch == "gfx942" else kernel_file()
    options = {"family": file, "arch": arch, "compile_only": True, "db": db, "progress": False}
    results = workbench.sweep("256x256x256,8x8x4", **options)
    built = results.df[results.df["status"] == "compiled"].sort_values("tile_m")
    lanes = 64 if arch == "gfx942" else 32
    assert built[["tile_m", "threads"]].to_numpy().tolist() == [[32, 2 * lanes], [64, 4 * lanes]], results
    assert (built["registers"] > 0).all()
    assert set(built["tile_n"]) == {16 if arch == "gfx942" else 32}  # It asked as it was imported.
    assert built["instructions"].str.contains(instruction).all()
    assert results.df.query("K == 4")["reason"].tolist() == ["too short"] * 2

    code = workbench.inspect_kernel(results, built["kernel"].iloc[0])
    assert (instruction in code.disassembly, "def gemm" in code.source) == (True, True)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("tl.trans(y)", "tl.trans(z)", "theirs.py:15: CompilationError: NameError"),
        ("a.shape, len(b)", "a.shape, 1 / 0", "theirs.py:21: ZeroDivisionError"),
        ("constexpr):", "constexpr, more):", "theirs.py:22: LaunchArgumentsError: kernel() missing 1 "),
    ],
)
def test_an_error_names_the_users_file_and_line(kernel_file, db, old, new, said):
    options = {"arch": "gfx942", "max_instances": 1, "db": db, "progress": False}
    results = workbench.sweep("64x64x64", family=kernel_file(old, new), **options)
    assert results.failures["reason"].item().startswith(said)


@pytest.mark.gpu
def test_each_config_of_an_autotuned_kernel_runs_alone(kernel_file, db):
    wrong_with_64 = kernel_file("columns, acc,", "columns, acc * (1 + BM // 64),")
    rows = workbench.sweep("150x272x100", family=wrong_with_64, db=db, progress=False).df
    assert rows.query("family == 'glue.py'").sort_values("tile_m")["status"].tolist() == ["ok", "mismatch"]


def test_with_no_gpu_each_config_is_checked_in_the_interpreter_and_none_is_timed(kernel_file, db):
    faults = "(z if K == 71 else acc.to(x.dtype) * (1 + BM // 64)), ((rows[:, None] < M) | (K == 72)) &"
    file = kernel_file("acc, (rows[:, None] < M) &", faults)
    shapes = "8x8x4,50x40x70,50x40x71,30x32x72"
    results = workbench.sweep(shapes, family=file, arch="cpu", db=db, progress=False)
    rows = results.df.sort_values(["K", "tile_m"])
    assert rows["status"].tolist()[:5] == ["skipped", "skipped", "checked", "mismatch", "failed"], results
    assert rows["reason"].iloc[4].startswith("theirs.py:16: NameError")
    assert rows["reason"].iloc[6] == "wrote outside its output"
    assert rows[["latency_us", "tflops", "speedup"]].isna().all(axis=None)
    assert "Checked in Triton's interpreter: nothing was timed" in str(results)
    drawn = workbench.plots.heatmap(results, x="tile_m", y="shape").to_json()
    assert ("checked in Triton's interpreter" in drawn, "TFLOPS" in drawn) == (True, False)
    assert "--arch=cpu --problems=50x40x70 --dtype=bf16 --fresh" in command_for(rows.iloc[2])


def test_the_interpreter_names_a_store_that_overruns_a_tensor_of_the_host_code(write, db):
    write("theirs.py", THEIRS.replace("acc, (rows[:, None] < M) &", "acc,"))
    glue = write("glue.py", GLUE.replace("matmul(a, b, out)", "matmul(a, b, c := out.clone()); out.copy_(c)"))
    results = workbench.sweep(
        "64x32x8,63x32x8", family=glue, arch="cpu", max_instances=1, db=db, progress=False
    )
    rows = results.df.set_index("M")
    assert rows.loc[64, "status"] == "checked"
    assert rows.loc[63, "reason"].startswith("theirs.py:16: IndexError: this store writes outside its tensor")


def _build_as_the_pool_does(family):
    """In a worker: gives two problems' builds, and whether each compile was a hit in Triton's cache."""
    import triton

    arch, config, hits = architecture("sm_90"), next(iter(family.space(None, "bf16"))), []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    built = [family.build_ahead(config, arch, family.spec(Problem(m, 64, 64, "bf16"))) for m in (64, 128)]
    return built, hits


def test_for_a_gpu_the_pool_compiles_each_kernel_once_and_fills_tritons_cache(
    kernel_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    family = load_family(kernel_file()).for_timing()
    (first, second), hits = call_in_worker("the build", 300, _build_as_the_pool_does, family)
    assert hits == [False, True, True]
    assert (first.kernels, first.stats["registers"] > 0) == (second.kernels, True)
    assert len(list((tmp_path / "triton").glob("*/kernel.cubin"))) == 1


@pytest.mark.gpu
def test_on_a_gpu_the_timing_worker_compiles_nothing(kernel_file, db, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    results = workbench.sweep("150x272x100", family=kernel_file(), db=db, progress=False)
    rows = results.df.query("family == 'glue.py'")
    assert (rows["status"].tolist(), (rows["registers"] > 0).all()) == (["ok", "ok"], True), results
    assert len(list((tmp_path / "triton").glob("*/kernel.json"))) == 2  # Another key would add an entry.


@pytest.mark.gpu
def test_host_code_that_needs_real_data_still_runs_on_a_gpu(kernel_file, db):
    file = kernel_file(
        'torch.zeros(1, device="cuda")', "torch.cuda.is_current_stream_capturing() or a.sum().item()"
    )
    results = workbench.sweep("64x64x64", family=file, max_instances=1, db=db, progress=False)
    assert results.passed, results
