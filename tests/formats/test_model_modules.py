"""The layers that transformers builds, against our formulas, a real forward pass and public configs."""

import json
from collections import Counter

import pytest

from workbench import InputError, Problem, load_policy, load_problems, record_gemms
from workbench.formats.models import meta_model
from workbench.formats.models.formulas import KNOWN_TYPES
from workbench.formats.problems import load_workload

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

pytestmark = pytest.mark.filterwarnings("ignore::workbench.formats.tally.FileWarning")

SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_hidden_layers": 4}
SMALL |= {"vocab_size": 101, "num_key_value_heads": 2, "pad_token_id": 0, "dtype": "float32"}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = {"kv_lora_rank": 20, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
LATENT |= ROUTED | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
LATENT |= {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
OWN_KEYS = {
    "llama": [{}, {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "num_key_value_heads": None}],
    "phi3": [{}],
    "mistral": [{}, {"head_dim": 16}],
    "qwen2": [{}],
    "qwen3": [{"head_dim": 16}, {"head_dim": 8, "attention_bias": True}],
    "gemma2": [{"head_dim": 16, "hidden_activation": "gelu_pytorch_tanh"}],
    "mixtral": [{"num_local_experts": 6, "num_experts_per_tok": 2}],
    "gpt_oss": [{"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16, "attention_bias": True}],
    "qwen2_moe": [ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 56, "mlp_only_layers": [1]}],
    "qwen3_moe": [ROUTED | {"num_experts": 6, "decoder_sparse_step": 2, "mlp_only_layers": [0]}],
    "deepseek_v3": [LATENT | {"q_lora_rank": 28}, LATENT | {"q_lora_rank": None, "attention_bias": True}],
}


def config_of(model_type, variant=0):
    return SMALL | {"model_type": model_type} | OWN_KEYS.get(model_type, [{}])[variant]


def weights(source, **options):
    return {problem: problem.weight for problem in load_problems(source, **options)}


def as_tuned(source):
    return Counter((problem, problem.weight) for _, problem in load_workload(source, 1, 1, 3, 3, False).calls)


def build(config):
    fields = dict(config)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields)).eval()


@pytest.mark.parametrize("model_type", KNOWN_TYPES)
def test_the_formulas_agree_with_transformers(model_type, monkeypatch):
    configs = [config_of(model_type, variant) for variant in range(len(OWN_KEYS[model_type]))]
    cases = [(config, ranks) for config in configs for ranks in ({}, {"tp": 4, "ep": 2})]
    built = [weights(config, m=3, **ranks) for config, ranks in cases], list(map(as_tuned, configs))
    assert not any("not known" in note for config in configs for note in load_problems(config).notes)
    monkeypatch.setattr(meta_model, "has_transformers", lambda: False)
    assert ([weights(config, m=3, **ranks) for config, ranks in cases], list(map(as_tuned, configs))) == built
    assert not any("not known" in note for config in configs for note in load_problems(config).notes)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2_moe", "gpt_oss"])
def test_the_layers_do_the_work_of_a_real_forward_pass(model_type):
    config = config_of(model_type)
    model = build(config | {"experts_implementation": "grouped_mm"} if "experts" in str(config) else config)
    with torch.no_grad(), record_gemms() as ran:
        model(torch.arange(5)[None], use_cache=False)

    def flops_by_k(problems):
        found = Counter()
        for each in problems:
            if each.batch == 1 and each.K > 1:  # Attention's products are batched, and RoPE's has K = 1.
                found[each.K, each.experts] += each.flops * each.weight
        return found

    assert flops_by_k(load_problems(config, m=5, ep=1)) == flops_by_k(ran)
    assert weights(model, m=5, ep=1) == weights(model.config, m=5, ep=1) == weights(config, m=5, ep=1)


def test_tune_fuses_only_what_accelerate_can():
    def layers(model_type):
        calls = load_workload(config_of(model_type), 1, 1, 3, 3, False).calls
        return {problem.name: (problem.activation, problem.layout) for _, problem in calls}

    assert layers("llama")["gate_up"] == layers("mixtral")["expert_gate_up"] == ("swiglu", "rcr")
    assert layers("gemma2").keys() == {"qkv", "o", "gate", "up", "down", "lm_head"}
    assert layers("gpt_oss")["expert_gate_up"] == layers("gpt2")["qkv"] == (None, "rrr")
    assert "q_a_kv_a" not in layers("deepseek_v3")
    training = load_workload(config_of("llama"), 1, 1, 3, 3, backward=True).calls
    assert {"q", "k_dgrad", "gate_wgrad"} < {problem.name for _, problem in training}


def test_any_module_gives_its_linear_layers():
    nn = torch.nn
    model = nn.ModuleDict({"embed": nn.Linear(8, 16).half(), "head": nn.Linear(16, 4, bias=False)})
    assert load_problems(model, m=3) == [
        Problem(3, 16, 8, "fp16", d_operands=("bias",)),
        Problem(3, 4, 16, "fp32"),
    ]
    assert "how tp splits its layers embed, head" in load_problems(model, tp=2).notes[0]
    model["conv"] = nn.Conv2d(3, 4, 2)
    assert "conv.weight" in load_problems(model).notes[0]
    with pytest.raises(InputError, match="ReLU: it has no linear layer"):
        load_problems(nn.ReLU())
    with pytest.raises(InputError, match="it has no linear layer"):
        load_problems({"model_type": "resnet", "depths": [1], "hidden_sizes": [8]})


def test_a_multimodal_model_gives_its_language_model():
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2}
    config = {"model_type": "llava", "text_config": config_of("llama"), "vision_config": vision}
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**config))
    assert weights(config) == weights(model) == weights(config_of("llama"))
    assert "vision_tower, multi_modal_projector" in load_problems(model).notes[0]


