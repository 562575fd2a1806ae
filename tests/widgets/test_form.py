"""What the form shows is what runs."""

import json
import os

import pytest

from tests.widgets.driver import Driver
from workbench.families import registry
from workbench.model.errors import ToolchainError

LISTED = """
    DEVICE = "cpu"
    SPACE = [{"tile_m": 32, "tile_n": 32}, {"tile_m": 64, "tile_n": 64}, {"tile_m": 128, "tile_n": 32}]
    def gemm(a, b, out, **config):
        out[...] = a @ b.T
"""
MODEL = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 512}
MODEL |= {
    "num_hidden_layers": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def tiles(panel):
    return sorted((config["tile_m"], config["tile_n"]) for config in panel.planned)


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))


def test_ticks_only_narrow_a_list_and_an_edit_of_the_file_is_noticed(write, db):
    panel = Driver(family=(kernel := write("k.py", LISTED)), problems="8x8x8", db=db)
    panel.tick("tile_m", 64, False)
    assert tiles(panel) == [(32, 32), (128, 32)]

    rewrite(kernel, "def gemm", "def gemm oops")
    panel.settle()
    assert "k.py: SyntaxError" in panel.text("form")
    rewrite(kernel, "def gemm oops", "SPACE += [{'tile_m': 16, 'tile_n': 32}]\ndef gemm")
    panel.settle()
    assert "3 kernels + vendor on 1 shape 4 cells to measure" in panel.text("form")
    assert tiles(panel) == [(16, 32), (32, 32), (128, 32)]


def test_a_grid_runs_every_combination_and_needs_a_tick_for_each_knob(db):
    panel = Driver(family="cpu", problems="8x8x8", db=db)
    panel.tick("tile_m", 24, True)
    assert {m for m, _ in tiles(panel)} == {24, 48, 96, 192}
    for pipeline in ("pack_ab", "pack_b"):
        panel.tick("pipeline", pipeline, False)
    assert "Tick at least one value of pipeline" in panel.text("form")
    panel.do("reset_ticks")
    assert len(panel.planned) == 36


def test_the_form_shows_a_sweep_file_and_saves_all_that_it_shows(db):
    panel, text = Driver(family="cpu", problems="8x8x8", db=db), '{"tile_m": [48, 50, 96], "micro_n": 16}'
    panel.upload("sweep", "s.json", text)
    chips = next(row.chips for row in panel.state.preview().space.rows if row.name == "tile_m")
    assert [chip.value for chip in chips if chip.ticked] == [48, 50, 96]
    panel.choose(tab="plan")
    assert "tile_m must be a multiple of micro_m" in panel.text()

    whole = panel.planned
    panel.tick("tile_m", 96, False)
    panel.upload("sweep", "s.json", text)
    assert panel.planned == whole

    panel.edit(limit="3")
    sampled = panel.planned
    panel.upload("sweep", "saved.json", panel.download("sweep").read())
    assert (set(panel.planned), len(sampled), panel.state.form.limit) == (set(sampled), 3, "")


@pytest.mark.parametrize("family", ["ck_tile", "ck_tile_mx"])
def test_both_ck_families_are_planned_with_no_toolchain(family, db, monkeypatch):
    def absent(self, arch):
        raise ToolchainError("install ROCm")

    monkeypatch.setattr(type(registry.builtin_family(family)), "compiler", absent)
    panel = Driver(db=db, problems="1024x1024x1024")
    panel.edit(device="gfx950", family=family)
    before = panel.planned
    panel.tick("tile_n", before[0]["tile_n"], False)
    assert panel.planned == [config for config in before if config["tile_n"] != before[0]["tile_n"]]

    panel.upload("sweep", "s.json", json.dumps({"tile_m": [128, 100], "tile_n": 128, "tile_k": [128, 32]}))
    panel.choose(tab="plan")
    assert all(words in panel.text() for words in ("to compile", "rejected", "toolchain: install ROCm"))
    panel.finish("run")
    assert "The sweep did not start: install ROCm" in panel.text("bar")


def test_only_what_an_architecture_has_is_offered(db):
    panel = Driver(db=db)
    panel.edit(device="sm_90")
    assert panel.state.preview().menus["family"].labels == ["hopper", "triton", "your kernel file"]
    panel.edit(device="gfx942", family="triton")
    knobs = [row.name for row in panel.state.preview().space.rows]
    assert ("kpack" in knobs, "tma" in knobs) == (True, False)


def test_a_models_shapes_are_listed_with_their_own_types(db):
    panel = Driver(db=db)
    panel.edit(device="sm_90", tokens="16", tp="2")
    panel.upload("shapes", "config.json", json.dumps(MODEL))
    assert "gate_up 16 1024 256 fp8_block" in panel.text()
    panel.edit(dtype="bf16")
    assert "The datatype bf16 replaces the fp8_block of 4 shapes" in panel.text()


