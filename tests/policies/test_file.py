import csv
import json
import random
from pathlib import Path

import pytest

import workbench
from workbench.model.paths import bundled

SAMPLES = sorted(Path(__file__).with_name("released").glob("*.json"))
A, B, C = (16, 64, 64), (512, 64, 64), (64, 128, 128)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_released_files_keep_their_picks(path):
    """Each sample was written by the release that introduced its version. Never edit one."""
    with path.with_suffix(".csv").open() as file:
        rows = list(csv.DictReader(file))
    assert workbench.load_policy(path).picks(rows)["kernel"].tolist() == [row["kernel"] for row in rows]


def test_a_released_file_of_several_kinds_keeps_each_one():
    policy = workbench.load_policy(Path(__file__).with_name("released") / "v2-set.json")
    assert {part.scope.spec: part.selector.kind for part in policy.policies} == {
        workbench.Problem(8, 8, 32, dtype, **options).spec: kind
        for kind, dtype, options in [
            ("model", "bf16", {"experts": 4, "activation": "swiglu"}),
            ("table", "fp32", {"batch": 3}),
            ("tree", "bf16", {"activation": "gelu", "d_operands": ["bias"]}),
            ("table", "w4a16_int4_g32_zp", {"out_dtype": "fp16"}),
            ("tree", "w4a16_nvfp4", {"experts": 4}),
        ]
    }


@pytest.mark.parametrize("kind", ["table", "tree", "model"])
def test_a_damaged_file_is_refused_or_still_works(plant, kind, tmp_path):
    db = plant({s: {"a": 1 + s[0] / 100, "b": 2, "vendor": 3} for s in (A, B, C)})
    path, rng, refused = tmp_path / "policy.json", random.Random(0), 0
    text = workbench.fit_policy(db, kind).export(path)[0].read_text()
    for _ in range(90):
        node = data = json.loads(text)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.15:
                break
            node = node[key]
        node[key] = rng.choice([None, -7, 0, 10**30, "); import os #", [], {}, float("nan")])
        path.write_text(json.dumps(data))
        try:
            policy = workbench.load_policy(path)
        except workbench.InputError:
            refused += 1
            continue
        assert policy.pick(*A).kernel in str(policy) + str(data)
        policy.export(tmp_path / "again.json", force=True)
        compile(
            policy.export(tmp_path / "x.py", "python", problems=[A], force=True)[0].read_text(), "x", "exec"
        )
    assert refused > 30


@pytest.mark.parametrize(
    "path", [*SAMPLES, *sorted(bundled("data", "policies").glob("*.json"))], ids=lambda path: path.name
)
def test_a_stored_file_opens_whole(path, tmp_path):
    """Writing it again loses nothing. Only the version, and how the scope is spelt, may change."""
    policy, before = workbench.load_policy(path), json.loads(path.read_text())
    after = json.loads(policy.export(tmp_path / "again.json")[0].read_text())
    if before["version"] == 1:
        scope = before["scope"] | {"d_operands": tuple(before["scope"]["d_operands"])}
        assert {name: getattr(policy.scope, name) for name in scope} == scope
        assert workbench.load_policy(tmp_path / "again.json").scope == policy.scope
        before["scope"] = after["scope"]
    assert after == before | {"version": 2, "written_by": workbench.__version__}


@pytest.mark.parametrize(
    ("options", "spec"),
    [
        ({}, '{"dtype": "bf16"}'),
        (
            {"out_dtype": "fp32", "d_operands": "bias", "activation": "gelu"},
            '{"activation": "gelu", "d_operands": ["bias"], "dtype": "bf16", "out_dtype": "fp32"}',
        ),
    ],
)
def test_the_spec_is_sorted_and_has_no_defaults(plant, tmp_path, options, spec):
    (path,) = workbench.fit_policy(plant({A: {"k": 1}}, **options), "table").export(tmp_path / "policy.json")
    assert json.dumps(json.loads(path.read_text())["scope"]["spec"]) == spec


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 2', '"version": 3', "version 3, from a newer release; .* up to version 2, so upgrade"),
        ('"batched": true', '"batched": true, "sparse": true', "'sparse', which only a newer release"),
        ('"batched": true', '"batched": "no"', "'no' is no bool"),
        ('"batched": true', '"batched": false', "damaged policy: .* is no list of 3 sizes"),
    ],
)
def test_what_this_release_cannot_follow_is_refused(write, old, new, cause):
    text = Path(__file__).with_name("released").joinpath("v2-table.json").read_text()
    with pytest.raises(workbench.InputError, match=cause):
        workbench.load_policy(write("policy.json", text.replace(old, new)))
