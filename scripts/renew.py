"""Renews the recordings in `data/`, and the bundled policies that are fitted on them.

`record` sweeps on the GPU, and leaves a store for each name in a folder. Run it again to go on from there.
`pack` needs no GPU: it turns those stores into recordings, policies and benchmark rows.

    python scripts/renew.py record FOLDER h200-layers h200-dense
    python scripts/renew.py pack FOLDER/*.db
    python scripts/figures.py
"""

import argparse
import json
import lzma
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

import workbench
from workbench import InputError, Problem, WorkbenchError
from workbench.model.errors import unknown
from workbench.model.paths import bundled
from workbench.model.reading import BASELINE
from workbench.policies.fitted import FittedPolicy
from workbench.results.output import write_csv, write_files
from workbench.results.results import Results
from workbench.toolchains.devices import cpu_device, survey_gpus

sys.path.append(str(bundled("notebooks", "benchmarks")))
import bench_figures
import bench_peers

PICKS = Path("tests", "policies", "bundled_picks.csv")
_PICKED_SHAPES = [
    (3, 9728, 14336),
    (48, 2112, 7168),
    (200, 1536, 4608),
    (640, 4096, 2048),
    (1000, 2304, 8448),
    (6000, 12800, 7680),
]


@dataclass(frozen=True)
class Recording:
    """What a recording holds. Its name and those of its policies start with a card's, as in h200-dense."""

    suite: str
    dtypes: Mapping[str, str | None] = field(default_factory=lambda: {"bf16": None})
    """Each datatype, with the name of the policy that is fitted on it, if any is."""
    family: str = "hopper"
    layout: str = "rcr"
    seed: int = 0
    pick: str | None = None
    """The label of its rows in `vs_vendor.csv`, if it has any there."""
    race: str | None = None
    """The race of `bench_peers` that the same sweep can serve as."""

    def problems(self, source: str | None = None) -> list[Problem]:
        return [
            problem
            for dtype in self.dtypes
            for problem in workbench.load_problems(
                source or self.suite,
                dtype=dtype,
                layout=self.layout,
                d_operands=["bias"] * (dtype in ("fp8", "int8")),
            )
        ]


def _a_policy_each(*dtypes: str) -> dict[str, str | None]:
    return {dtype: dtype.replace("_", "-") for dtype in dtypes}


RECORDINGS = {
    "dense": Recording("dense", pick="best", race="dense"),
    "repeat": Recording("dense", seed=1),
    "layers": Recording("layers", _a_policy_each("bf16")),
    "fp16": Recording("dense", _a_policy_each("fp16"), pick="best"),
    "rrr": Recording("dense", {"bf16": "bf16-rrr"}, layout="rrr", pick="best"),
    "triton": Recording("dense", family="triton", pick="triton"),
    "quantized": Recording("quantized", _a_policy_each("fp8", "int8", "mxfp4", "mxfp8"), pick="best"),
    "fp8-block": Recording("quantized", _a_policy_each("fp8_block"), family="triton", pick="best"),
    "fp8-block-hopper": Recording("block_fp8", {"fp8_block": "fp8-block-hopper"}, race="block_fp8"),
    "weight-only": Recording(
        "weight_only", _a_policy_each("w4a16_int4", "w4a16_mxfp4", "w4a16_nvfp4"), race="w4a16_int4"
    ),
    "moe": Recording("moe", {"bf16": "moe-bf16"}, race="moe-bf16"),
    "moe-fp8-block": Recording("moe", {"fp8_block": "moe-fp8-block"}, race="moe-fp8_block"),
    "moe-w4a16-mxfp4": Recording("moe", {"w4a16_mxfp4": "moe-w4a16-mxfp4"}, race="moe-w4a16_mxfp4"),
}


def parsed(name: str) -> tuple[str, Recording]:
    """The card that a recording's name starts with, and what it holds."""
    card, _, rest = name.partition("-")
    if rest not in RECORDINGS:
        raise unknown("recording", name, [f"CARD-{known}" for known in RECORDINGS])
    return card, RECORDINGS[rest]


def record(name: str, folder: Path, races: bool, problems: str | None = None, **options: Any) -> Results:
    """Sweeps into NAME.db in the folder. `problems` and the options of `sweep` are for a trial."""
    card, recording = parsed(name)
    _check_card(name, cpu_device().name if card == "cpu" else _first_gpu())
    shapes, opponents = recording.problems(problems), []
    if races and recording.race:
        race = bench_peers.RACES[recording.race].without_absent_peer()
        opponents = race.opponents()
        if race.peer == "deepgemm":
            bench_peers.warm_deep_gemm(shapes)
    families, db = [_family(name), *opponents], folder / f"{name}.db"
    return workbench.sweep(shapes, family=families, db=db, seed=recording.seed, **options)


