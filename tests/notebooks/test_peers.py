import sys
from statistics import median
from types import SimpleNamespace

import bench_peers
import pandas as pd
import pytest

import workbench
from workbench import Problem
from workbench.numerics.arrays import TorchArrays
from workbench.numerics.check import check
from workbench.numerics.inputs import as_operands, draw_inputs
from workbench.numerics.reference import compute_reference


def test_a_race_records_a_row_for_each_shape_and_replaces_its_earlier_ones(execute, quick_sweeps):
    space = {"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "micro_n": 16}
    options = {"problems": "M,N,K,batch\n8,16,8,2\n8,8,8,3", "space": space, "record_in": "r.csv"}
    assert "torch" in execute("benchmarks/vs_peers.ipynb", races="batched batched", family="cpu", **options)
    rows = pd.read_csv("r.csv")
    assert (
        ",".join(rows) == "device,suite,dtype,M,N,K,batch,experts,activation,kernel,latency_us,peer,peer_us"
    )
    assert rows[["batch", "peer"]].to_numpy().tolist() == [[3, "torch"], [2, "torch"]]


def test_a_refined_race_times_only_our_winner_again(db, quick_sweeps):
    race = bench_peers.RACES["batched"]
    results = workbench.sweep(race.problems("8x16x8"), family="cpu", max_instances=1, refine=1, db=db)
    cells = bench_peers.timed_afresh(results, "cpu", race).set_index("family")
    finals = results.df.query("family == 'cpu' and stage == 'final'")
    assert sorted(cells.index) == ["cpu", "vendor"]
    assert cells.loc["cpu", "kernel"] == finals.loc[finals["latency_us"].idxmin(), "kernel"]
    (row,) = bench_peers.peer_rows(cells.reset_index(), "cpu", race.suite).itertuples()
    assert [row.latency_us, row.peer_us] == [
        median(cells.loc[each, "samples_us"]) for each in ("cpu", "vendor")
    ]


@pytest.fixture
def deep_gemm(monkeypatch):
    """A stand-in that multiplies as DeepGEMM's interface describes, and leaves the padding NaN."""
    torch = pytest.importorskip("torch", reason="torch is not installed")

    def decoded(x, rows):
        if not isinstance(x, tuple):
            return x.float()
        return x[0].float() * x[1].repeat_interleave(128, -1).repeat_interleave(rows, -2)

    def dense(a, b, c, compiled_dims):
        c.copy_(decoded(a, 1) @ decoded(b, 128).mT)

    def contiguous(a, b, c, experts, compiled_dims):
        assert all(set(tile) <= {tile[0], -1} for tile in experts.view(-1, 128).tolist())
        products = torch.einsum("mk,mnk->mn", decoded(a, 1), decoded(b, 128)[experts])
        c.copy_(products.masked_fill(experts[:, None] < 0, torch.nan))

    def masked(a, b, c, counts, expected_m, compiled_dims):
        dense(a, b, c, compiled_dims)
        c[torch.arange(c.shape[1]) >= counts[:, None]] = torch.nan

    functions = {"get_mn_major_tma_aligned_tensor": lambda x: x}
    for name in ("fp8_fp4_gemm_nt", "bf16_gemm_nt"):
        functions |= {
            name: dense,
            f"m_grouped_{name}_contiguous": contiguous,
            f"m_grouped_{name}_masked": masked,
        }
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(**functions))


@pytest.mark.parametrize("dtype", ["bf16", "fp8_block"])
@pytest.mark.parametrize("groups", [None, "contiguous", "masked"])
def test_deep_gemm_gets_its_layouts_and_its_rows_come_back_in_order(dtype, groups, deep_gemm):
    grouping = {"experts": 4, "routing": (3, 0, 130, 1)} if groups else {}
    problem, arrays = Problem(134, 128, 128, dtype, **grouping), TorchArrays("cpu")
    operands = as_operands(problem, draw_inputs(problem, arrays), arrays.empty((134, 128), "bf16"))
    call, read = bench_peers.deep_gemm_call(operands, groups)
    call()
    assert check(read()[None], problem, compute_reference(operands, arrays), arrays, 1).reason == ""


def test_pytorchs_int4_kernel_gets_its_nibbles_and_scales_in_its_own_order(monkeypatch):
    torch = pytest.importorskip("torch", reason="torch is not installed")

    def multiply(a, packed, group, affine):
        codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten(1).T.float()
        scales, offsets = affine.float().repeat_interleave(group, 0).unbind(-1)
        return (a.float() @ ((codes - 8) * scales + offsets)).to(a.dtype)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda packed, inner_k_tiles: packed)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)
    problem, arrays = Problem(3, 16, 256, "w4a16_int4"), TorchArrays("cpu")
    operands = as_operands(problem, draw_inputs(problem, arrays), arrays.empty((3, 16), "bf16"))
    bench_peers.Int4Pack().bind(SimpleNamespace(spec=problem.spec), operands).finish()
    assert check(operands.out[None], problem, compute_reference(operands, arrays), arrays, 1).reason == ""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "family", "shape", "peers"),
    [
        ("swiglu", "triton", "33x1200x256", ["torch"]),
        ("w4a16_int4", "hopper", "16x1024x2048", ["torch", "torch_bf16"]),
    ],
)
def test_pytorch_at_its_best_is_right_and_counts_as_torch(name, family, shape, peers, db):
    race = bench_peers.RACES[name]
    families = [family, *race.opponents()]
    results = workbench.sweep(race.problems(shape), family=families, max_instances=2, db=db)
    assert results.passed, results
    assert sorted(bench_peers.peer_rows(results.df, family, race.suite)["peer"]) == peers
