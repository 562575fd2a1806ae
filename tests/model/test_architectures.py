import json

import pytest

from workbench.model.architecture import architecture, architectures, physical_cu_count
from workbench.model.errors import InputError
from workbench.model.instructions import dispatch

AMD = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1250"]
NVIDIA = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def add(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_WORKBENCH_CONFIG", str(tmp_path))
    (tmp_path / "architectures").mkdir()

    def add(name, content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "architectures" / f"{name}.json").write_text(text)

    return add


def test_they_are_listed_from_old_to_new():
    assert " ".join(architectures()) == (
        "cpu gfx908 gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201 gfx1250 "
        "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90 sm_100 sm_103 sm_110 sm_120 sm_121"
    )


@pytest.mark.parametrize(
    ("given", "name"),
    [("gfx942:sramecc+:xnack-", "gfx942"), (" GFX90A ", "gfx90a"), ("sm_90a", "sm_90"), ("sm100f", "sm_100")],
)
def test_suffixes_are_accepted(given, name):
    assert architecture(given).name == name


def test_an_unknown_name_lists_the_known_ones_and_where_to_add_one():
    with pytest.raises(InputError, match=r"unknown architecture 'gfx9'.*gfx950.*a file of yours in"):
        architecture("gfx9")


def test_wave_sizes_and_lds():
    assert [architecture(name).wave_size for name in AMD] == [64] * 4 + [32] * 4
    assert [architecture(name).shared_bytes // 1024 for name in AMD] == [64, 64, 64, 160, 64, 64, 64, 320]


def test_fp8_is_fnuz_on_gfx942_alone():
    flavours = [architecture(name).fp8 for name in AMD + NVIDIA]
    assert flavours == [None, None, "fnuz", "ocp", None, None, "ocp", "ocp", None, *["ocp"] * 4]


def test_an_unknown_figure_stays_unknown():
    arch = architecture("gfx1250")
    assert (arch.cu_count, arch.bandwidth_tbs, dict(arch.peak_tflops)) == (None, None, {})


@pytest.mark.parametrize(
    ("name", "reported", "cus"),
    [
        ("gfx1151", 20, 40),
        ("gfx1151", 16, 32),
        ("gfx1151", 40, 40),
        ("gfx1100:xnack-", 48, 96),
        ("gfx1201", 28, 56),
        ("gfx1030", 40, 80),
        ("gfx942:sramecc+:xnack-", 38, 38),
        ("gfx1250", 128, 128),
        ("sm_90", 114, 114),
        ("sm_86", 84, 84),
        ("gfx1150", 8, 16),
    ],
)
def test_only_rdna_reports_pairs_of_cus(name, reported, cus):
    assert physical_cu_count(name, reported) == cus


def test_a_relative_inherits_limits_but_not_the_cards_figures(add):
    add("gfx1150", {"like": "gfx1151", "cu_count": 16, "processor": {"registers_per_lane": 1024}})
    arch = architecture("gfx1150")
    assert (arch.wave_size, arch.cu_count, arch.bandwidth_tbs, arch.peak_tflops) == (32, 16, None, {})
    assert (arch.processor.registers_per_lane, arch.processor.simds) == (1024, 4)
    assert dispatch(arch, "fp16", "fp16", (16, 16, 16)).instruction.mnemonic == "v_wmma_f32_16x16x16_f16"


def test_a_file_without_cards_describes_its_product_and_other_cards(add):
    figures = {"product": "A100 SXM 40GB", "cu_count": 108, "bandwidth_tbs": 1.5, "other_cards": {"A800": 2}}
    add("sm_80", {"like": "sm_80"} | figures)
    names = ["NVIDIA A100-SXM4-40GB", "NVIDIA A800-SXM4-80GB", "NVIDIA A100-SXM4-80GB"]
    assert [architecture("sm_80").bandwidth_of(name, 108) for name in names] == [1.5, 2, None]


def test_a_users_file_replaces_the_bundled_one(add):
    add("sm_90", {"like": "sm_90", "product": "H100 PCIe", "cu_count": 114})
    assert (architecture("sm_90").cu_count, architecture("sm_90").tma) == (114, True)


def test_a_file_can_have_comments_and_be_saved_on_windows(add, tmp_path):
    text = '{\n"like": "sm_86", // Büro\n"product": "A2 für Tests",\n}'
    (tmp_path / "architectures" / "sm_88.json").write_text(text, "cp1252", newline="\r\n")
    assert architecture("sm_88").product == "A2 für Tests"


def test_an_architecture_can_bring_its_own_instruction(add):
    row = {"kind": "wmma", "inputs": ["fp8", "bf8"], "shape": "16x16x256", "mnemonic": "v_new_{a}_{b}"}
    add("gfx1300", {"vendor": "amd", "wave_size": 32, "instructions": ["rdna3", row]})
    assert (
        dispatch(architecture("gfx1300"), "fp8", "bf8", (16, 16, 512)).instruction.mnemonic == "v_new_fp8_bf8"
    )


ROW = {"kind": "mfma", "inputs": ["fp16"], "shape": "16x16x16", "mnemonic": "v"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ([], "the file cannot be"),
        ({}, 'needs a "vendor"'),
        ({"vendor": "intel"}, 'vendor cannot be "intel"'),
        ({"vendor": "nvidia"}, "such as sm_86.json"),
        ({"like": "gfx7"}, "unknown like 'gfx7'"),
        ({"like": "gfx942", "lds": 1}, "unknown field 'lds'"),
        ({"like": "gfx942", "wave_size": 48}, "wave_size cannot be 48"),
        ({"like": "gfx942", "cu_count": True}, "cu_count cannot be true"),
        ({"like": "gfx942", "shared_bytes": "64K"}, "shared_bytes cannot be"),
        ({"like": "gfx942", "bandwidth_tbs": float("nan")}, "bandwidth_tbs cannot be NaN"),
        ({"like": "gfx942", "peak_tflops": {"fp64": 1}}, "unknown peak_tflops key 'fp64'"),
        ({"like": "gfx942", "peak_tflops": {"fp16": -1}}, "fp16 cannot be -1"),
        ({"like": "gfx942", "instructions": ["cdna9"]}, "unknown instruction set 'cdna9'"),
        ({"like": "gfx942", "instructions": [7]}, "an instruction is a map"),
        ({"like": "gfx942", "instructions": [ROW | {"shape": "16x0x16"}]}, "shape cannot be '16x0x16'"),
        ({"like": "gfx942", "instructions": [ROW | {"inputs": ["fp6"]}]}, "unknown instruction input 'fp6'"),
        ({"like": "gfx942", "cards": {"MI308X": 1}}, "cards cannot be"),
        ({"like": "gfx942", "cards": [{"cu_count": 80}]}, 'a card needs "names"'),
        ({"like": "gfx942", "cards": [{"names": "MI308X"}]}, "names cannot be"),
        ({"like": "gfx942", "cards": [{"names": ["MI308X"], "tbs": 5}]}, "unknown card field 'tbs'"),
        ({"vendor": "amd", "wave_size": 64, "processor": {"simds": 4}}, "processor lacks waves_per_simd"),
        ({"vendor": "amd", "instructions": ["cdna3"]}, "need a wave_size"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(add, content, message):
    add("gfx999", content)
    with pytest.raises(InputError, match=message) as raised:
        architecture("gfx999")
    assert "gfx999.json" in str(raised.value)
    assert "\n" not in str(raised.value)
