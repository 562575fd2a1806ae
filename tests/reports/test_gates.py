"""The gates' decisions, on times that each test dictates."""

import random
from functools import partial
from pathlib import Path

import nbformat
import pandas as pd
import pytest

import workbench
from tests.notebooks.measurements import assert_renews
from workbench import InputError, reports
from workbench.model.paths import bundled
from workbench.model.reading import Status

SHAPES = "64x64x64,128x64x64"
QUIETLY = {"family": "cpu", "baseline": "baseline.csv", "progress": False}
BASELINE = Path("baseline.csv")


def failed(gate):
    """The lines of the checks that failed."""
    lines = [line.removeprefix("  FAILED ") for line in str(gate).splitlines() if line.startswith("  FAILED")]
    assert gate.passed == bool(gate) == (not lines)
    return "\n".join(lines)


def on(tile_m, outcome):
    return lambda cell: outcome if cell.tile_m == tile_m else 1


@pytest.fixture(scope="module")
def recorded():
    return []


@pytest.fixture
def performance(machine, tiles, recorded):
    """With a baseline of four cells, which only the first test waits for."""
    gate = partial(reports.performance_gate, problems=SHAPES, space=tiles(48, 96), **QUIETLY)
    if not recorded:
        gate(accept=True).require()
        recorded.append(BASELINE.read_text())
    BASELINE.write_text(recorded[0])
    machine.turns.clear()
    return gate


def test_a_slowdown_fails_after_rounds_beside_the_vendor(machine, performance):
    machine.factor = lambda cell: {(48, 64): 1.05, (96, 64): 1.02}.get((cell.tile_m, cell.M), 1)
    gate = performance()
    assert failed(gate).startswith("No cell is more than 3% slower, beyond the noise: 1 slower")
    assert gate.df.loc[0, ["M", "kernel"]].tolist() == [64, "cpu_fp32_pack_ab_48x64x256_6x16"]
    rounds = [{(cell.M, cell.tile_m) for cell in final} for (final,) in machine.turns[1:]]
    assert rounds == [{(64, None), (64, 48), (64, 96)}] + [{(64, None), (64, 48)}] * 4
    with pytest.raises(AssertionError, match=r"64x64x64 +cpu_fp32_pack_ab_48x64x256_6x16 +\+\d"):
        gate.require()
    assert performance(threshold=0.12).passed


def test_three_rounds_confirm_that_every_cell_is_slower(machine, performance):
    machine.factor = lambda cell: 1.05 if cell.tile_m else 1
    assert "4 slower" in failed(performance())
    assert len(machine.turns) == 1 + 3


def test_one_round_at_the_old_speed_clears_a_cell(machine, performance):
    machine.factor = lambda cell: 2 if cell.turn < {48: 1, 96: 4}.get(cell.tile_m, 0) else 1
    assert str(performance()).startswith("PASSED")
    assert len(machine.turns) == 1 + 4


def test_a_round_in_which_the_kernel_breaks_fails(machine, performance):
    machine.factor = lambda cell: (Status.MISMATCH if cell.turn == 2 else 1.1) if cell.tile_m == 48 else 1
    assert "Every kernel passes its check: 2 mismatch" in failed(performance())


def test_cells_are_timed_at_the_baselines_own_addresses(machine, performance):
    """As on an H100, where one kernel took 158 or 206 us, by the address of A."""
    machine.factor = lambda cell: 206 / 158 if cell.tile_m and cell.seed != 7 else 1
    performance(accept=True, seed=7).require()
    assert "4 same" in (text := str(performance()))
    assert "Timed with the baseline's seed, 7, and not with 0" in text

    pd.read_csv(BASELINE).assign(address_seed="x").to_csv(BASELINE, index=False)
    with pytest.raises(InputError, match="address_seed cannot be 'x'"):
        performance()


def test_a_cell_that_is_slow_only_in_one_page_of_memory_is_cleared_at_other_addresses(machine, performance):
    """As on an H200, where 15 kernels were up to 22% slower at the baseline's seed, in twelve rounds."""
    machine.factor = lambda cell: 1.22 if cell.tile_m and cell.seed == 0 else 1
    assert str(performance()).startswith("PASSED")


