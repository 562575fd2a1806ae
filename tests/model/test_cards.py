"""Figures that go by the card, and architectures that have no file."""

from types import SimpleNamespace

import pytest

from workbench.families.registry import builtin_family
from workbench.model.architecture import Device, architecture, architectures, roofline_of
from workbench.model.cards import Roofline, save_measured
from workbench.model.errors import InputError
from workbench.model.instructions import matrix_instructions
from workbench.sweeps.plan import plan_sweep
from workbench.sweeps.target import choose_target
from workbench.toolchains.devices import architecture_of, describe_gpu, local_architecture


@pytest.fixture(autouse=True)
def _own_config(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_WORKBENCH_CONFIG", str(tmp_path))


@pytest.mark.parametrize(
    ("arch", "device", "cus", "tflops", "gbps"),
    [
        ("sm_90", "NVIDIA H200", 132, 989, 4800),
        ("sm_90", "NVIDIA H200 NVL", 132, 835.5, 4800),
        ("sm_90", "NVIDIA H100 80GB HBM3", 132, 989, 3350),
        ("sm_90", "NVIDIA H100 PCIe", 114, 756, 2000),
        ("sm_80", "NVIDIA A100-SXM4-80GB", 108, 312, 2039),
        ("sm_80", "NVIDIA A100 80GB PCIe", 108, 312, 1935),
        ("sm_120", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 188, 480, 1597),
        ("sm_103", "NVIDIA B300 SXM6 AC", 148, 2250, 7750),
        ("gfx908", "AMD Instinct MI100", 120, 92.3, 1228),
        ("gfx942", "AMD Instinct MI300X VF", 304, 1307.4, 5300),
        ("gfx942", "AMD Instinct MI325X", 304, 1307.4, 6000),
        ("gfx90a", "AMD Instinct MI250X / MI250", 110, 191.5, 1600),
        ("gfx90a", "AMD Instinct MI250X/MI250", 104, 181, 1600),
        ("gfx1151", "AMD Radeon(TM) 8060S Graphics", 40, 59.4, 256),
    ],
)
def test_each_card_has_its_own_roofline(arch, device, cus, tflops, gbps):
    assert roofline_of(arch, device, cus, "bf16") == Roofline(tflops, pytest.approx(gbps), measured=False)


@pytest.mark.parametrize(
    ("arch", "device", "cus"),
    [
        ("sm_120", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 188),
        ("gfx942", "AMD Instinct MI300X", 38),
        ("gfx1100", "AMD Radeon Graphics", 96),
        ("sm_88", "NVIDIA H200", 132),
    ],
)
def test_another_card_has_no_roofline_until_one_is_measured_on_it(arch, device, cus):
    assert roofline_of(arch, device, cus, "bf16") is None
    save_measured(arch, device, cus, {"bf16": 100.0}, 0.5)
    assert roofline_of(arch, device, cus, "mxfp8") == Roofline(100, 500, measured=True)
    assert roofline_of(arch, device, cus, "int8") is roofline_of(arch, device, cus + 1, "bf16") is None


def test_a_damaged_measurement_is_refused_by_its_path():
    path = save_measured("sm_88", "New", 8, {"bf16": 100.0}, 0.5)
    path.write_text("{")
    with pytest.raises(InputError, match=f"{path.name}, line 1: not valid JSON"):
        roofline_of("sm_88", "New", 8, "bf16")


def test_a_card_with_other_peaks_does_not_pair_its_bandwidth_with_the_files():
    assert architecture("sm_90").bandwidth_of("NVIDIA H200 NVL", 132) is None


def test_a_speed_is_held_to_the_fastest_card_of_the_architecture():
    assert [architecture("gfx1201").highest_peak(element) for element in ("bf16", "fp4")] == [194.6, None]


def test_every_amd_card_with_a_peak_has_one_for_int8():
    cards = [card for arch in architectures().values() if arch.vendor == "amd" for card in arch.cards]
    assert len(cards) > 15
    assert all(card.peak_tflops["int8"] >= card.peak_tflops["fp16"] for card in cards)


@pytest.mark.parametrize(
    ("name", "pairs", "mib"), [("Radeon RX 7900 GRE", 40, 64), ("AMD Radeon Graphics", 40, 96)]
)
def test_the_infinity_cache_is_the_cards_own_or_else_the_largest_of_its_architecture(name, pairs, mib):
    reported = {"name": name, "multi_processor_count": pairs, "total_memory": 2**34, "uuid": ""}
    properties = SimpleNamespace(gcnArchName="gfx1100", L2_cache_size=6 << 20, **reported)
    assert describe_gpu(properties, 0, "ROCm 7.1").last_level_bytes == mib << 20


def unlisted(arch):
    return architecture_of(Device("gpu", "New", arch, 8, "", 2**34, 2**22, wave_size=32, shared_bytes=49152))


@pytest.mark.parametrize(
    ("name", "relative"),
    [
        ("gfx1103", "gfx1102"),
        ("gfx1152", "gfx1151"),
        ("gfx941", "gfx942"),
        ("gfx1251", "gfx1250"),
        ("sm_88", "sm_87"),
        ("sm_101", "sm_100"),
        ("sm_130", "sm_120"),
    ],
)
def test_an_unlisted_gpu_takes_its_nearest_relatives_instructions_and_says_so(name, relative):
    arch = unlisted(name)
    assert (arch.instructions, arch.fp8) == (architecture(relative).instructions, architecture(relative).fp8)
    assert arch.caveat == f"{name} has no architecture file, so {relative}'s instructions are assumed."
    assert (arch.shared_bytes, arch.processor, arch.peak_tflops) == (49152, None, {})


@pytest.mark.parametrize("name", ["gfx906", "gfx90c", "gfx1030", "sm_70", "sm_61"])
def test_a_gpu_from_before_these_instructions_borrows_none(name):
    assert matrix_instructions(unlisted(name)) == ()
    assert unlisted(name).caveat.startswith("No matrix instructions are known")


def test_a_sweep_for_an_unlisted_architecture_has_its_relatives_kernels_and_a_note():
    targets = [choose_target("triton", name, compile_only=True) for name in ("gfx1103", "gfx1102")]
    counts = [plan_sweep("1024x1024x1024", None, target).kernel_count for target in targets]
    assert counts[0] == counts[1] > 30
    assert [target.note for target in targets] == [targets[0].arch.caveat, ""]
    assert builtin_family("ck_tile").dtypes(targets[0].arch) == ("fp16", "bf16", "int8")


@pytest.mark.parametrize("name", ["sm_900", "gfx9420", "gfx1030", "hopper"])
def test_with_no_such_gpu_a_name_of_no_known_generation_is_a_typing_error(name):
    with pytest.raises(InputError, match="unknown architecture"):
        local_architecture(name)
