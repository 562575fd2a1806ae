"""The mixture-of-experts files of vLLM and SGLang: their names, their keys, and the choice by summed time."""

import json

import pytest

import workbench
from workbench.fitting.ragged import RaggedChecks
from workbench.policies.policy import PolicyWarning
from workbench.policies.rules.vllm import KNOBS

pytestmark = pytest.mark.filterwarnings("ignore::workbench.policies.policy.PolicyWarning")

UP, DOWN = (256, 512), (512, 128)
H100 = "NVIDIA H100 80GB HBM3"


def config(rows, depth=128):
    return tuple(zip(KNOBS, (rows, 64, depth, 1, 4, 3), strict=True))


def shape(tokens, weight):
    return (2 * tokens, *weight, 1, 8)


def times(**us):
    return {config(int(name[1:])): each for name, each in us.items()}


CELLS = {
    shape(1, UP): times(m16=10, m32=11, m64=20),  # 32 wins neither GEMM, and has the least sum.
    shape(1, DOWN): times(m16=20, m32=11, m64=10),
    shape(64, UP): times(m16=90, m32=80, m64=40),
    shape(64, DOWN): times(m16=10, m32=20, m64=20),
}


@pytest.fixture
def export(plant, db, tmp_path):
    def export(cells=CELLS, format="vllm-moe", dtype="bf16", problems=None, **options):
        options = {"experts_per_token": 2, "device": H100} | options
        plant(cells, dtype, family="theirs.py", **options)
        policy = workbench.fit_policy(db, "table")
        return policy.export(tmp_path / "out", format, db=db, problems=problems)

    return export


def tiles(path):
    return [(key, knobs["BLOCK_SIZE_M"]) for key, knobs in json.loads(path.read_text()).items()]


def test_one_config_serves_both_gemms_and_is_scored_by_the_nearest_tokens(export, tmp_path):
    with pytest.warns(PolicyWarning, match="checked only at the swept counts"):
        path, side = export()
    assert json.loads(path.read_text()) == {"1": dict(config(32)), "64": dict(config(64))}
    about = side.read_text()
    assert "theirs.py" in about
    assert "VLLM_TUNED_CONFIG_FOLDER" in about
    assert f"own entry withheld: {(22 / 30 * 60 / 100) ** 0.5:.1%} (worst 60.0%)" in about
    assert f"for each GEMM: {(20 / 22 * 50 / 60) ** 0.5:.1%}" in about
    loaded = workbench.load_policy(tmp_path / "out")
    for weight in (UP, DOWN):
        asked = [
            workbench.Problem(2 * tokens, *weight, experts=8, experts_per_token=2) for tokens in (32, 33)
        ]
        assert [loaded.pick(problem).knobs["BLOCK_SIZE_M"] for problem in asked] == [32, 64]


@pytest.mark.parametrize(
    ("format", "dtype", "device", "names"),
    [
        ("vllm-moe", "fp16", H100, ["NVIDIA_H100_80GB_HBM3"]),
        ("vllm-moe", "fp8", "NVIDIA H200 NVL", ["NVIDIA_H200,dtype=fp8_w8a8"]),
        ("vllm-moe", "fp8_block", "B", ["B,dtype=fp8_w8a8,block_shape=[128,128]"]),
        ("sglang-moe", "bf16", "NVIDIA H200 NVL", ["NVIDIA_H200_NVL"]),
        ("sglang-moe", "fp8", "B", ["B,dtype=fp8_w8a8", "B,dtype=fp8_w8a8,per_channel_quant=True"]),
        ("sglang-moe", "fp8_block", "B", ["B,dtype=fp8_w8a8,block_shape=[128, 128]"]),
    ],
)
def test_files_lie_where_each_server_looks(export, tmp_path, format, dtype, device, names):
    *paths, _ = export(format=format, dtype=dtype, device=device)
    folder = tmp_path / "out" / ("configs/triton_3_6_0" if format == "sglang-moe" else "")
    assert paths == [folder / f"E=8,N=128,device_name={name}.json" for name in names]
    assert "E=8, N=128" in str(workbench.load_policy(tmp_path / "out"))


@pytest.mark.parametrize("status", ["skipped", "mismatch"])
def test_a_config_that_did_not_run_at_some_count_of_tokens_serves_none(export, status):
    path, _ = export(CELLS | {shape(64, UP): times(m16=90, m32=status, m64=40)})
    assert [rows for _, rows in tiles(path)] == [16, 64]


def test_a_config_that_is_wrong_at_an_odd_count_of_tokens_is_replaced_everywhere(export, monkeypatch):
    def failure(_, kernel, problem):
        return "wrong" * (kernel.config["BLOCK_SIZE_M"] == 32 and problem.tokens == 65)

    monkeypatch.setattr(RaggedChecks, "failure", failure)
    path, side = export(CELLS | {shape(64, UP): times(m16=90, m32=30, m64=40)})
    assert tiles(path) == [("1", 16), ("64", 64)]
    assert "is left out, because a check on 130x256x512 (8 experts) failed: wrong" in side.read_text()