def test_ep_makes_a_models_experts_grouped(db):
    panel, experts = Driver(db=db), {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    panel.edit(device="sm_90", tokens="16")
    panel.upload("shapes", "config.json", json.dumps(MODEL | experts))
    assert "grouped GEMMs, which an EP of 1 gives" in panel.text()
    panel.edit(ep="2")
    assert {problem.experts for problem in panel.state.preview().plan.problems} == {1, 4}
    assert "ep=2" in panel.state.preview().code


def test_ticks_and_a_sweep_file_stay_with_their_family_when_the_device_changes(db):
    panel = Driver(db=db, problems="256x256x256")
    panel.edit(device="gfx950", family="triton")
    panel.tick("tile_m", 64, False)
    panel.edit(device="gfx942")
    assert 64 not in {config["tile_m"] for config in panel.planned}
    panel.upload("sweep", "s.json", '{"kpack": 2}')
    panel.tick("tile_m", 48, False)
    panel.edit(device="cpu")
    assert len(panel.planned) == 36


def test_only_a_knob_with_many_values_is_folded(db):
    panel = Driver(db=db, problems="1024x1024x1024")
    panel.edit(device="gfx1250", family="ck_tile_mx", sweep=":custom")
    rows = panel.page.form["html"].split('class="gw-knob" data-key="')[1:]
    assert [row.partition('"')[0] for row in rows if "gw-more" in row] == ["cluster_dim"]


def test_a_grouped_sweep_takes_the_grouped_preset(db):
    panel = Driver(db=db, problems="64x256x256")
    panel.edit(device="sm_90", experts="8", experts_per_token="2")
    ticked = {
        chip.value for row in panel.state.preview().space.rows if row.name == "tile_m" for chip in row.chips
    }
    assert ticked == {config["tile_m"] for config in panel.planned}
    assert "experts=8" in panel.state.preview().code


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"typed": "100,4096,4096"}, "on 1 shape"),
        ({"typed": "100,256,256\n\n64 64 64\n8x8x8, 9x9x9\n"}, "on 4 shapes"),
        ({"typed": "M,N,K\n100,256,256\n64,64,64"}, "on 2 shapes"),
        ({"device": "sm_90", "refine": "1"}, "this sweep only compiles"),
        ({"limit": "3", "experts": "4"}, "Options: 4 experts, at most 3"),
        ({"typed": "0x1x1"}, "M must be a whole number"),
        ({"shapes": ":grid", "grid_m": "64:256:64", "grid_n": "8"}, "on 4 shapes"),
        ({"shapes": ":grid", "grid_m": "256:64:64"}, "ends before it starts"),
        ({"limit": "some"}, "At most cannot be 'some'"),
        ({"kernel_file": "<b>gone</b>.py"}, "There is no kernel file <b>gone</b>.py"),
    ],
)
def test_what_is_typed_is_read_or_refused_with_its_cause(fields, said, db):
    panel = Driver(family="cpu", problems="8x8x8", db=db)
    panel.edit(**fields)
    assert said in panel.text("form")


def test_the_form_survives_a_restart_unless_the_arguments_change(db):
    panel = Driver(family="cpu", problems="8x8x8", db=db)
    panel.edit(limit="2", typed="9x9x9")
    panel.tick("tile_m", 48, False)
    assert Driver.restarted(db=db).state.form == panel.state.form
    assert Driver.restarted(family="cpu", problems="8x8x8", db=db).state.form == panel.state.form
    assert Driver.restarted(family="cpu", problems="7x7x7", db=db).state.form.typed == "7x7x7"


def test_a_file_that_is_no_store_is_named_and_the_recordings_still_show(write):
    panel = Driver(family="cpu", problems="8x8x8", db=write("notes.txt", "not a database " * 99))
    assert all("is not a result store" in panel.text(region) for region in ("form", "view"))
    assert "Recorded" in panel.text()


def test_a_large_upload_comes_in_pieces_and_a_huge_one_is_refused_with_the_limit(db):
    panel, content = Driver(family="cpu", db=db), b"M,N,K,note\n" + b"8,16,24,%s\n" % (b"x" * 90_000) * 140
    for offset in range(0, len(content), piece := 10**6):
        about = {"file": "big.csv", "size": len(content), "offset": offset}
        more = offset + piece < len(content)
        panel.do("upload", "shapes", buffers=[content[offset : offset + piece]], more=more, **about)
    assert "8 16 24 fp32 rcr 140" in panel.text()
    panel.do("upload", "shapes", file="huge.csv", size=10**9, offset=0)
    assert "an upload can have 256 MB; give its path instead" in panel.text("bar")


def test_4_bit_weights_can_be_chosen_with_either_output_type(db):
    panel = Driver(family="cpu", problems="8x8x128", db=db)
    panel.edit(dtype="w4a16_int4_g64_zp", out_dtype="fp16")
    (problem,) = panel.state.preview().planned()[0].problems
    assert (problem.dtype, problem.spec.a.element) == ("w4a16_int4_g64_zp", "fp16")
