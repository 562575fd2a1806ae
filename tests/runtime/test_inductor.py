import pytest

import workbench

torch = pytest.importorskip("torch", reason="torch is not installed")

CPU = ("cpu", {"tile_m": 48, "tile_n": 64, "micro_n": 16, "pipeline": "pack_ab"}, "fp32")
HOPPER = (
    "hopper",
    {"pipeline": "pingpong", "tile_m": 64, "tile_n": 64, "split_k": 1, "cluster_m": 1},
    "bf16",
)
TRITON = ("triton", {"pipeline": "splitk", "tile_m": 64, "tile_n": 64, "tile_k": 32}, "bf16")


@pytest.fixture
def contest(monkeypatch, tmp_path):
    """The names that Inductor has timed. Ours are made to win, so that the compiled model calls them."""
    from torch._inductor import config
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    timed, benchmark = set(), AlgorithmSelectorCache.benchmark_choice

    def rigged(choice, *arguments):
        timed.add(choice.name)
        return benchmark(choice, *arguments) * (1e-3 if choice.name.startswith("workbench") else 1)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setattr(AlgorithmSelectorCache, "benchmark_choice", staticmethod(rigged))
    torch.compiler.reset()
    with config.patch({"external_matmul": [], "compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield timed


@pytest.mark.parametrize(
    ("family", "space", "dtype"),
    [CPU, *(pytest.param(*case, marks=pytest.mark.gpu) for case in (HOPPER, TRITON))],
    ids=["cpu", "hopper", "triton"],
)
def test_the_kernels_compete_and_serve_dynamic_sizes(family, space, dtype, contest, db, monkeypatch):
    from workbench.runtime import routes
    from workbench.toolchains.devices import survey_gpus

    if family == "hopper" and survey_gpus().devices[0].arch != "sm_90":
        pytest.skip("gpu: needs an H100 or H200")
    names = workbench.add_to_inductor(
        family, space, problems="128x128x256", dtype=dtype, db=db, progress=False
    )
    assert names
    launched, launch = [], routes._KernelRoute.__call__
    monkeypatch.setattr(routes._KernelRoute, "__call__", lambda *a: launched.append(1) or launch(*a))

    model = torch.compile(lambda x, weight: torch.mm(x, weight.T), fullgraph=True, dynamic=True)
    options = {"device": "cpu"} if family == "cpu" else {"device": "cuda", "dtype": torch.bfloat16}
    for m, k in ((200, 256), (77, 512), (33, 100)):
        x, weight = torch.randn(m, k, **options), torch.randn(128, k, **options)
        model(x, weight)
        launched.clear()
        torch.testing.assert_close(
            model(x, weight).float(), x.float() @ weight.float().T, atol=0.02, rtol=0.01
        )
        assert len(launched) == (family != "hopper" or k % 8 == 0)
    assert contest >= {"mm", *names}

    contest.clear()
    layer, bias = torch.compile(torch.nn.functional.linear, fullgraph=True), torch.randn(128, **options)
    x, weight = torch.randn(40, 64, **options), torch.randn(128, 64, **options)
    layer(x, weight, bias)
    launched.clear()
    expected = x.float() @ weight.float().T + bias.float()
    torch.testing.assert_close(layer(x, weight, bias).float(), expected, atol=0.02, rtol=0.01)
    assert (len(launched), contest >= {"addmm", *names}) == (1, True)


@pytest.mark.parametrize("options", [{"dtype": "fp8"}, {"problems": workbench.Problem(8, 64, 64, "fp8")}])
def test_quantised_problems_are_not_for_inductor(options, db):
    with pytest.raises(workbench.InputError, match=r"torch\.mm has no fp8"):
        workbench.add_to_inductor("cpu", db=db, **options)
