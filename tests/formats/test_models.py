import json

import pytest

from workbench import InputError, Problem, load_problems
from workbench.formats.models import meta_model

pytestmark = pytest.mark.filterwarnings("ignore::workbench.formats.tally.FileWarning")


@pytest.fixture(autouse=True)
def _without_transformers(monkeypatch):
    monkeypatch.setattr(meta_model, "has_transformers", lambda: False)


LLAMA_70B = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8},
    **{"num_hidden_layers": 80, "vocab_size": 128256, "torch_dtype": "bfloat16"},
}
LATENT = {
    **{"hidden_size": 1000, "intermediate_size": 600, "num_attention_heads": 8, "num_hidden_layers": 5},
    **{
        "q_lora_rank": 300,
        "kv_lora_rank": 100,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 20,
    },
    **{"n_routed_experts": 64, "moe_intermediate_size": 140, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "first_k_dense_replace": 1,
}


def layers(config, **options):
    return {p.name: (p.N, p.K, p.weight) for p in load_problems(json.dumps(config), m=1, **options)}


@pytest.mark.parametrize(
    "config", [LLAMA_70B, {"text_config": LLAMA_70B, "vision_config": {"hidden_size": 9}}]
)
def test_a_dense_model(config):
    assert layers(config, tp=8) == {
        "qkv": (1280, 8192, 80),
        "o": (8192, 1024, 80),
        "gate_up": (7168, 8192, 80),
        "down": (8192, 3584, 80),
        "lm_head": (16032, 8192, 1),
    }


def test_heads():
    assert layers(LLAMA_70B, tp=16)["qkv"][0] == (4 + 2) * 128  # Each rank has a copy of one KV head.
    assert layers(LLAMA_70B | {"head_dim": 64})["o"][1] == 64 * 64
    assert layers(LLAMA_70B | {"num_key_value_heads": None})["qkv"][0] == 3 * 8192
    assert layers(LLAMA_70B | {"model_type": "gpt_neox"})["up"][0] == 28672
    assert load_problems(LLAMA_70B | {"model_type": "qwen2"})[0].d_operands == ("bias",)


def test_latent_attention_and_experts():
    assert layers(LATENT, tp=2) == {
        **{"q_a": (300, 1000, 5), "kv_a": (116, 1000, 5), "q_a_kv_a": (416, 1000, 5), "q_b": (192, 300, 5)},
        **{"kv_b": (208, 100, 5), "o": (1000, 80, 5), "gate_up": (600, 1000, 1), "down": (1000, 300, 1)},
        **{"router": (64, 1000, 4), "expert_gate_up": (140, 1000, 24), "expert_down": (1000, 70, 24)},
        **{"shared_gate_up": (280, 1000, 4), "shared_down": (1000, 140, 4)},
    }
    assert layers(LATENT | {"q_lora_rank": None})["q"] == (8 * 48, 1000, 5)
    assert "grouped GEMMs" in load_problems(LATENT).notes[0]


def routed(**options):
    problems = load_problems(LATENT, m=5, **options)
    assert [p for p in problems if not p.name.startswith("expert_")] == [
        p for p in load_problems(LATENT, m=5, tp=options.get("tp", 1)) if not p.name.startswith("expert_")
    ]
    return [(str(p), p.experts, p.experts_per_token, p.weight) for p in problems if p.experts > 1]


def test_with_ep_routed_experts_are_grouped():
    assert routed(ep=1, tp=2) == [("30x140x1000", 64, 6, 4), ("30x1000x70", 64, 6, 4)]
    assert routed(ep=2, tp=2) == routed(ep=2) == [("15x280x1000", 32, 3, 4), ("15x1000x140", 32, 3, 4)]
    assert routed(ep=2, tp=4)[0] == ("15x140x1000", 32, 3, 4)
    assert routed(ep=4)[0] == ("8x280x1000", 16, 1, 4)
    assert load_problems(LATENT, ep=2, tp=2).notes == []
    assert "4 data-parallel replicas" in load_problems(LATENT, ep=8, tp=2).notes[1]
    assert "keyed by those rows" in load_problems(LATENT, ep=4).notes[0]
    assert "no routed experts" in load_problems(LLAMA_70B, ep=2).notes[0]
    assert "unused" in load_problems("1x2x3", ep=2).notes[0]
    assert {p.routing for p in load_problems(LATENT, ep=1, routing="uniform")} == {None, "uniform"}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"ep": 0}, "ep must be a whole number from 1"),
        ({}, {"ep": 3}, "ep=3 does not divide the number of experts, which is 64"),
        ({"n_routed_experts": 6}, {"ep": 3, "tp": 2}, "must divide the other"),
        ({}, {"ep": 1, "tp": 8}, "tp=8 over ep=1 does not divide an expert's intermediate size"),
        ({"num_experts_per_tok": None}, {"ep": 1}, "needs num_experts_per_tok"),
    ],
)
def test_bad_expert_parallelism(changes, options, message):
    with pytest.raises(InputError, match=message):
        load_problems(LATENT | changes, **options)


