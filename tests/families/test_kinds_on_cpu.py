"""Batches, activations, other output types and accumulation, in `vendor`, `cpu` and a kernel file."""

import numpy as np
import pytest

import workbench
from workbench import InputError, Problem
from workbench.families.registry import builtin_family
from workbench.model.architecture import CPU
from workbench.model.config import Config
from workbench.model.spec import ACTIVATIONS, D_OPERANDS
from workbench.numerics.arrays import NumpyArrays
from workbench.numerics.inputs import as_operands, draw_inputs

pytestmark = pytest.mark.usefixtures("quick_sweeps")

TILE = {"pipeline": "pack_ab", "tile_m": 12, "tile_n": 16, "tile_k": 64, "micro_m": 6, "micro_n": 8}
SHAPE = (19, 42, 96)
KINDS = [
    Problem(*SHAPE, "fp32", "crr", batch=3),
    *(Problem(*SHAPE, "fp32", activation=name) for name in ACTIVATIONS),
    Problem(*SHAPE, "fp32", accumulate=True),
    Problem(*SHAPE, "bf16", "ccr", out_dtype="fp32", accumulate=True),
    Problem(*SHAPE, "fp16", out_dtype="fp32"),
    Problem(*SHAPE, "fp16", activation="gelu", d_operands=["bias"]),
    Problem(*SHAPE, "mxfp8", out_dtype="bf16"),
    Problem(*SHAPE, "mxfp4", out_dtype="bf16", batch=2, activation="silu"),
    Problem(*SHAPE, "bf16", "rrr", batch=2, activation="swiglu", d_operands=D_OPERANDS, accumulate=True),
]

EVERY_KIND = """
    import numpy as np
    from scipy.special import erf

    DEVICE, DTYPES = "cpu", ["fp32", "bf16"]
    SPACE = {"fault": ["none", "first_gemm", "always_relu", "up_first", "overwrites", "rounds_to_bf16"]}

    def gemm(a, b, out, *, fault, batch=1, activation=None, accumulate=False, out_dtype=None):
        if batch > 1 and fault == "first_gemm":
            b = b[:1]
        x = a.astype(np.float32) @ b.astype(np.float32).swapaxes(-1, -2)
        if activation == "gelu":
            x = x.clip(0) if fault == "always_relu" else x * (1 + erf(x / 2**0.5)) / 2
        if activation == "swiglu":
            gate, up = np.split(x, 2, axis=-1)[:: -1 if fault == "up_first" else 1]
            x = gate / (1 + np.exp(-gate)) * up
        if out_dtype and fault == "rounds_to_bf16":
            x = x.astype(a.dtype)
        out[...] = out + x if accumulate and fault != "overwrites" else x
"""


def test_cpu_and_the_baseline_pass_every_kind_and_a_second_sweep_resumes(db):
    results = workbench.sweep(KINDS, TILE, family="cpu", db=db, progress=False)
    assert results.df[["status", "reason"]].drop_duplicates().to_numpy().tolist() == [["ok", ""]]
    assert len(results.df) == 2 * len(KINDS)
    batched = results.df[results.df["batch"] == 3]
    assert (batched["tflops"] * batched["latency_us"]).tolist() == pytest.approx(
        [3 * 2e-6 * 19 * 42 * 96] * 2
    )
    assert workbench.sweep(KINDS, TILE, family="cpu", db=db, progress=False).run == 2
    assert workbench.open_results(db).history()["run"].max() == 1


@pytest.mark.parametrize("problem", [each for each in KINDS if each.dtype[:2] != "mx"], ids=repr)
def test_the_cpu_kernel_agrees_with_pytorch(problem):
    """The check's own reference is left out of this, in case the two share a misunderstanding."""
    torch = pytest.importorskip("torch")
    family, arrays, tensor = builtin_family("cpu"), NumpyArrays(), problem.tensors()["out"]
    inputs = draw_inputs(problem, arrays)
    operands = as_operands(
        problem, inputs, inputs.get("out", np.zeros(tensor.shape, arrays.type(tensor.dtype)))
    )
    given = {name: torch.tensor(x.astype(np.float64)) for name, x in operands.by_name().items()}
    x = given["a"] @ given["b"].mT + given.get("residual", 0)
    x = x + given["bias"][..., None, :] if "bias" in given else x
    x = x + given["row_bias"][..., None] if "row_bias" in given else x
    if problem.activation == "swiglu":
        x = torch.nn.functional.silu(x[..., :21]) * x[..., 21:]
    elif problem.activation:
        x = getattr(torch.nn.functional, problem.activation)(x)

    family.bind(family.build(Config(TILE), CPU, problem.spec), operands)()
    ulp = {"fp32": 2**-22, "fp16": 2**-10, "bf16": 2**-7}[problem.out_dtype]
    np.testing.assert_allclose(operands.out.astype(np.float64), (x + given["out"]).numpy(), ulp, 5e-5)


