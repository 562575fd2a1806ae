"""What is settled before a sweep starts: its family, its problems' types, and its forecast."""

from dataclasses import replace

import pytest

import workbench
from workbench import InputError, Problem
from workbench.engine.jobs import Settings
from workbench.families import registry
from workbench.sweeps.doctor import diagnose
from workbench.sweeps.forecast import forecast
from workbench.sweeps.guided import guide
from workbench.sweeps.plan import plan_sweep
from workbench.sweeps.target import choose_target

PLAIN = Problem(256, 256, 256)
OPTIONS = [{"batch": 4}, {"activation": "gelu"}, {"accumulate": True}, {"out_dtype": "fp32"}, {"experts": 4}]
GATED_RRR = Problem(256, 256, 256, layout="rrr", activation="swiglu")
TILE = {"pipeline": "pack_ab", "tile_m": 48, "tile_n": 64, "micro_n": 16}


@pytest.fixture
def default_family(monkeypatch):
    """Chooses a target on a machine that lacks only the compilers of the families in `missing`."""

    def choose(*problems, arch="sm_90", dtype=None, missing=()):
        monkeypatch.setattr(registry, "missing_toolchain", lambda f, arch: "absent" * (f.name in missing))
        target = choose_target(None, arch, compile_only=True, problems=problems, dtype=dtype)
        return target.families[0].name, target.note

    return choose


@pytest.fixture
def cpu():
    return choose_target("cpu", None, compile_only=False)


def expect(target, problems, db):
    return forecast(plan_sweep(problems, TILE, target), Settings(target.arch, target.device), db, fresh=False)


@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_the_default_family_has_the_problems_options(default_family, option):
    assert default_family(PLAIN, replace(PLAIN, **option)) == ("hopper", "")
    assert default_family(PLAIN, replace(PLAIN, **option), arch="gfx942")[0] == "triton"


def test_the_default_family_changes_only_where_another_does_better(default_family):
    family, note = default_family(PLAIN, GATED_RRR)
    assert family == "triton"
    assert note.startswith("Using the family triton, because hopper has swiglu only for")
    assert default_family(PLAIN, replace(PLAIN, layout="ccr")) == ("hopper", "")
    assert default_family(GATED_RRR, missing=["triton"]) == ("hopper", "")
    assert default_family(replace(PLAIN, out_dtype="fp32"), dtype="fp8") == ("hopper", "")
    assert default_family(GATED_RRR, dtype="no such") == ("hopper", "")


def test_the_default_family_is_never_one_that_takes_none_of_the_problems(default_family):
    family, note = default_family(PLAIN, dtype="fp32")
    assert (family, "because hopper has no fp32" in note) == ("triton", True)
    assert default_family(PLAIN, replace(PLAIN, dtype="fp32")) == ("hopper", "")


def test_a_sweep_that_names_no_family_chooses_by_its_problems(db, capsys):
    pytest.importorskip("triton", reason="triton is not installed")
    workbench.sweep(GATED_RRR, arch="sm_90", compile_only=True, max_instances=1, db=db, time_budget_s=0.001)
    assert "\ntriton: 1 kernel" in capsys.readouterr().err


def test_a_named_out_dtype_survives_the_sweeps_dtype(db, quick_sweeps):
    problems = [Problem(8, 8, 8, out_dtype="fp32"), Problem(9, 8, 8, "fp16", out_dtype="fp32"), (10, 8, 8)]
    rows = workbench.sweep(problems, family="vendor", dtype="bf16", db=db, progress=False).df
    assert rows[["dtype", "out_dtype", "status"]].values.tolist() == [
        ["bf16", out_dtype, "ok"] for out_dtype in ("fp32", "fp32", "bf16")
    ]


def test_an_out_dtype_that_the_sweeps_dtype_lacks_is_replaced_with_a_warning(cpu):
    plan = plan_sweep([replace(PLAIN, out_dtype="fp32"), Problem(8, 8, 32, "bf16")], TILE, cpu, dtype="mxfp8")
    assert plan.warnings == ("mxfp8 has no fp32 output, so the problems that name it get fp16.",)


def test_a_batch_counts_towards_the_memory_limit(cpu):
    with pytest.raises(InputError, match="256x256x256 in fp32, in a batch of 1,000,000,000, needs"):
        plan_sweep(replace(PLAIN, batch=10**9), TILE, cpu)


def test_the_forecast_tells_apart_problems_that_differ_in_one_option(cpu, db, quick_sweeps, monkeypatch):
    plain = Problem(8, 8, 8, "bf16")
    workbench.sweep(plain, TILE, family="cpu", db=db, progress=False)
    expected = expect(cpu, [plain, *(replace(plain, **option) for option in OPTIONS)], db)
    assert (expected.measured, expected.left) == (2, 2 * len(OPTIONS))

    # Without a compile time, the forecast counts the builds. A batch uses the plain problem's.
    monkeypatch.setattr("statistics.median", lambda times: None)
    builds = [expect(cpu, replace(plain, **option), db).unknown_builds for option in OPTIONS]
    assert builds == [0, 1, 1, 1, 0]


def test_the_forecast_grows_with_the_batch_and_with_the_bytes(cpu, db):
    def seconds(*shape, **options):
        return expect(cpu, Problem(*shape, "bf16", **options), db).seconds - 1  # Less the worker's start.

    assert seconds(512, 512, 512, batch=40) == pytest.approx(2 * seconds(512, 512, 512, batch=20), rel=0.1)
    # With K = 1, the time goes on C: fp32 doubles its bytes, and so does reading it.
    wide = seconds(8192, 8192, 1)
    assert seconds(8192, 8192, 1, out_dtype="fp32") == pytest.approx(2 * wide, rel=0.1)
    assert seconds(8192, 8192, 1, accumulate=True) == pytest.approx(2 * wide, rel=0.1)


def test_doctor_names_each_familys_options():
    families = diagnose()["Families"]
    assert families["cpu"].endswith("; takes batch, activation, accumulate, out_dtype, experts")
    assert "batch" not in families["ck_tile"]


def test_a_guided_sweep_keeps_kinds_of_problem_apart(cpu, db, quick_sweeps):
    space = TILE | {"tile_m": [24, 48]}
    fused = [Problem(m, 8, 8, "fp32", batch=2, activation="relu") for m in range(8, 16)]
    workbench.sweep(fused, space, family="cpu", db=db, progress=False)

    def guided(*problems):
        return guide(plan_sweep(problems, space, cpu), 1, None, db, "burst")

    plan = guided(replace(fused[0], batch=2, M=99), replace(fused[0], batch=5, M=99))
    assert [len(list(plan.cells(problem))) for problem in plan.problems] == [2, 2]  # With the baseline.
    with pytest.raises(InputError, match=r"has no results for .*gelu"):
        guided(replace(fused[0], activation="gelu"))
    with pytest.raises(InputError, match="these are a mixture"):
        guided(fused[0], replace(fused[0], accumulate=True))