def test_the_vendors_second_speed_on_one_problem_hides_no_slowdown(machine, performance):
    """As on an H200, where cuBLAS takes 23.6 or 27 us on one shape."""
    shapes = f"{SHAPES},32x64x64"
    performance(problems=shapes, accept=True).require()
    machine.factor = lambda cell: {(None, 64): 23.6 / 27, (48, 64): 1.05}.get((cell.tile_m, cell.M), 1)
    assert "1 slower" in failed(performance(problems=shapes))


def test_a_speed_that_the_baseline_also_showed_does_not_fail(machine, performance):
    machine.factor = lambda cell: {48: 1.15, 96: 10}.get(cell.tile_m, 1) if cell.turn == 0 else 1
    performance(accept=True).require()
    machine.factor = on(48, 1.14)
    assert "but within the noise: 2 cells" in str(gate := performance())
    assert gate.passed
    machine.factor = on(96, 1.4)
    assert not performance().passed


def test_a_gate_that_could_judge_little_says_so_first(machine, performance):
    machine.factor = lambda cell: 1.2
    gate = performance()
    assert gate.passed
    assert str(gate).startswith("INCONCLUSIVE")
    assert "but within the noise: 4 cells, by up to" in str(gate)
    assert "The vendor's library itself moved by" in str(gate)

    machine.factor, machine.noise = (lambda cell: 1), 0.3
    assert str(performance(accept=True)).startswith("INCONCLUSIVE")


@pytest.mark.parametrize(("others", "noise"), [(2.5, 0.001), (1, 0.5)])
def test_no_noise_excuses_a_cell_that_is_several_times_slower(machine, performance, others, noise):
    pd.read_csv(BASELINE).assign(margin=2).to_csv(BASELINE, index=False)
    machine.factor = lambda cell: 5.5 if (cell.tile_m, cell.M) == (48, 64) else others
    machine.noise = noise
    assert failed(performance()).endswith("1 slower, 3 ambiguous")


def test_a_performance_baseline_that_release_0_1_wrote_still_holds(machine, performance):
    here = pd.read_csv(BASELINE).loc[0, ["device", "arch", "cu_count"]].to_dict()
    rows = pd.read_csv(Path(__file__).with_name("released") / "v1-performance.csv", dtype=str)
    rows.assign(**here).to_csv(BASELINE, index=False)
    assert "4 same" in (text := str(performance()))
    assert "does not say at which addresses" in text

    machine.factor = lambda cell: 1.1 if cell.tile_m == 48 and cell.seed != 3 else 1
    assert performance().passed  # Each round tries other addresses.
    machine.factor = on(48, 1.1)
    assert "2 slower" in failed(performance())

    performance(accept=True, mode="sustained").require()  # The earlier rows stay, still without a seed.
    assert "2 slower" in failed(gate := performance())
    assert "does not say at which addresses" in str(gate)


def test_accept_replaces_only_this_setting_and_only_if_every_kernel_works(machine, performance):
    assert performance(accept=True, mode="sustained").passed
    before = BASELINE.read_text()
    machine.factor = on(48, Status.CRASHED)
    assert "a check failed, so baseline.csv is left as it was" in failed(performance(accept=True))
    assert BASELINE.read_text() == before

    machine.factor = on(48, 2)
    assert performance(accept=True).passed
    slowest = pd.read_csv(BASELINE).query("family == 'cpu'").groupby("mode")["latency_us"].max()
    assert slowest.round(-1).to_dict() == {"burst": 200, "sustained": 100}


