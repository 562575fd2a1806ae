import gzip
import json

import pytest

import workbench
from workbench import InputError, Problem, load_policy, load_problems, record_gemms

torch = pytest.importorskip("torch", reason="torch is not installed")

pytestmark = pytest.mark.filterwarnings("ignore::workbench.formats.tally.FileWarning")


def trace_of(work, path, **options):
    options = {"activities": [torch.profiler.ProfilerActivity.CPU], "record_shapes": True} | options
    with torch.profiler.profile(**options) as profile:
        work()
    profile.export_chrome_trace(str(path))
    return path


def every_operator():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 4, bias=False)).bfloat16()
    for _ in range(2):
        model(torch.ones(2, 3, 8, dtype=torch.bfloat16)).sum().backward()
    a, b, one = torch.ones(32, 16), torch.ones(48, 16).T, torch.tensor(1.0)
    torch.addmm(torch.ones(32, 48), a, b)
    torch.addmm(torch.ones(48), a, b, beta=0)
    torch.ones(32, 48).addmm_(a, b)
    torch.mm(a.half(), b.half(), out=torch.ones(32, 48).half())
    torch._addmm_activation(torch.ones(48), a, b, use_gelu=True)
    torch.bmm(torch.ones(3, 40, 30).half(), torch.ones(3, 30, 20).half())
    a @ torch.ones(16)
    torch._int_mm(a.to(torch.int8), b.to(torch.int8))
    fp8 = torch.float8_e4m3fn
    torch._scaled_mm(a.to(fp8), b.to(fp8), one, one, torch.ones(48).half(), out_dtype=torch.float16)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return trace_of(every_operator, tmp_path_factory.mktemp("trace") / "trace.json")


def test_a_trace_gives_what_recording_gives(trace, tmp_path):
    with record_gemms() as recorded:
        every_operator()
    assert len(recorded) == 14
    (packed := tmp_path / "trace.json.gz").write_bytes(gzip.compress(trace.read_bytes()))
    for source in (trace, packed, trace.read_text()):
        assert {p: p.weight for p in load_problems(source)} == {p: p.weight for p in recorded}


def test_experts_and_attention(tmp_path):
    def work():
        a, b = torch.ones(12, 16).bfloat16(), torch.ones(3, 8, 16).bfloat16().mT
        torch._grouped_mm(a, b, torch.tensor([4, 4, 12], dtype=torch.int32))
        torch.nn.functional.scaled_dot_product_attention(*[torch.ones(1, 2, 8, 8)] * 3)

    problems = load_problems(trace_of(work, tmp_path / "trace.json.gz"))
    assert problems == [Problem(12, 8, 16, "bf16", experts=3)]
    assert "1 call read with a skewed routing" in problems.notes[0]
    assert "1 call left out: aten::_scaled_dot_product" in problems.notes[1]


def test_a_trace_without_strides_is_read_as_linear_layers(trace):
    data = json.loads(trace.read_text())
    for event in data["traceEvents"]:
        event.get("args", {}).pop("Input Strides", None)
    problems = load_problems(json.dumps(data))
    assert {problem.layout for problem in problems} == {"rcr"}
    assert "no strides" in problems.notes[0]


def test_traces_that_cannot_be_used(trace, tmp_path):
    with pytest.raises(InputError, match="record_shapes=True"):
        load_problems(trace_of(every_operator, tmp_path / "bare.json", record_shapes=False))
    with pytest.raises(InputError, match="no matrix product"):
        load_problems('{"traceEvents": []}')
    with pytest.raises(InputError, match="damaged or unfinished"):
        load_problems(trace.read_text()[:-500])
    (cut := tmp_path / "cut.gz").write_bytes(gzip.compress(trace.read_bytes())[:-500])
    with pytest.raises(InputError, match="cannot be read as a gzipped trace"):
        load_problems(cut)


@pytest.mark.parametrize(
    ("category", "name", "note"),
    [
        ("kernel", "gemm", "the workbench's kernels"),
        ("kernel", "instance::gemm(instance::Arguments)", "the workbench's kernels"),
        ("cpu_op", "gemm_workbench::layer", "the workbench's kernels"),
        ("cuda_runtime", "cudaGraphLaunch", "graphs that it replays"),
        ("kernel", "sm90_xmma_gemm", None),
    ],
)
def test_gemms_that_a_trace_cannot_show_are_noted(trace, category, name, note):
    data = json.loads(trace.read_text())
    known = load_problems(trace).notes
    data["traceEvents"].append({"cat": category, "name": name})
    added = load_problems(json.dumps(data)).notes[len(known) :]
    assert [note in each for each in added] == [True] * bool(note)


def test_an_accelerated_model_is_hidden_from_a_trace_and_not_from_recording(tmp_path):
    model = torch.nn.Linear(16, 8, bias=False).eval()
    policy = load_policy(lambda problem: {"pipeline": "pack_ab"}, family="cpu")

    def work():
        with torch.no_grad():
            return model(torch.ones(4, 16))

    def with_attention():
        torch.nn.functional.scaled_dot_product_attention(*[work()[None, None]] * 3)
        torch.ones(2, 3) @ torch.ones(3, 4)

    with workbench.accelerate(model, policy):
        with record_gemms() as recorded:
            work()
        assert recorded == [Problem(4, 8, 16, "fp32")]
        with pytest.raises(InputError, match=r"no matrix product.*accelerated model.*record_gemms"):
            load_problems(trace_of(work, tmp_path / "plain.json"))
        with pytest.raises(InputError, match="the workbench's kernels ran"):
            load_problems(trace_of(work, tmp_path / "stacks.json", with_stack=True))
        notes = load_problems(trace_of(with_attention, tmp_path / "attention.json")).notes
    assert "1 call of attention and only 1 matrix product" in notes[-1]
