import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import workbench
from workbench import InputError, Problem
from workbench.model.spec import D_OPERANDS, LAYOUTS
from workbench.policies.policy import PolicyWarning

torch = pytest.importorskip("torch", reason="torch is not installed")

EVEN_M = """
    import numpy as np

    DEVICE = "cpu"
    DTYPES = ["bf16"]
    SPACE = {"unroll": [1]}

    def reject(problem, *, unroll):
        return "M is odd" if problem.M % 2 else None

    def gemm(a, b, out, *, unroll, bias=0):
        out[...] = a.astype(np.float32) @ b.astype(np.float32).T + np.float32(bias)
"""


def one_tile(m, n, k):
    return {"tile_m": 48, "tile_n": 64, "micro_n": 16, "pipeline": "pack_ab"} if m > 2 else None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_picked_kernel_runs_in_each_layout(layout, drawn, fallbacks):
    tensors, verify = drawn(Problem(37, 70, 29, "fp32", layout))
    outputs = [workbench.matmul(**tensors, policy=one_tile) for _ in range(2)]
    assert outputs[0].data_ptr() != outputs[1].data_ptr()
    verify(outputs[1])
    assert not fallbacks


def test_each_call_is_checked_and_pytorch_does_what_the_kernel_cannot(fallbacks):
    a, b, room = torch.randn(8, 16), torch.randn(16, 4), torch.randn(8 * 32 + 1)
    workbench.matmul(a, b, policy=one_tile)
    assert not fallbacks
    others = [room[1:129].view(8, 16), room[:256].view(8, 32)[:, :16], a[:1].expand(8, 16), a[:2], a[:0]]
    for count, other in enumerate(others, 1):
        torch.testing.assert_close(workbench.matmul(other, b, policy=one_tile), other @ b)
        assert len(fallbacks) == count
    assert workbench.matmul(a.double(), b.double(), policy=one_tile).dtype == torch.float64
    batched = torch.vmap(lambda x: workbench.matmul(x, b, policy=one_tile))(a.expand(3, 8, 16).clone())
    torch.testing.assert_close(batched[2], a @ b)
    with torch.autocast("cpu", torch.bfloat16):
        assert workbench.matmul(a, b, policy=one_tile).dtype == torch.bfloat16


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_runs_kernels_and_lays_gradients_out_like_their_tensors(compiled, fallbacks):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 4, 16), (6, 16), (6,)))

    def layer(x, weight, bias):
        return workbench.matmul(x, weight.T, bias=bias, activation="swiglu", policy=one_tile)

    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    gate, up = torch.nn.functional.linear(x, weight, bias).chunk(2, -1)
    expected = torch.autograd.grad((torch.nn.functional.silu(gate) * up).sum(), (x, weight, bias))
    found = torch.autograd.grad(layer(x, weight, bias).sum(), (x, weight, bias))
    torch.testing.assert_close(found, expected, check_stride=True)
    assert not fallbacks


def test_a_gradient_can_be_differentiated_again(fallbacks):
    a, b = torch.randn(3, 8, 16, requires_grad=True), torch.randn(3, 16, 4, requires_grad=True)

    def penalty(product):
        (slope,) = torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), (a, b))

    found = penalty(partial(workbench.matmul, policy=one_tile))
    torch.testing.assert_close(found, penalty(torch.matmul), rtol=1e-4, atol=1e-4)
    assert not fallbacks


@pytest.mark.parametrize(
    ("of_a", "of_b", "by_kernel"),
    [
        ((2, 3, 4, 8), (8, 5), True),
        ((2, 3, 4, 8), (2, 3, 8, 5), True),
        ((2, 1, 4, 8), (3, 8, 5), True),
        ((2, 4, 8), (8,), True),
        ((4, 8), (3, 8, 5), False),
        ((8,), (3, 8, 5), False),
        ((8,), (8, 5), False),
        ((8,), (8,), False),
        ((2, 0, 8), (8, 5), False),
    ],
    ids=str,
)
def test_leading_axes_and_out_are_those_of_torch_matmul(of_a, of_b, by_kernel, fallbacks):
    a, b = torch.randn(of_a), torch.randn(of_b)
    out = torch.full_like(expected := a @ b, torch.nan)
    torch.testing.assert_close(workbench.matmul(a, b, policy=one_tile), expected)
    assert workbench.matmul(a, b, policy=one_tile, out=out) is out
    torch.testing.assert_close(out, expected)
    assert bool(fallbacks) != by_kernel