def pack(store: Path, root: Path, races: bool) -> None:
    """Writes a store's recording, without the peers' readings, and its policies and rows under `root`."""
    name, data = store.stem, root / "data"
    (card, recording), swept = parsed(name), workbench.open_results(store)
    _check_card(name, bench_figures.device_of(swept))
    if (outcome := swept.runs["outcome"].iloc[-1]) != "complete":
        raise InputError(f"the last run of {store} is not complete, but {outcome}; record it again")
    unseen = {(problem.N, problem.K) for problem in workbench.load_problems("unseen")}
    dense = swept.df[swept.df["experts"] == 1]
    if seen := unseen & set(zip(dense["N"], dense["K"], strict=True)):
        raise InputError(f"{store} has the layer {min(seen)} of the suite unseen, which no policy may see")

    with tempfile.TemporaryDirectory() as scratch:
        packed, unpacked = Path(scratch, "packed"), Path(scratch, f"{name}.db")
        bench_figures.keep_recording(swept, packed, [_family(name), BASELINE])
        unpacked.write_bytes(lzma.decompress(packed.read_bytes()))
        kept = workbench.open_results(unpacked)
        policies = {
            f"{card}-{policy}": workbench.fit_policy(kept, "model", dtype=dtype)
            for dtype, policy in recording.dtypes.items()
            if policy
        }
        write_files({data / "recordings" / f"{name}.db.xz": packed.read_bytes()}, force=True)
    print(f"recorded:{name}", kept, sep="\n")
    hashes = {_family(name): kept.df.loc[kept.df["family"] != BASELINE, "source_hash"].iloc[0]}
    _note_sources(
        data, dict.fromkeys([f"recorded:{name}", *(f"bundled:{each}" for each in policies)], hashes)
    )
    for each, policy in policies.items():
        policy.export(data / "policies" / f"{each}.json", force=True)
        _pin_picks(root / PICKS, each, policy)
        print(f"bundled:{each}: held-out efficiency {policy.held_out}")
    if recording.pick:
        bench_figures.record(kept, data / "benchmarks" / "vs_vendor.csv", recording.pick)
    if races and recording.race:
        rows = bench_peers.peer_rows(swept.df, _family(name), recording.suite)
        bench_peers.record(rows, data / "benchmarks" / "vs_peers.csv")
        print(bench_peers.speedups(rows).round(3).to_string())


def _family(name: str) -> str:
    """The card "cpu" is for a trial with no GPU."""
    card, recording = parsed(name)
    return "cpu" if card == "cpu" else recording.family


def _first_gpu() -> str:
    return next((device.name for device in survey_gpus().devices), "a machine with no GPU")


def _check_card(name: str, device: str) -> None:
    if parsed(name)[0] not in device.lower():
        raise InputError(f"{name} is named after another card than {device}")


def _note_sources(data: Path, sources: Mapping[str, Mapping[str, str]]) -> None:
    path = data / "kernel_sources.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    lines = [f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in sorted({**known, **sources}.items())]
    write_files({path: "{\n" + ",\n".join(lines) + "\n}\n"}, force=True)


def _pin_picks(path: Path, name: str, policy: FittedPolicy) -> None:
    """Notes a few of the policy's picks, by which a test sees that later code still reads it alike."""
    experts = 64 if policy.scope.spec.grouped else 1
    problems = [Problem(*shape, experts=experts) for shape in _PICKED_SHAPES]
    rows = pd.DataFrame(
        [(name, each.M, each.N, each.K, experts, policy.pick(each).kernel) for each in problems],
        columns=["policy", "M", "N", "K", "experts", "kernel"],
    )
    if path.exists():
        rows = pd.concat([pd.read_csv(path).query("policy != @name"), rows])
    write_csv(rows.sort_values("policy", kind="stable"), path)


def main(arguments: Sequence[str]) -> int:
    """One name's failure does not stop the others, since time on a GPU may not come again."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    recorder, packer = steps.add_parser("record"), steps.add_parser("pack")
    recorder.add_argument("folder", type=Path)
    recorder.add_argument("names", nargs="+", help=f"a card and one of {', '.join(RECORDINGS)}")
    recorder.add_argument("--races", action="store_true", help="time the peers too, where there is a race")
    recorder.add_argument("--time-budget", type=float, help="seconds for all the names together")
    recorder.add_argument("--problems", help="for a trial: these in place of the suite")
    recorder.add_argument("--max-instances", type=int, help="for a trial: at most so many kernels")
    packer.add_argument("stores", nargs="+", type=Path)
    packer.add_argument("--races", action="store_true", help="write the races' rows in vs_peers.csv too")
    packer.add_argument("--root", type=Path, default=bundled(), help="for a trial: write under this folder")
    given, started, status = parser.parse_args(arguments), time.monotonic(), 0

    for each in given.names if given.step == "record" else given.stores:
        try:
            if given.step == "pack":
                pack(each, given.root, given.races)
                continue
            left_s = given.time_budget and given.time_budget - (time.monotonic() - started)
            if left_s is not None and left_s <= 0:
                raise InputError("the time budget is spent")
            options = {"max_instances": given.max_instances, "time_budget_s": left_s}
            results = record(each, given.folder, given.races, given.problems, **options)
            print(f"{each}, at {time.monotonic() - started:.0f} s:", results, sep="\n", flush=True)
            status |= not results.passed or results.runs["outcome"].item() != "complete"
        except WorkbenchError as error:
            print(f"{each}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
