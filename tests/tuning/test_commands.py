import io
import shutil
from pathlib import Path

import pandas as pd
import pytest

import workbench
from tests.policies.synthetic_hopper import true_us
from workbench.sweeps.guided import guide
from workbench.sweeps.plan import plan_sweep
from workbench.sweeps.target import choose_target

A, B, C = (16, 64, 64), (512, 64, 64), (64, 128, 128)


def test_fit_pick_score_and_export(cli, plant):
    plant(
        {A: {"a": 1, "b": 2, "vendor": 3}, B: {"a": 2, "b": 1, "vendor": 3}, C: {"a": 1, "b": 2, "vendor": 3}}
    )
    status, out, _ = cli("fit --kind table -o p.json")
    assert (status, "Held-out efficiency" in out) == (0, True)
    assert cli("pick p.json 512 64 64") == (0, "b\n", "the table has this shape\n")
    assert cli("pick p.json 512 64 64 --arch gfx942")[2].startswith("warning: p.json was fitted on Made up")
    status, out, _ = cli("score p.json --baseline vendor --format csv")
    assert (status, pd.read_csv(io.StringIO(out))["speedup"].tolist()) == (0, [3, 3, 3])
    assert (cli("score vendor --baseline p.json")[0], cli("score vendor")[0]) == (1, 0)
    assert cli("export p.json --format cpp -o out/p.hpp")[:2] == (0, "out/p.hpp\n")
    assert "128x128x32" in cli("pick gfx1151 768 768 768")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit -o rule.py", "exists"),
        ("fit -o p.json --db none.db", "no result store"),
        ("fit -o p.json --kind forest", "unknown kind"),
        ("fit -o p.json --dtype fp16", "accepted: bf16"),
        ("fit -o p.json --family hopper", "unknown family"),
        ("fit -o p.json --run first", "run cannot be"),
        ("fit -o p.json --run 9", "unknown run"),
        ("fit -o p.json --margin nan", "margin"),
        ("fit -o p.json --problems 1x2x3", "none of these"),
        ("fit -o p.json --family wrong", "nothing to fit"),
        ("pick gfx1151 0 8 8", "M must be"),
        ("pick gfx1151 8 8", "M N K"),
        ("pick gfx1151@x 8 8 8", "CU count"),
        ("pick gfx9 8 8 8", "no policy"),
        ("pick rule.py:other 8 8 8", "no function"),
        ("pick other.json 8 8 8", "neither"),
        ("pick results.db 8 8 8", "not a text file"),
        ("pick . 8 8 8", "no configs of vLLM"),
        ("score vendor --format pdf", "unknown format"),
        ("score gfx1100 --confirm --db none.db --family cpu", "needs shapes"),
        ("score gfx1100 --confirm --family cpu --cu-count 999", "does not have 999 CUs"),
        ("score vendor --confirm", "not at hand"),
        ("export gfx1151 -o x.json", "only a fitted policy"),
        ("sweep --family cpu --problems 8x8x8 --top-k 2", "needs a model"),
        ("sweep --family cpu --problems 8x8x8 --top-k 2 --policy gfx1100", "kind model"),
        ("sweep --family cpu --problems 8x8x8 --policy gfx1100", "top_k"),
    ],
)
def test_bad_input_is_one_line(cli, plant, write, line, cause):
    plant({A: {"a": 1, "vendor": 3}})
    plant({A: {"w": "zero"}}, family="wrong")
    write("rule.py", "def choose(m, n, k): return None")
    write("other.json", "{}")
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert not Path("p.json").exists()


def test_a_guided_plan_holds_the_models_first_legal_kernels(fitted, db):
    shapes = [(40, 2304, 5632), (3000, 4608, 3328)]
    full = plan_sweep(shapes, None, choose_target("hopper", "sm_90", compile_only=True))
    plan = guide(full, 8, fitted("model"), db, "burst")
    assert plan.kernel_count <= 16
    for problem, shape in zip(plan.problems, shapes, strict=True):
        kept, every = (
            [true_us(k.config, *shape) for k, illegal in p.cells(problem) if not illegal]
            for p in (plan, full)
        )
        assert len(kept) == 8
        assert min(kept) <= sorted(every)[len(every) // 10]


def test_a_guided_sweep_fits_on_the_store_and_spends_no_place_on_a_refused_kernel(tiled, db):
    shutil.copy(tiled[1], db)
    results = workbench.sweep("192x64x96,160x64x96", family=tiled[0], db=db, top_k=1, progress=False)
    own = results.df[results.df["family"] != "vendor"]
    assert (len(results), set(results.df["status"])) == (4, {"ok"})
    assert own[["M", "tile_m", "tile_n"]].to_numpy().tolist() == [[160, 32, 32], [192, 64, 32]]
