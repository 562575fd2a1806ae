"""What the host passes to the Hopper kernels, seen through a fake CUDA driver."""

import struct
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from workbench import Problem
from workbench.families.base import Artifact
from workbench.families.hopper.family import HopperFamily
from workbench.families.hopper.params import FastDivisor, GemmParams
from workbench.families.spaces import expand, parse_space
from workbench.model.architecture import architecture
from workbench.model.spec import D_OPERANDS
from workbench.numerics.arrays import Operands, TorchArrays
from workbench.numerics.inputs import as_operands, draw_inputs
from workbench.toolchains import gpu_driver

FAMILY, ARCH = HopperFamily(), architecture("sm_90")
PLAIN = {"tile_m": 128, "tile_n": 96, "swap_ab": False, "split_k": 1, "cluster_m": 1}
SWAPPED = PLAIN | {"tile_m": 16, "tile_n": 64, "swap_ab": True}
CASES = {
    "multicast": ("bf16", "rcr", PLAIN | {"pipeline": "cooperative", "cluster_m": 2, "raster_width": 2}),
    "transposed": ("fp16", "crr", PLAIN | {"pipeline": "pingpong", "tile_n": 64, "dependent_launch": True}),
    "swapped": ("fp8", "rcr", SWAPPED | {"pipeline": "pingpong", "raster": "m"}),
    "streamed": ("bf16", "rcr", SWAPPED | {"pipeline": "cooperative", "tile_k": 128}),
    "split": ("int8", "rcr", PLAIN | {"pipeline": "splitk", "split_k": 2}),
    "converted": ("mxfp8", "rcr", SWAPPED | {"pipeline": "pingpong", "tile_k": 64}),
    "preshuffled": ("mxfp4", "rcr", SWAPPED | {"pipeline": "preshuffle", "tile_k": 128}),
    "grouped": ("fp8_block", "rcr", SWAPPED | {"pipeline": "cooperative", "tile_n": 128}),
    "int4": ("w4a16_int4_g32_zp", "rcr", SWAPPED | {"pipeline": "splitk", "tile_k": 256}),
    "nvfp4": ("w4a16_nvfp4", "rcr", SWAPPED | {"pipeline": "cooperative", "tile_k": 64}),
    "batched": ("bf16", "rrr", PLAIN | {"pipeline": "cooperative", "tile_n": 64}),
}
KINDS = {
    "grouped": {"N": 256, "experts": 5, "activation": "swiglu"},
    "nvfp4": {"experts": 5},
    "batched": {"batch": 3, "accumulate": True},
}


def artifact_and_operands(case, folder, m=520):
    dtype, layout, knobs = CASES[case]
    sizes = {"M": m, "N": 72, "K": 288} | KINDS.get(case, {})
    problem, arrays = Problem(dtype=dtype, layout=layout, d_operands=D_OPERANDS, **sizes), TorchArrays("cpu")
    ((config, reason),) = expand(FAMILY, parse_space(knobs), ARCH, problem.spec)
    assert reason is None
    out = arrays.empty(problem.tensors()["out"].shape, problem.out_dtype)
    operands = as_operands(problem, draw_inputs(problem, arrays), out)
    return Artifact(config, ARCH, problem.spec, folder, {}), operands


def as_text(launch, tensors):
    """A launch with its parameter block in 8-byte words: a tensor's name for its address, else two uint32."""
    names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    words = [
        names.get(word) or (f"{word % 2**32}:{word >> 32}" if word >> 32 else str(word))
        for (word,) in struct.iter_unpack("<Q", launch.params)
    ]
    return f"{launch.entry} {launch.shape} {launch.attributes} {' '.join(words)}"


def test_a_change_to_a_launch_comes_with_a_new_launch_version(cuda, tmp_path, request):
    """Pins each grid, parameter block and tensor map, with its swizzle and L2 promotion."""
    lines = []
    for case in CASES:
        launch = FAMILY.bind(*artifact_and_operands(case, tmp_path))
        launch()
        lines += [f"{case}: {as_text(each, launch.tensors)}" for each in cuda.launches]
        cuda.launches.clear()
    pinned = request.path.with_name(f"launches-v{FAMILY.launch_version}.txt")
    (tmp_path / pinned.name).write_text("\n".join(lines) + "\n")
    assert lines == (pinned.read_text().splitlines() if pinned.exists() else []), (
        "The launch has changed, so stored readings no longer describe it. Raise HopperFamily.launch_version,"
        f" run this again, and replace {pinned.name} with the file that it writes in {tmp_path}."
    )


@pytest.mark.parametrize("case", CASES)
def test_a_rebound_launch_gets_the_parameters_of_a_bound_one(case, cuda, tmp_path, monkeypatch):
    from workbench.families.hopper import launch

    (artifact, first), (_, second) = (artifact_and_operands(case, tmp_path) for _ in range(2))
    bound, rebound = FAMILY.bind(artifact, second), FAMILY.rebindable(artifact, first)
    monkeypatch.setattr(
        launch, "_allocate", lambda copies, *_: {name: bound.tensors[name] for name in copies}
    )
    tensors = second.by_name()
    if rebound.preparation:
        tensors["prepared"] = bound.tensors["prepared"]
        prepared = rebound.preparation.make(second)
        once, again = cuda.launches
        assert as_text(once, tensors) == as_text(again, tensors | {"prepared": prepared})
        cuda.launches.clear()

    bound()
    calls = len(cuda.launches)
    rebound.launch({name: tensor.data_ptr() for name, tensor in tensors.items()}, cuda.stream)
    assert calls == 1 + (artifact.spec.a.scaling == "mx")
    assert cuda.launches[calls:] == cuda.launches[:calls]
    assert {each.stream for each in cuda.launches} == {cuda.stream}