def test_token_counts():
    assert len(load_problems(LLAMA_70B)) == 18 * 5
    for m in ("16, 3,16", [16, 3], iter([16, 3])):
        assert load_problems(LLAMA_70B, m=m)[:2] == [Problem(each, 10240, 8192, "bf16") for each in (16, 3)]
    assert "unused" in load_problems("1x2x3", tp=2).notes[0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tp": 3}, "config.json: tp=3 does not divide num_attention_heads, which is 64"),
        ({"num_key_value_heads": 6}, {"tp": 4}, "does not divide num_key_value_heads"),
        ({}, {"tp": 0}, "tp must be a whole number from 1"),
        ({}, {"m": "1,x"}, "m must be a whole number"),
        ({}, {"m": "4,096"}, "seems to mark thousands"),
        ({"intermediate_size": None}, {}, "needs intermediate_size$"),
        ({"hidden_size": [1]}, {}, "hidden_size must be a whole number"),
    ],
)
def test_bad_configs(write, changes, options, message):
    with pytest.raises(InputError, match=message):
        load_problems(write("config.json", json.dumps(LLAMA_70B | changes)), **options)


def test_a_type_that_the_formulas_do_not_know_is_named():
    qwen = LLAMA_70B | {"model_type": "qwen3"}
    assert load_problems(qwen | {"head_dim": 128}).notes == []
    for config, name in [(LLAMA_70B | {"model_type": "mystery"}, "mystery"), (qwen, "qwen3")]:
        with pytest.warns(
            UserWarning, match=f"'{name}' are not known.*pip install.*may be wrong.*record_gemms"
        ):
            load_problems(config)
    assert "attn_output_gate" in load_problems(LLAMA_70B | {"attn_output_gate": True}).notes[0]
    with pytest.raises(InputError, match=r"'gpt2' are not known.*record_gemms") as refusal:
        load_problems({"model_type": "gpt2", "n_embd": 320})
    assert "hidden_size" not in str(refusal.value)


def test_the_backward_pass():
    config = LLAMA_70B | {"attention_bias": True, "quantization_config": {"quant_method": "fp8"}}
    found = {p.name: p for p in load_problems(config, m=16, tp=8, backward=True)}
    assert len(found) == 15
    assert [found[name] for name in ("qkv", "qkv_dgrad", "qkv_wgrad")] == [
        Problem(16, 1280, 8192, "fp8", d_operands=("bias",)),
        Problem(16, 8192, 1280, "bf16", "rrr"),
        Problem(1280, 8192, 16, "bf16", "crr"),
    ]
    assert found["qkv_wgrad"].weight == 80
    sparse = load_problems(LATENT, m=5, ep=1, backward=True)
    assert [(str(p), p.layout) for p in sparse if p.experts > 1][2:] == [
        ("30x1000x280", "rrr"),
        ("30x140x1000", "rrr"),
    ]
    assert "weight gradients are left out" in sparse.notes[0]
    assert "unused" in load_problems("1x2x3", backward=True).notes[0]


def test_a_checkpoints_folder_stands_for_its_config(write):
    path = write("llama/config.json", json.dumps(LLAMA_70B))
    assert load_problems(path.parent) == load_problems(LLAMA_70B)


def test_sizes_that_the_formulas_do_not_find_are_named():
    config = {key: value for key, value in LLAMA_70B.items() if not key.startswith("num_")}
    config |= {"model_type": "llama", "num_attention_heads": 64, "num_key_value_head": 8}
    depth, misspelt = load_problems(config).notes
    assert "no num_hidden_layers, so one layer is counted" in depth
    assert "num_key_value_head but no num_key_value_heads" in misspelt


def test_layers_with_one_problem_all_stay_in_its_name():
    square = LLAMA_70B | {"intermediate_size": 8192}
    assert layers(square)["o+down"] == (8192, 8192, 160)
    assert [p.name for p in load_problems([square, square], m=1)] == ["qkv", "o+down", "gate_up", "lm_head"]


def test_what_is_no_model_is_called_what_it_is(write):
    adapter = {"peft_type": "LORA", "r": 8, "base_model_name_or_path": "org/base"}
    for source in (adapter, write("adapter_config.json", json.dumps(adapter))):
        with pytest.raises(InputError, match=r"describes an adapter.*config\.json of org/base"):
            load_problems(source)
    with pytest.raises(InputError, match=r"neither a model's config nor a problem.*keys: width"):
        load_problems({"width": 8})