def test_scales_and_addends_have_the_leading_axes_too(drawn):
    tensors, verify = drawn(Problem(6, 16, 128, "fp8_block", d_operands=D_OPERANDS))
    tensors |= {name: tensors[name].unflatten(0, (2, 3)) for name in ("a", "a_scale", "row_bias", "residual")}
    verify(workbench.matmul(**tensors, policy="vendor").flatten(0, 1))
    with pytest.raises(InputError, match=r"residual must begin with the axes \[2, 3\], and is \[3, 2, 16\]"):
        workbench.matmul(**tensors | {"residual": tensors["residual"].view(3, 2, 16)})


def test_out_may_be_strided_or_an_input_and_autograd_sees_the_write():
    a, b = torch.randn(100, 100), torch.randn(100, 100)
    for out in (torch.empty(100, 100).T, torch.empty(4, 25, 200)[..., :100]):
        workbench.matmul(a.view(out.shape), b, policy=one_tile, out=out)
        torch.testing.assert_close(out, a.view(out.shape) @ b, rtol=1e-4, atol=1e-4)
    expected = a @ b + a
    workbench.matmul(a, b, residual=a, policy=one_tile, out=a)
    torch.testing.assert_close(a, expected, rtol=1e-4, atol=1e-4)

    loss = (a * torch.ones(1, requires_grad=True)).sum()
    workbench.matmul(b, b, policy=one_tile, out=a)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    into = torch.compile(
        lambda: workbench.matmul(b[None], b, policy=one_tile, out=a[None]),
        fullgraph=True,
        backend="aot_eager",
    )
    a.zero_()
    into()
    torch.testing.assert_close(a, b @ b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["fp8", "int8", "fp8_block", "mxfp8", "mxfp4"])
def test_pytorch_gives_each_quantised_type_its_reference(dtype, drawn):
    tensors, verify = drawn(Problem(5, 130, 160, dtype, d_operands=D_OPERANDS))
    verify(workbench.matmul(**tensors, policy="vendor"))


