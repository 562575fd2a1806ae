import importlib.util
import os
import random
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

import workbench
from workbench.cli.main import run
from workbench.model.config import Config
from workbench.model.reading import Reading, Stage, Status
from workbench.results.store import DeviceKey, KernelKey, Row, Store

TILED = """
    import os, time
    import numpy as np

    DEVICE = "cpu"
    SPACE = {"BM": [32, 64], "BN": [32, 64]}
    ALIASES = {"tile_m": "BM", "tile_n": "BN"}
    assert os.getpid() != int(os.environ["POLICY_TEST_PID"]), "imported outside a worker"

    def reject(problem, *, BM, BN):
        return "M is ragged" if problem.M % BM else "K is short" if problem.K < BN else None

    def gemm(a, b, out, *, BM, BN):
        np.matmul(a, b.T, out=out)
        time.sleep(0.002 * ((BM == 32) + (BN == 64)))
"""


@pytest.fixture(scope="session")
def synthetic():
    spec = importlib.util.spec_from_file_location(
        "synthetic_hopper", Path(__file__).with_name("synthetic_hopper.py")
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def synthetic_db(synthetic, tmp_path_factory):
    """A quarter of the preset's kernels on 72 shapes."""
    path = tmp_path_factory.mktemp("synthetic") / "synthetic.db"
    return synthetic.write_store(
        path, synthetic.shapes(12, 6), lambda _, config: synthetic.quirk("kept", config.key) > 0.6
    )


@pytest.fixture(scope="session")
def fitted(synthetic_db):
    return {
        kind: workbench.fit_policy(synthetic_db, kind, max_leaves=24, vendor=kind == "table")
        for kind in ("table", "tree", "model")
    }


@pytest.fixture(scope="session")
def tiled(tmp_path_factory, _private_folders):
    """A kernel file, and a real sweep of it. It sleeps least with tiles of 64 x 32."""

    folder = tmp_path_factory.mktemp("tiled")
    (folder / "tiled.py").write_text(textwrap.dedent(TILED))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POLICY_TEST_PID", str(os.getpid()))
        shapes = "64x64x64,96x64x64,128x128x64,32x128x64"
        workbench.sweep(shapes, family=folder / "tiled.py", db=folder / "tiled.db", progress=False)
        yield folder / "tiled.py", folder / "tiled.db"


@pytest.fixture
def plant(db):
    """Stores made-up readings, as {shape: {knobs or "vendor": microseconds or a status}}, as one more run.

    A time can come in a pair with its own stage.
    """

    def plant(
        cells, dtype="bf16", device="Made up", family="made_up", stage=Stage.SCREENING, weights=(), source="1"
    ):
        problems = [workbench.Problem(*shape, dtype, weight=dict(weights).get(shape, 1)) for shape in cells]
        rows = []
        for problem, results in zip(problems, cells.values(), strict=True):
            for knobs, result in results.items():
                config = (
                    Config()
                    if knobs == "vendor"
                    else Config(dict(knobs) if isinstance(knobs, tuple) else {"variant": knobs})
                )
                key = KernelKey("vendor" if knobs == "vendor" else family, config.key, source, "cc 1")
                result, its_stage = result if isinstance(result, tuple) else (result, stage)
                reading = (
                    Reading(Status(result), "planted")
                    if isinstance(result, str)
                    else Reading(Status.OK, stage=its_stage, samples_us=(result,) * 3)
                )
                name = knobs if isinstance(knobs, str) else "x".join(map(str, config.values()))
                rows.append(Row(problem, key, name, {}, reading))
        with closing(Store(db)) as store:
            number = store.begin_run(
                problems, "burst", 7, len(rows), [], {"device": device, "problems": len(problems)}
            )
            store.append(number, DeviceKey(device, "sm_90", 132, "1.0"), rows)
            store.end_run(number, "complete", 0)
        return db

    return plant


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch, db):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMM_WORKBENCH_DB", str(db))
    return lambda line: (run(line.split()), *capfd.readouterr())


@pytest.fixture
def random_shapes():
    """Round sizes, ragged ones, those around a tile's edge, and huge ones."""

    def shapes(count, near=()):
        rng = random.Random(5)

        def size():
            round_size = rng.choice([8, 64, 128]) * rng.randint(1, 200)
            sizes = [round_size] * 5 + [
                round_size + 1,
                rng.randint(1, 300),
                2 ** rng.randint(0, 15),
                rng.randint(1, 2**31 - 1),
            ]
            return rng.choice(sizes)

        drawn = [(size(), size(), size()) for _ in range(count)]
        return [
            *near,
            *((m, *rng.choice(near)[1:]) if near and rng.random() < 0.3 else (m, n, k) for m, n, k in drawn),
        ]

    return shapes