@pytest.mark.parametrize("name", ["performance_gate", "correctness_gate", "compile_gate"])
def test_no_gate_passes_on_nothing(machine, tiles, name):
    gate = partial(getattr(reports, name), **QUIETLY)
    gate(SHAPES, tiles(48, 96), accept=True).require()

    # The store holds a good reading of this cell, so a gate that resumed would not see it fail.
    machine.factor = lambda cell: Status.COMPILE_FAILED if (cell.tile_m, cell.M) == (48, 64) else 1
    found = failed(gate(SHAPES, tiles(48)))
    assert ": 1 compile_failed" in found
    assert "Every cell of the baseline is tried: 2 cells missing" in found

    machine.factor = lambda cell: 1
    pd.read_csv(BASELINE).assign(device="Another", arch="gfx90a").to_csv(BASELINE, index=False)
    assert "0 cells in common with baseline.csv, which holds Another" in failed(gate(SHAPES, tiles(48, 96)))


def test_a_baseline_without_rows_or_a_suite_that_is_all_skipped_fails(machine, performance):
    machine.factor = lambda cell: Status.SKIPPED if cell.family == "cpu" else 1
    assert "there is nothing to record" in failed(performance(accept=True))
    assert "every shape has a kernel: 0 of 2" in failed(reports.correctness_gate(SHAPES, family="cpu"))

    machine.factor = lambda cell: 1
    BASELINE.write_text(BASELINE.read_text().splitlines()[0])
    assert "which holds nothing" in failed(performance())


def test_the_compile_gate_names_new_spills_lost_instructions_and_new_flags(machine, tiles):
    usual = {"registers": 64, "spill_bytes": 0, "instructions": "mma", "flags": ""}
    machine.stats = lambda cell: usual
    gate = partial(reports.compile_gate, SHAPES, tiles(48, 96, 192), **QUIETLY)
    gate(accept=True).require()
    assert gate().passed

    worse = {
        48: {"spill_bytes": 16, "flags": "spills"},
        96: {"instructions": "", "flags": "no matrix instruction"},
        192: {"flags": "narrow stores"},
    }
    machine.stats = lambda cell: usual | worse[cell.tile_m]
    found = gate()
    claims = ("spills more", "loses a matrix instruction", "gains a flag")
    assert failed(found).splitlines() == [f"No kernel {claim}: 1 of 3 builds did" for claim in claims]
    assert "48x64x256_6x16  0 bytes  16 bytes" in str(found)


def test_the_compile_gate_claims_nothing_of_figures_that_it_lacks(machine, tiles):
    machine.stats = lambda cell: {"spill_bytes": 0}
    gate = partial(reports.compile_gate, SHAPES, tiles(48), **QUIETLY)
    for found in map(str, (gate(accept=True), gate())):
        assert "Not checked, as the baseline has no such figures: matrix instructions, flags" in found
        assert "loses" not in found
    assert "No kernel spills more" in found


def test_the_policy_gate_tells_kinds_of_the_same_sizes_apart(machine, tiles):
    kinds = [{}, {"batch": 2}, {"batch": 4}, {"activation": "gelu"}, {"accumulate": True}]
    problems = [workbench.Problem(64, 64, 64, "fp32", **kind) for kind in kinds]
    gate = partial(
        reports.policy_gate, problems=problems, space=tiles(48, 96), baseline=BASELINE, family="cpu"
    )

    def changed_for_gelu(problem):
        return tiles() | {"tile_m": 96 if problem.activation else 48}

    assert len(gate(lambda problem: tiles() | {"tile_m": 48}, accept=True, progress=False).df) == 5
    found = gate(changed_for_gelu, progress=False)
    assert "FAILED Every pick is the baseline's: 4 of 5" in str(found)
    assert "64x64x64 (gelu)" in str(found)


def test_the_correctness_gate_names_the_options_that_no_problem_used(machine, tiles):
    problems = [workbench.Problem(64, 64, 64, batch=2), workbench.Problem(64, 64, 64, activation="relu")]
    gate = reports.correctness_gate(problems, tiles(48), family="cpu", progress=False)
    assert "Not checked in cpu, as no problem here sets it: accumulate, out_dtype" in str(gate)