def test_doubts_are_stated():
    remote = {"model_type": "mystery", "auto_map": {"AutoConfig": "remote.Config"}}
    assert "'mystery' are not known here, since transformers" in load_problems(SMALL | remote).notes[0]
    assert "cannot build it" in load_problems(config_of("olmo") | {"hidden_act": "unheard_of"}).notes[0]
    text = {"num_hidden_layers": 2, "cross_attention_layers": [1]}
    mllama = load_problems({"model_type": "mllama", "text_config": text}, m=1)
    assert {p.name: p.weight for p in mllama}.items() >= {"qkv": 1, "cross_kv": 1, "lm_head": 1}.items()
    assert "cross-attention" in " ".join(mllama.notes)
    assert "may share modules" in " ".join(load_problems(config_of("albert")).notes)
    t5 = load_problems({"model_type": "t5", "num_layers": 2, "num_heads": 4, "d_kv": 8}, m=1)
    assert {p.name: (p.N, p.weight) for p in t5}.items() >= {
        "cross_kv": (64, 2),
        "o+cross_o": (512, 6),
    }.items()
    assert "its encoder and its decoder" in t5.notes[0]


def test_sizes_that_are_left_to_transformers_are_named():
    def notes(config, without=""):
        return load_problems({key: x for key, x in config.items() if key != without}, m=1, ep=1).notes

    moe = config_of("qwen3_moe")
    assert notes(moe) == notes(moe | {"num_local_experts": 6}, "num_experts") == []
    (experts,) = notes(moe | {"n_routed_experts": 8}, "num_experts")
    assert experts.endswith("transformers' defaults are used: num_experts=128")
    default, misspelt = notes(moe | {"hiden_size": 48}, "hidden_size")
    assert default.endswith(": hidden_size=2048")
    assert "hiden_size but no hidden_size" in misspelt
    # Llama derives its KV heads from its other heads, so only a misspelling is worth a note.
    assert len(notes(config_of("llama"), "num_key_value_heads")) == 1  # That ep is unused.
    assert "misspelling" in notes(config_of("llama") | {"num_key_value_head": 2}, "num_key_value_heads")[0]
    text = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1, "vocab_size": 9}
    nested = notes({"model_type": "gemma3", "text_config": text})[0]
    assert nested.endswith(": num_attention_heads=8, num_key_value_heads=4, head_dim=256")


def test_the_layers_that_accelerate_leaves_to_pytorch_are_those_that_it_reports():
    from workbench.runtime.accelerate import _Plan

    llama4 = config_of("llama4_text") | {"num_local_experts": 4, "intermediate_size_mlp": 16, "head_dim": 8}
    for config, left in [
        (config_of("llama"), set()),
        (config_of("qwen3_moe"), {"router"}),
        (llama4, {"router", "expert_gate_up", "expert_down"}),
    ]:
        model = build(config)
        calls, _, reasons = load_workload(model, 1, 1, 3, 3, False)
        assert {problem.name for _, problem in calls} & set(reasons) == left
        assert reasons == load_workload(config, 1, 1, 3, 3, False).left_to_pytorch
        reported = {type(module).__name__ for module in _Plan(model, load_policy("vendor"))._reasons}
        assert {reason.split()[0] for reason in reasons.values()} == reported - {"Linear", "Qwen3MoeExperts"}
    assert (
        "gradient"
        in load_workload(config_of("mixtral"), 1, 1, 3, 3, True).left_to_pytorch["expert_down_dgrad"]
    )


def test_the_model_cases(samples):
    folder = samples.parent / "cases"
    cases = json.loads((folder / "expected.json").read_text())
    for name, case in ((name, case) for name, case in cases.items() if name.startswith("model_")):
        problems = load_problems(folder / f"{name}.json", m=8)
        if any("are not known" in note for note in problems.notes):
            assert (
                json.loads((folder / f"{name}.json").read_text())["model_type"]
                not in transformers.CONFIG_MAPPING
            )
            continue
        rows = [vars(p) | {"d_operands": "+".join(p.d_operands)} for p in problems]
        for wanted in case["must_have"]:
            wanted = {key: value for key, value in wanted.items() if key != "layer"} | case.get("each", {})
            assert any(row.items() >= wanted.items() for row in rows), (name, wanted)
        assert not any(row.items() >= wrong.items() for wrong in case["must_not_have"] for row in rows)


def test_every_sample_config_is_known(samples):
    paths = list(samples.glob("shapes/hf_*.json"))
    read = {path.name.split("_")[1]: load_problems(path, m=1, ep=1) for path in paths}
    assert len(read) == 7
    assert [note for problems in read.values() for note in problems.notes if "ep is unused" not in note] == []
    found = {
        name: {p.name: (p.N, p.K, p.dtype, p.weight) for p in problems} for name, problems in read.items()
    }
    assert found["Qwen3.5-27B"]["qkv"] == ((2 * 24 + 2 * 4) * 256, 5120, "bf16", 16)
    assert found["Nemotron-3-Nano-30B-A3B"]["expert_up"] == (1856, 2688, "bf16", 23)
    assert found["gemma-4-26B-A4B"]["qk"] == ((16 + 2) * 512, 2816, "bf16", 5)
    assert found["gpt-oss-20b"]["qkv"][2] == "bf16"
    assert found["gpt-oss-20b"]["expert_gate_up"] == (5760, 2880, "w4a16_mxfp4", 24)
    assert found["DeepSeek-V3"]["shared_down"] == (7168, 2048, "fp8_block", 58)