def test_a_kernel_file_gets_each_kind_by_keyword_and_each_mistake_is_caught(write, db):
    faults = {
        "first_gemm": Problem(*SHAPE, batch=3),
        "always_relu": Problem(8, 8, 8192, "bf16", activation="gelu"),
        "up_first": Problem(*SHAPE, activation="swiglu"),
        "overwrites": Problem(*SHAPE, accumulate=True),
        "rounds_to_bf16": Problem(*SHAPE, "bf16", out_dtype="fp32"),
    }
    named = [Problem(**vars(problem) | {"name": fault}) for fault, problem in faults.items()]
    rows = workbench.sweep(named, family=write("kernel.py", EVERY_KIND), db=db, progress=False).df
    assert len(rows) == 7 * len(faults)
    assert (rows["status"] == (rows["fault"] == rows["name"]).map({True: "mismatch", False: "ok"})).all()
    assert (
        rows[rows["fault"] == "first_gemm"].set_index("name").at["first_gemm", "reason"].startswith("C[1,0,")
    )


def test_a_kernel_file_without_the_keyword_is_skipped_and_its_own_knob_of_that_name_still_works(write, db):
    kernel = write(
        "plain.py",
        """
        DEVICE, SPACE = "cpu", {"activation": ["mine"]}
        def gemm(a, b, out, activation, **config):
            assert (activation, config) == ("mine", {})
            out[...] = a @ b.T
        """,
    )
    problems = [Problem(8, 8, 8), Problem(8, 8, 8, batch=2, activation="relu")]
    rows = workbench.sweep(problems, family=kernel, db=db, progress=False).df
    plain, fused = rows[rows["family"] == "plain.py"].sort_values("batch").itertuples()
    assert (plain.status, plain.activation, plain.knob_activation) == ("ok", "", "mine")
    assert (fused.status, fused.reason) == (
        "skipped",
        "plain.py has no batched GEMM and no relu activation: "
        "its entry point has no keyword batch or activation",
    )

    alone = workbench.sweep(problems[1:], family=kernel, db=db, progress=False)
    assert dict(zip(alone.df["family"], alone.df["status"], strict=True)) == {
        "vendor": "ok",
        "plain.py": "skipped",
    }
    assert not alone.passed


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_the_cpu_kernel_reads_and_rounds_every_16_bit_value(name):
    arrays, family = NumpyArrays(), builtin_family("cpu")
    every = arrays.view(np.arange(2**16, dtype=np.uint16), name)[:, None]
    factors = np.array([[1], [0.75], [2.5], [2**-9]], arrays.type(name))
    problem, out = Problem(len(every), 4, 1, name), np.empty((len(every), 4), arrays.type(name))
    operands = as_operands(problem, {"a": every, "b": factors}, out)
    family.bind(family.build(Config(TILE), CPU, problem.spec), operands)()
    with np.errstate(all="ignore"):
        expected = (every.astype(np.float32) * factors.T.astype(np.float32)).astype(out.dtype)
        np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "batch must be a whole number"),
        ({"activation": "tanh"}, "unknown activation 'tanh'; accepted: gelu, silu"),
        ({"activation": "swiglu"}, "swiglu needs an even N"),
        ({"accumulate": "false"}, "accumulate must be True or False"),
        ({"dtype": "fp8", "out_dtype": "fp32"}, "unknown out_dtype for fp8 'fp32'; accepted: bf16, fp16"),
    ],
)
def test_a_kind_that_cannot_be_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        Problem(8, 9, 8, **options)


def test_another_datatype_inherits_an_opt_in_output_only_if_it_was_named():
    assert Problem(1, 1, 32, "fp32").with_dtype("bf16").out_dtype == "bf16"
    assert Problem(1, 1, 32, "bf16").with_dtype("mxfp4").out_dtype == "fp16"
    assert Problem(1, 1, 32, out_dtype="fp32").with_dtype("bf16").out_dtype == "fp32"
    assert Problem(1, 1, 32, "fp16", out_dtype="fp32").with_dtype("bf16").out_dtype == "fp32"
    assert Problem(1, 1, 32, "fp16", out_dtype="fp32").with_dtype("fp8").out_dtype == "bf16"