def test_the_driver_binding_agrees_with_nvidias():
    cu = pytest.importorskip("cuda.bindings.driver", reason="cuda-bindings is not installed")
    theirs = {
        "SWIZZLE_NONE": cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        "SWIZZLE_64B": cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
        "SWIZZLE_128B": cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        "L2_PROMOTION_128B": cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        "L2_PROMOTION_256B": cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        "_MULTIPROCESSOR_COUNT": cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
    }
    assert {name: getattr(gpu_driver, name) for name in theirs} == theirs

    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.blockDimX, config.sharedMemBytes = 2, 3, 4
    config.hStream, config.attrs, config.numAttrs = cu.CUstream(5), [attribute], 1
    ours = gpu_driver._LaunchConfig.from_address(config.getPtr())
    assert (*ours.grid_block_and_shared_bytes, ours.stream, ours.attribute_count) == (
        2,
        0,
        0,
        3,
        0,
        0,
        4,
        5,
        1,
    )
    assert (ours.attributes[0].id, ours.attributes[0].value[0]) == (
        gpu_driver._PROGRAMMATIC_STREAM_SERIALIZATION,
        1,
    )


BELOW_2_TO_31 = st.integers(1, 2**31 - 1)


@settings(derandomize=True, max_examples=300)
@given(BELOW_2_TO_31, BELOW_2_TO_31)
@example(1, 2**31 - 1)
@example(2**30 + 1, 2**31 - 1)
def test_a_fast_divisor_divides_exactly(by, n):
    divisor = FastDivisor.of(by)
    for number in (n, n - n % by, max(0, n - n % by - 1)):
        assert number * divisor.multiplier >> divisor.shift == number // by


def test_an_accelerated_layer_launches_what_a_sweep_does_at_each_new_m(cuda, monkeypatch, tmp_path):
    import torch

    import workbench
    from workbench.runtime import kernels, layer_gemm, size_table

    card = SimpleNamespace(name="H100", cu_count=132)
    for module in (kernels, size_table):
        monkeypatch.setattr(module, "describe", lambda where: (card, ARCH))
    monkeypatch.setattr(kernels, "_built", {})
    monkeypatch.setattr(HopperFamily, "build", lambda self, *arguments: Artifact(*arguments, tmp_path, {}))
    monkeypatch.setattr(layer_gemm, "enter_context", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    # A cluster of two needs more than one tile along M, so an M from 81 to 88 cannot take the pick for 96.
    single = SWAPPED | {"pipeline": "pingpong", "tile_m": 88}
    layer = torch.nn.Linear(288, 72).bfloat16().eval().requires_grad_(False)
    workbench.accelerate(layer, lambda m, n, k: single | {"cluster_m": 1 + (m > 88), "tile_n": 64})

    for m, cluster_m in ((85, 1), (90, 2), (3, 1), (85, 1), (100_000, 2)):
        x = torch.empty(1, m, 288, dtype=torch.bfloat16)
        out, problem = layer(x), Problem(m, 72, 288, "bf16", d_operands=["bias"])
        artifact = layer._route.gemm.table.kernel_for(problem).artifact
        FAMILY.bind(artifact, Operands(problem, x[0], layer.weight, out[0], {"bias": layer.bias}))()
        assert (artifact.config["cluster_m"], out.shape) == (cluster_m, (1, m, 72))
        assert cuda.launches.pop() == cuda.launches.pop()


@pytest.mark.parametrize("case", ["multicast", "swapped", "split", "grouped"])
def test_a_resized_launch_is_the_one_that_is_planned_for_its_m(case, cuda, tmp_path):
    artifact, large = artifact_and_operands(case, tmp_path)
    resized, (_, small) = FAMILY.resizer(artifact, large), artifact_and_operands(case, tmp_path, m=131)
    for operands in (small, large):
        addresses = {name: tensor.data_ptr() for name, tensor in operands.by_name().items()}
        resized(operands.problem.M, large.b.data_ptr()).launch(addresses, cuda.stream)
        FAMILY.bind(artifact, operands)()
        assert cuda.launches.pop() == cuda.launches.pop()


@pytest.mark.parametrize(
    ("n", "m", "streamed"), [(65536, 16, True), (65536, 17, False), (32768, 16, False)], ids=str
)
def test_only_a_layer_evicts_large_weights_that_it_reads_once(n, m, streamed, cuda, tmp_path):
    artifact, _ = artifact_and_operands("streamed", tmp_path)
    problem, arrays = Problem(m, n, 288, "bf16", d_operands=D_OPERANDS), TorchArrays("cpu")
    tensors = {name: arrays.empty(each.stored_shape, each.dtype) for name, each in problem.tensors().items()}
    operands = as_operands(problem, tensors, tensors["out"])
    addresses = {name: tensor.data_ptr() for name, tensor in operands.by_name().items()}
    FAMILY.resizer(artifact, operands)(m, addresses["a"]).launch(addresses, cuda.stream)
    FAMILY.bind(artifact, operands)()
    assert [GemmParams.from_buffer_copy(each.params).streams_b for each in cuda.launches] == [streamed, False]