def test_gate_baselines_of_release_0_1_have_no_kind_columns_and_still_hold(machine, tiles):
    gates = [
        partial(reports.correctness_gate, "64x64x64"),
        partial(reports.policy_gate, lambda m, n, k: tiles() | {"tile_m": 48}, "64x64x64"),
    ]
    for number, gate in enumerate(gates):
        options = {"space": tiles(48), "family": "cpu", "baseline": f"{number}.csv", "progress": False}
        gate(accept=True, **options).require()
        rows = pd.read_csv(options["baseline"]).drop(columns=["batch", "activation", "accumulate"])
        rows.to_csv(options["baseline"], index=False)
        gate(**options).require()


def test_a_fitted_policy_fails_when_its_pick_breaks_or_no_shape_is_in_common(machine, tiles, db):
    machine.factor = on(48, 2)
    workbench.sweep("64x64x64", tiles(48, 96), family="cpu", progress=False)
    policy = workbench.fit_policy(db, "table")
    gate = partial(reports.policy_gate, policy, space=tiles(48, 96), baseline=BASELINE, progress=False)
    gate(accept=True).require()

    machine.factor = on(96, Status.MISMATCH)
    found = failed(gate(problems=pd.DataFrame({"M": [32], "N": [64], "K": [64]})))
    for detail in ("passes its check: 0 of 1", "is the baseline's: 0 of 1", "0 shapes in common"):
        assert detail in found


def test_the_sensitivity_notebook_tells_5_percent_from_a_modelled_noise(machine, tiles):
    """This holds the gate's statistics to a model. It says nothing of any device's noise."""
    machine.noise, machine.scatter, luck = 0.004, 0.003, random.Random(0)
    machine.factor = lambda cell: 1.3 if luck.random() < 0.01 else 1
    cells = nbformat.read(bundled("notebooks", "benchmarks/gate_sensitivity.ipynb"), 4).cells
    defaults, *rest = (cell.source for cell in cells if cell.cell_type == "code")
    names = {}
    exec(defaults, names)
    names |= {"family": "cpu", "space": tiles(*range(6, 126, 6)), "cells": 400, "record_in": "m.csv"}
    names["problems"] = [(m, 64, 64) for m in range(1, 21)]
    exec("\n".join(rest), names)
    table = names["table"]
    assert table.loc["unchanged", ["slower", "cells", "passed"]].tolist() == [0, 400, True]
    assert table.loc["slowed", ["cells", "passed"]].tolist() == [9 * 16, False]
    assert pd.read_csv("gate_sensitivity/slowed-readings.csv.gz")["round"].max() >= 3
    assert_renews("gate_sensitivity", "m.csv")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("performance", {"accept": False}, "there is no baseline baseline.csv; record one with --accept"),
        ("performance", {"accept": "false"}, "accept cannot be 'false'"),
        ("performance", {"threshold": 5}, "threshold cannot be 5; accepted: a share between 0 and 1"),
        ("performance", {"baseline": "results.db"}, "named like a result store"),
        ("performance", {"baseline": "notes.csv"}, "it has no column"),
        ("performance", {"family": "vendor"}, "this gate's control"),
        ("performance", {"time_budget_s": 1}, "unknown option 'time_budget_s'"),
        ("performance", {"db": 5}, "db cannot be 5"),
        ("compile", {"arch": 90}, "arch cannot be 90"),
        ("correctness", {"baseline": None}, "there is no baseline to accept"),
        ("correctness", {"family": []}, "the list of families is empty"),
        ("correctness", {"dtype": [["fp32"]]}, "dtype cannot be"),
        ("correctness", {"dtype": ["fp32", "int8"]}, "cpu has no dtype 'int8'"),
        ("policy", {"policy": "vendor", "problems": None}, "give problems"),
        ("policy", {"policy": "vendor", "least_efficiency": 0}, "least_efficiency cannot be 0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(machine, write, name, options, message):
    notes = write("notes.csv", "to do\nall of it\n")
    with pytest.raises(InputError, match=message):
        getattr(reports, f"{name}_gate")(**{"problems": SHAPES, "accept": True, **QUIETLY, **options})
    assert (machine.turns, notes.read_text()) == ([], "to do\nall of it\n")