def test_a_step_along_k_may_not_span_two_block_scales(export):
    cells = {shape(1, weight): {config(16, 256): 1, config(32, 64): 2} for weight in (UP, DOWN)}
    assert tiles(export(cells, dtype="fp8_block")[0]) == [("1", 32)]


def test_a_count_of_tokens_with_one_gemm_is_left_out(export):
    path, side = export(CELLS | {shape(8, UP): times(m16=1)})
    assert [key for key, _ in tiles(path)] == ["1", "64"]
    assert "no entry for 8 tokens" in side.read_text()


def test_a_layer_with_no_gate_is_known_by_the_name_of_its_second_gemm(plant, db, tmp_path):
    for name, weight in (("expert_up", (128, 512)), ("expert_down", DOWN)):
        plant({shape(1, weight): times(m16=1)}, family="theirs.py", name=name)
    path, _ = workbench.fit_policy(db, "table").export(tmp_path / "out", "vllm-moe", db=db)
    assert path.name.startswith("E=8,N=128,")


OTHER_MODEL = {shape(1, weight): times(m16=1) for weight in ((256, 1024), (1024, 128))}


def test_problems_choose_among_models(export):
    problems = [workbench.Problem(2, *sizes[1:3], experts=8) for sizes in OTHER_MODEL]
    assert tiles(export(CELLS | OTHER_MODEL, problems=problems)[0]) == [("1", 16)]


@pytest.mark.filterwarnings("ignore::workbench.formats.tally.FileWarning")
def test_a_whole_model_chooses_its_experts_in_whatever_datatype_it_is_served(plant, db, tmp_path):
    plant(CELLS | OTHER_MODEL, "fp8", family="theirs.py", experts_per_token=2, device=H100)
    model = {"hidden_size": 1024, "num_attention_heads": 2, "dtype": "bfloat16"}
    model |= {"moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 2}
    policy, options = workbench.fit_policy(db, "table"), {"db": db, "problems": model, "tp": 2}
    assert tiles(policy.export(tmp_path / "out", "vllm-moe", ep=1, m=1, **options)[0]) == [("1", 16)]
    for changes, advice in (({"m": 1}, "grouped with --ep 1"), ({"ep": 1}, "--m that were swept")):
        with pytest.raises(workbench.InputError, match=advice):
            policy.export(tmp_path / "other", "vllm-moe", **options, **changes)


@pytest.mark.parametrize(
    ("cells", "options", "cause"),
    [
        (CELLS | OTHER_MODEL, {}, "would share the file for E=8, N=128"),
        ({shape(1, UP): times(m16=1)}, {}, "lacks the other GEMM"),
        ({shape(1, (128, 512)): times(m16=1), shape(1, DOWN): times(m16=1)}, {}, "ends in 'down'"),
        ({shape(1, UP): times(m16=1), shape(2, DOWN): times(m16=1)}, {}, "never timed at the same"),
        ({shape(1, UP): times(m16=1), shape(1, DOWN): times(m32=1)}, {}, "no config is right on both"),
        ({shape(1, weight): {"k": 1} for weight in (UP, DOWN)}, {}, "exactly the knobs"),
        ({(2, *UP): times(m16=1)}, {"experts_per_token": 1}, "are for grouped GEMMs"),
        (CELLS, {"activation": "swiglu"}, "no activation"),
        (CELLS, {"dtype": "int8"}, "timed theirs.py in int8"),
        (CELLS, {"problems": [workbench.Problem(6, *UP, experts=8)]}, "has no time of theirs.py for 6x256"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(export, tmp_path, cells, options, cause):
    with pytest.raises(workbench.InputError, match=cause):
        export(cells, **options)
    assert not (tmp_path / "out").exists()


def test_the_store_is_needed(plant, tmp_path):
    policy = workbench.fit_policy(plant(CELLS, family="theirs.py"), "table")
    with pytest.raises(workbench.InputError, match="give the result store with --db"):
        policy.export(tmp_path / "out", "sglang-moe")


def test_a_config_file_is_scored_by_tokens_and_not_by_rows(plant, db, write):
    plant(
        {shape(tokens, UP): times(m16=10, m32=20) for tokens in (1, 2)},
        family="theirs.py",
        experts_per_token=2,
    )
    entries = {"1": dict(config(16)), "2": dict(config(32))}
    rule = write("E=8,N=128,device_name=any.json", json.dumps(entries))
    assert workbench.score_policies(rule, db).df["latency_us"].tolist() == pytest.approx([10, 20])