KINDS = {
    "batch": Problem(37, 70, 29, "fp32", batch=3, d_operands=D_OPERANDS),
    "gelu": Problem(37, 70, 29, "fp32", activation="gelu", d_operands=["bias"]),
    "swiglu": Problem(37, 70, 29, "fp32", "rrr", batch=2, activation="swiglu"),
    "fp32 output": Problem(37, 70, 29, "bf16", out_dtype="fp32", d_operands=["bias"]),
    "bf16 from MX": Problem(5, 32, 64, "mxfp4", batch=2, out_dtype="bf16", activation="relu"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batches_activations_and_wider_outputs_run_in_the_kernel_and_in_pytorch(kind, drawn, fallbacks):
    problem = KINDS[kind]
    tensors, verify = drawn(problem)
    call = partial(workbench.matmul, **tensors, activation=problem.activation, out_dtype=problem.out_dtype)
    verify(call(policy=one_tile))
    assert not fallbacks
    verify(call(policy="vendor"))
    assert len(fallbacks) == 1


@pytest.mark.parametrize("dtype", ["fp8", "fp8_block"])
def test_pytorch_takes_a_batch_of_scaled_gemms(dtype, drawn):
    tensors, verify = drawn(Problem(5, 130, 160, dtype, batch=2, d_operands=D_OPERANDS))
    verify(workbench.matmul(**tensors, policy="vendor"))


def test_a_batch_of_one_keeps_its_axis(fallbacks):
    a, b = torch.randn(1, 8, 16), torch.randn(1, 16, 4)
    torch.testing.assert_close(workbench.matmul(a, b, policy=one_tile), a @ b)
    assert not fallbacks


def test_a_fitted_policy_runs_a_kernel_file_only_where_it_is_legal(
    write, db, tmp_path, drawn, fallbacks, quick_sweeps
):
    shapes = workbench.load_problems("8x32x32,64x32x32", dtype="bf16", d_operands="bias")
    results = workbench.sweep(shapes, family=write("even.py", EVEN_M), db=db, progress=False)
    workbench.fit_policy(results, "table", vendor=False).export(path := tmp_path / "policy.json")
    for m, by_pytorch in ((6, 0), (7, 1)):
        tensors, verify = drawn(Problem(m, 32, 32, "bf16", d_operands=["bias"]))
        verify(workbench.matmul(**tensors, policy=path))
        assert len(fallbacks) == by_pytorch
    with pytest.warns(PolicyWarning, match="covers bf16, rcr, bias, not fp32"):
        workbench.matmul(torch.ones(2, 2), torch.ones(2, 2), policy=path)


def test_with_no_bundled_policy_for_the_device_it_says_so():
    with pytest.warns(PolicyWarning, match="no bundled policy covers fp16, rrr on CPU"):
        assert workbench.matmul(torch.ones(3, 5).half(), torch.ones(5, 2).half()).tolist() == [[5, 5]] * 3


def test_threads_do_not_share_a_launch():
    def work(seed):
        a, b = (torch.full((200, 200), float(seed)) for _ in "ab")
        return all((workbench.matmul(a, b, policy=one_tile) == 200 * seed**2).all() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"a": [[1.0]]}, "a must be a torch tensor, not list"),
        ({"b": torch.ones(4, 8)}, r"b \[K, N\], not \[2, 32\] and \[4, 8\]"),
        ({"b": torch.ones(32, 8).half()}, "must be alike"),
        ({"b": torch.ones(32, 8, device="meta")}, "b is on meta"),
        ({"bias": torch.ones(2)}, r"bias must be torch.float32 \[8\]"),
        ({"out_dtype": "fp16"}, "out_dtype"),
        ({"activation": "tanh"}, "unknown activation 'tanh'"),
        ({"activation": "swiglu", "b": torch.ones(32, 7)}, "needs an even N"),
        ({"a": torch.ones(3, 2, 32), "b": torch.ones(4, 32, 8)}, "one more axis in front, of the same size"),
        ({"a_scale": torch.ones(2)}, "given together"),
        ({"out": torch.ones(8, 2)}, r"out must be \[2, 8\], not \[8, 2\]"),
        ({"a": torch.ones(3, 2, 32), "out": torch.ones(6, 8)}, r"out must be \[3, 2, N\], not \[6, 8\]"),
        ({"a": torch.ones(4, 32), "out": torch.ones(4, 8).half()}, "out must be torch.float32"),
        ({"out": torch.ones(2, 8, requires_grad=True)}, "out= takes no gradient"),
        ({"policy": {"tile_m": 64}}, "wrong kind"),
        ({"policy": "missing.json"}, "there is no policy"),
        ({"a": torch.ones(2, 32).char(), "b": torch.ones(32, 8).char()}, "need a_scale and b_scale"),
        (
            {"a": torch.ones(2, 32).char(), "b": torch.ones(32, 8).char()}
            | {"a_scale": torch.ones(8), "b_scale": torch.ones(2)},
            r"accepted: torch.float32 \[2\] and \[8\] for int8",
        ),
    ],
)
def test_bad_input_names_its_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        workbench.matmul(**{"a": torch.ones(2, 32), "b": torch.ones(32, 8), "policy": one_tile} | changes)


def test_it_compiles_whole_and_follows_the_policy_that_it_is_given(fallbacks, write):
    def layer(a, b, policy):
        return workbench.matmul(a, b, policy=policy).relu()

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    ours, vendors = workbench.load_policy(one_tile, family="cpu"), workbench.load_policy("vendor")
    rules = [
        (9, one_tile, 1),
        (9, partial(one_tile), 1),
        (9, write("none.py", "def select(m, n, k): pass"), 2),
    ]
    for m, policy, by_pytorch in ((5, ours, 0), (9, ours, 0), (9, vendors, 1), *rules):
        a, b = torch.randn(m, 12), torch.randn(12, 7)
        torch.testing.assert_close(compiled(a, b, policy), (a @ b).relu())
        assert len(fallbacks) == by_pytorch
    compiled(a, b.requires_grad_(), ours).sum().backward()
    assert b.grad.shape == (12, 7)


def test_it_compiles_after_a_server_has_frozen_the_heap():
    policy, a, b = workbench.load_policy(one_tile, family="cpu"), torch.randn(5, 12), torch.randn(12, 7)
    gc.freeze()
    try:
        layer = torch.compile(lambda: workbench.matmul(a, b, policy=policy), fullgraph=True, backend="eager")
        torch.testing.assert_close(layer(), a @ b)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()


def test_a_compiled_graph_takes_quantised_types(drawn):
    tensors, verify = drawn(Problem(5, 16, 64, "mxfp4", d_operands=["bias"], batch=2, activation="swiglu"))
    options = {"policy": "vendor", "activation": "swiglu"}
    layer = torch.compile(lambda x: workbench.matmul(**x, **options), fullgraph=True, backend="aot_eager")
    verify(layer(tensors))
