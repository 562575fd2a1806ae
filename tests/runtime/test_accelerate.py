import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench
from workbench import InputError, Problem
from workbench.families.cpu import CpuFamily
from workbench.policies.policy import PolicyWarning

torch = pytest.importorskip("torch", reason="torch is not installed")
pytest.importorskip("transformers", reason="transformers is not installed")

from tests.runtime.small_models import KINDS, gradients, logits, small_model, tokens  # noqa: E402
from workbench.runtime import size_table, structure  # noqa: E402

nn, assert_close = torch.nn, torch.testing.assert_close
TILE = {"tile_m": 48, "tile_n": 64, "micro_n": 16, "pipeline": "pack_ab"}


def one_tile(m, n, k):
    return TILE


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The problem of each kernel that runs."""
    problems, bind = [], CpuFamily.bind
    monkeypatch.setattr(CpuFamily, "bind", lambda *each: problems.append(each[2].problem) or bind(*each))
    monkeypatch.setattr(size_table, "_FEW_BUILDS", 99)
    return problems


def names(problems):
    return [f"{each.N}x{each.K} {str(each.spec).removeprefix('fp32, ')}" for each in problems]


LAYERS = {
    "llama": ["64x32 rcr", "32x32 rcr", "96x32 rcr, swiglu", "32x48 rcr"],
    "qwen2": ["64x32 rcr, bias", "32x32 rcr", "96x32 rcr, swiglu", "32x48 rcr"],
    "qwen3_moe": ["64x32 rcr", "32x32 rcr", "32x32 rcr, swiglu, grouped", "32x16 rcr, grouped"],
    "gpt_oss": ["64x32 rcr, bias", "32x32 rcr, bias", "96x32 rrr, bias, grouped", "32x48 rrr, bias, grouped"],
    "phi3": ["64x32 rcr", "32x32 rcr", "96x32 rcr, swiglu", "32x48 rcr"],
    "gemma": ["64x32 rcr", "32x32 rcr", "48x32 rcr", "48x32 rcr", "32x48 rcr"],
    "gpt2": ["96x32 rrr, bias", "32x32 rrr, bias", "128x32 rrr, bias", "32x128 rrr, bias"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_stay_and_each_layer_runs_its_fused_kernels(kind, launched, monkeypatch):
    model = small_model(kind)
    expected = {shape: logits(model, tokens(model, *shape)) for shape in ((1, 1), (3, 7))}
    workbench.accelerate(model, one_tile)
    monkeypatch.setattr(CpuFamily, "build", None)  # No later call compiles.
    monkeypatch.setattr(size_table, "picked_kernels", None)  # Nor does it ask the policy.
    for shape, before in expected.items():
        launched.clear()
        assert_close(logits(model, tokens(model, *shape)), before)
        assert names(launched) == [*LAYERS[kind] * 2, "64x32 rcr"]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "gpt2"])
def test_the_gradients_stay_and_the_backward_pass_runs_kernels(kind, launched):
    model = small_model(kind).train()
    expected = gradients(model, ids := tokens(model, 2, 5))
    workbench.accelerate(model, one_tile)
    assert_close(gradients(model, ids), expected)
    layouts = [each.layout for each in launched]
    assert len(layouts) == 3 * layouts.count("crr") >= 27


def test_in_eval_mode_and_twice_over_the_gradients_are_still_right(launched):
    def penalty(model):
        x = torch.linspace(-1, 1, 96).view(3, 32).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU(inplace=True), nn.Linear(16, 8))
    expected = penalty(model)
    for training in (True, False):
        workbench.accelerate(model.train(training), one_tile)
        assert_close(penalty(model), expected)
    assert launched


def test_parameters_and_checkpoints_stay_and_the_weights_are_held_once(launched, tmp_path):
    from safetensors.torch import save_model

    model, other = small_model("qwen2"), small_model("qwen2")
    parameters, text, before = dict(model.named_parameters()), str(model), copy.deepcopy(model.state_dict())
    old_memory = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    workbench.accelerate(model, one_tile)
    assert all(each is parameters[name] for name, each in model.named_parameters())
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (str(model), old_memory()) == (text, None)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in model.parameters())
    save_model(model, tmp_path / "model.safetensors")  # It refuses views of a shared storage.

    with torch.no_grad():
        for each in other.parameters():
            each.mul_(0.5)
    ids = tokens(model, 1, 4)
    for assign, kernels in ((False, 9), (True, 5)):  # New tensors no longer lie one after another.
        model.load_state_dict(other.state_dict(), assign=assign)
        launched.clear()
        assert_close(logits(model, ids), logits(other, ids))
        assert len(launched) == kernels


def test_hooks_see_what_they_saw_and_can_change_it():
    def hook(model):
        layer = model.model.layers[0]
        layer.mlp.gate_proj.register_forward_hook(lambda module, inputs, out: out * 2)
        layer.self_attn.k_proj.register_forward_pre_hook(lambda module, inputs: inputs[0].neg())
        layer.self_attn.o_proj.register_forward_hook(lambda module, inputs, out: out + 1)
        model.model.layers[1].mlp.act_fn.register_forward_hook(lambda module, inputs, out: out.abs())
        return model

    plain, early, late = hook(small_model("llama")), hook(small_model("llama")), small_model("llama")
    assert " as " not in workbench.accelerate(early, one_tile).covered["model.layers.0.mlp.up_proj"]
    workbench.accelerate(late, one_tile)
    for model in (early, hook(late)):
        assert_close(logits(model, ids := tokens(model, 1, 5)), logits(plain, ids))


def test_a_layer_that_is_wrapped_or_reparametrised_later_is_respected():
    class Doubled(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.weight = layer, layer.weight

        def forward(self, x):
            return 2 * self.layer(x)

    plain, model = small_model("llama"), small_model("llama")
    acceleration = workbench.accelerate(model, one_tile)
    for first, second in (plain.model.layers, model.model.layers):
        first.self_attn.v_proj = Doubled(first.self_attn.v_proj)
        first.mlp.act_fn = nn.Tanh()
        for layer in (second.mlp.up_proj, second.mlp.down_proj):
            nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
    for _ in range(2):
        assert_close(logits(model, ids := tokens(model, 1, 5)), logits(plain, ids))
        acceleration.undo()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("before", [nn.SiLU(), nn.functional.silu], ids=["module", "function"])
def test_an_activation_that_is_replaced_later_is_the_one_that_runs(kind, before):
    def set_activation(model, activation):
        for module in [each for each in model.modules() if hasattr(each, "act_fn")]:
            del module.act_fn
            module.act_fn = activation

    plain, model = small_model(kind), small_model(kind)
    set_activation(model, before)
    assert "swiglu" in str(workbench.accelerate(model, one_tile))
    for each in (plain, model):
        set_activation(each, nn.Tanh() if isinstance(before, nn.Module) else nn.functional.tanh)
    assert_close(logits(model, ids := tokens(model, 1, 5)), logits(plain, ids))


def test_a_layer_that_is_reparametrised_later_can_be_copied():
    workbench.accelerate(layer := nn.Linear(8, 8).eval(), one_tile)
    nn.utils.parametrizations.weight_norm(layer)
    assert_close(copy.deepcopy(layer)(x := torch.ones(2, 8)), layer(x))


def test_undoing_copying_and_converting_give_an_ordinary_model(launched):
    model = small_model("qwen3_moe")
    expected, classes = logits(model, ids := tokens(model, 1, 5)), list(map(type, model.modules()))
    earlier = workbench.accelerate(model, one_tile)
    with workbench.accelerate(model, one_tile):
        earlier.undo()  # It was replaced, so it has nothing left to undo.
        logits(model, ids)
        assert len(launched) == 9
        torch.save(model, saved := io.BytesIO())
        assert b"workbench" not in saved.getvalue()
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    for each in (model, *copies):
        assert list(map(type, each.modules())) == classes
        assert torch.equal(logits(each, ids), expected)

    model = small_model("llama")
    workbench.accelerate(model, one_tile)
    assert_close(logits(model.double(), ids), logits(small_model("llama").double(), ids))
    assert len(launched) == 9


def test_the_result_keeps_no_model_alive():
    from workbench.runtime.stacking import _wholes

    gc.collect()
    model, stacks = small_model("llama"), len(_wholes)
    acceleration = workbench.accelerate(model, one_tile)
    assert len(_wholes) == stacks + 4
    del model
    gc.collect()
    assert (len(_wholes), len(acceleration.covered)) == (stacks, 15)


def test_it_says_what_it_covers_and_what_not():
    model = small_model("qwen3_moe")
    model.extra = nn.ModuleDict({"wide": nn.Linear(4, 4).double(), "attention": nn.MultiheadAttention(4, 1)})
    acceleration = workbench.accelerate(model.eval(), lambda m, n, k: TILE if m > 16 else None)
    text = str(acceleration)
    assert "layers.*.self_attn.k_proj (2): q_proj + k_proj + v_proj as Mx64x32 (fp32, rcr), 1 kernel" in text
    assert "PyTorch at M = 1 to 16; then Mx32x16 (fp32, rcr, grouped)" in text
    assert "model.layers.*.mlp.gate (2): Qwen3MoeTopKRouter is no linear layer" in text
    assert "torch.float64" in acceleration.not_covered["extra.wide"]
    assert "without calling it" in acceleration.not_covered["extra.attention.out_proj"]
    assert acceleration.share == pytest.approx(20480 / (20480 + 256 + 16 + 64))

    encoder = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 8))
    assert "0.linear1" in workbench.accelerate(encoder, one_tile).covered
    assert "fast path" in workbench.accelerate(encoder.eval(), one_tile).not_covered["0.linear1"]

    with pytest.warns(
        PolicyWarning, match="covered nothing of this Linear: the vendor's library is the pick"
    ):
        workbench.accelerate(layer := nn.Linear(4, 4), "vendor")
    assert type(layer) is nn.Linear
    with pytest.raises(InputError, match=r"takes a torch\.nn\.Module, not a str"):
        workbench.accelerate("config.json")
    with pytest.raises(InputError, match="lazy layers"):
        workbench.accelerate(nn.LazyLinear(4))


def test_a_fitted_policy_lends_to_the_fused_kinds_and_switches_at_its_own_sizes(db, quick_sweeps, launched):
    results = workbench.sweep("5x64x32", TILE, family="cpu", db=db, progress=False)
    policy = workbench.fit_policy(results, "table", vendor=False)
    policy.selector.__init__(policy.selector.rows | {(7, 64, 32): ()})
    policy = type(policy)(**vars(policy) | {"shapes": tuple(policy.selector.rows)})
    model = small_model("qwen3_moe")
    expected = logits(model, ids := tokens(model, 1, 5))
    with pytest.warns(PolicyWarning, match="not fp32, rcr, swiglu, grouped"):
        acceleration = workbench.accelerate(model, policy)
    assert acceleration.covered["lm_head"].endswith("1 kernel, PyTorch at M = 6 and above")
    assert "(picked unmeasured)" in acceleration.covered["model.layers.0.self_attn.o_proj"]
    assert "has nothing for" in acceleration.not_covered["model.layers.0.mlp.experts"]
    assert_close(logits(model, ids), expected)
    assert names(launched) == ["64x32 rcr"] * 3


def test_inputs_of_every_form_give_what_they_gave(launched):
    layer, room = nn.Linear(32, 16).eval(), torch.randn(8 * 64 + 1)
    inputs = [
        room[:32],
        room[:512].view(2, 2, 4, 32),
        room[:512].view(8, 64)[:, :32],
        room[1:33],
        room[:0].view(0, 32),
    ]
    with torch.no_grad():
        expected = list(map(layer, inputs))
        workbench.accelerate(layer, one_tile)
        assert_close(list(map(layer, inputs)), expected)
        assert [each.M for each in launched] == [1, 16, 8]
        assert_close(torch.vmap(layer)(inputs[1]), expected[1])
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(inputs[0]).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(torch.ones(2, 31))
        with workbench.record_gemms() as recorded:
            layer(inputs[2])
    assert len(launched) == 3
    assert [(each.M, each.N) for each in workbench.load_problems(recorded)] == [(8, 16)]


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss"])
def test_pytorch_does_the_sizes_that_the_policy_leaves_to_it(kind, launched):
    model = small_model(kind)
    expected = logits(model, ids := tokens(model, 2, 3))
    workbench.accelerate(model, lambda m, n, k: TILE if m > 16 or k == 48 else None)
    assert_close(logits(model, ids), expected)
    assert [each.K for each in launched] == [48, 48]


def test_an_expert_of_another_device_adds_nothing():
    experts = small_model("qwen3_moe").model.layers[0].mlp.experts
    x, shares, chosen = torch.randn(3, 32), torch.rand(3, 2), torch.tensor([[0, 4], [4, 4], [3, 1]])
    with torch.no_grad():
        expected = experts(x, chosen % 4, shares * (chosen < 4))
        workbench.accelerate(experts, one_tile)
        assert_close(experts(x, top_k_index=chosen, top_k_weights=shares), expected)


def test_threads_and_generation_with_a_cache():
    model = small_model("llama")
    prompts = [tokens(model, 1, length) for length in range(2, 6)]

    def generate(ids):
        return model.generate(ids, max_new_tokens=4, do_sample=False).tolist()

    expected = list(map(generate, prompts))
    workbench.accelerate(model, one_tile)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, prompts)) == expected


def test_only_a_forward_that_computes_swiglu_is_fused():
    class Mlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
            self.act_fn = nn.SiLU()

    forwards = [
        lambda self, x: self.down_proj(self.up_proj(x) * self.act_fn(self.gate_proj(x))),
        lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x)),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x)),
        lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * 2,
        lambda self, x: (
            x if self.training else self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        ),
    ]
    found = [structure.gated_mlp_of(type("Mlp", (Mlp,), {"forward": each})()) for each in forwards]
    assert [bool(each) for each in found] == [True, False, False, False, False]


def test_it_compiles_whole_with_dynamic_sizes_and_exports_without_the_workbench(launched):
    model = small_model("qwen3_moe")
    model.model.layers[1].mlp = small_model("llama").model.layers[0].mlp
    expected = [logits(model, tokens(model, 2, length)) for length in (5, 9)]
    workbench.accelerate(model, one_tile)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_close([logits(compiled, tokens(model, 2, length)) for length in (5, 9)], expected)
    assert names(launched) == [*LAYERS["qwen3_moe"], *LAYERS["llama"], "64x32 rcr"] * 2
    with torch.no_grad():
        exported = torch.export.export(model.model.layers[1].mlp, (torch.ones(3, 32),))
    assert "workbench" not in exported.graph_module.code.partition("\n    #")[0]


def test_a_compiled_backward_pass_runs_kernels_too(launched):
    model, x = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 8, bias=False)), torch.randn(2, 3, 32)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    workbench.accelerate(model, one_tile)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(x).square().sum(), list(model.parameters())), expected)
    assert sorted(each.layout for each in launched) == ["crr", "crr", "rcr", "rcr", "rrr"]


def test_workers_build_the_kernels_and_this_process_finds_them(monkeypatch):
    from workbench.toolchains import cc

    monkeypatch.setattr(size_table, "_FEW_BUILDS", 0)
    monkeypatch.setattr(cc, "compile_library", None)
    layer = nn.Linear(8, 8, bias=False).eval()
    acceleration = workbench.accelerate(layer, lambda m, n, k: TILE | {"tile_m": 12 if m < 99 else 18})
    assert acceleration.covered[""] == f"Mx8x8 ({Problem(1, 8, 8, 'fp32').spec}), 2 kernels"


def test_a_kernel_file_runs_only_where_it_is_legal_and_has_passed_its_check(write, fallbacks):
    from tests.runtime.test_matmul import EVEN_M

    policy = workbench.load_policy(
        lambda m, n, k: {"unroll": 1} if m <= 2 else None, family=write("even.py", EVEN_M)
    )
    layer, x = nn.Linear(32, 16).bfloat16().eval().requires_grad_(False), torch.randn(2, 32).bfloat16()
    expected = layer(x)
    assert workbench.accelerate(layer, policy).covered[""].endswith("1 kernel, PyTorch at M = 1, 3 and above")
    assert_close(layer(x), expected)
    assert layer._route.gemm.launch(x, layer.weight, layer.bias) is not None
    assert not fallbacks
