"""wgmma reads an operand in registers until it completes, and no compiler keeps a loop from overwriting it.

A kernel that does is right on most launches, so only its machine code shows the fault reliably.
"""

import re

import pytest

from workbench import Problem
from workbench.families.registry import builtin_family
from workbench.families.spaces import expand, parse_space
from workbench.model.architecture import architecture

pytest.importorskip("triton", reason="triton is not installed")

WITHOUT_RESULT = ("ST", "ISETP", "FSETP", "R2UR", "BAR", "UTMA")


def main_loops(listing):
    """The instructions of each loop in which a wgmma takes an operand from registers."""
    instructions, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.search(r"/\*[0-9a-f]{4}\*/\s+(?:@!?U?P\d+ )?(.*?) ?;", line):
            instructions.append(found[1])
            if (target := re.match(r"BRA.*(\.L_x_\d+)", found[1])) and target[1] in labels:
                body = instructions[labels[target[1]] :]
                if any(re.match(r"HGMMA\S* R\d+, R\d+,", each) for each in body):
                    yield body
                    labels.clear()  # The loops around it are no main loops.


def early_writes(loop):
    """The instructions that write a register which a wgmma may still be reading, over two iterations."""
    running, batch = [], set()
    for instruction in loop * 2:
        if operand := re.match(r"HGMMA\S* R\d+, R(\d+),", instruction):
            batch |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in instruction:  # It closes a group.
                running, batch = [*running, batch], set()
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", instruction):
            running = running[-int(wait[1]) :] if int(wait[1]) else []
        elif (write := re.match(r"(\S+) R(\d+)", instruction)) and not write[1].startswith(WITHOUT_RESULT):
            width = 4 if re.search(r"\.128|M88\.4", write[1]) else 1 + bool(re.search(r"\.64|WIDE", write[1]))
            if batch.union(*running) & set(range(int(write[2]), int(write[2]) + width)):
                yield instruction


@pytest.mark.parametrize(("still_running", "found"), [(0, []), (1, ["MOV R9, R2"])])
def test_a_write_before_the_wait_is_found(still_running, found):
    wgmma = "HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
    assert list(early_writes(["MOV R9, R2", wgmma, f"WARPGROUP.DEPBAR.LE gsb0, 0x{still_running}"])) == found


@pytest.mark.parametrize(
    ("name", "dtype", "knobs"),
    [
        ("triton", "w4a16_int4", {"pipeline": "plain", "tile_m": 256, "warps": 8, "stages": 3, "tma": True}),
        (
            "triton",
            "w4a16_nvfp4",
            {"pipeline": "splitk", "tile_m": 48, "warps": 8, "stages": 3, "split_k": 2},
        ),
        ("hopper", "w4a16_mxfp4", {"pipeline": "cooperative", "tile_m": 64, "split_k": 1}),
    ],
)
def test_decoding_never_overwrites_weights_that_are_being_multiplied(name, dtype, knobs):
    family, arch = builtin_family(name), architecture("sm_90")
    spec = family.spec(Problem(512, 1024, 1024, dtype))
    ((config, reason),) = expand(family, parse_space(knobs | {"tile_n": 128, "tile_k": 64}), arch, spec)
    assert reason is None
    loops = list(main_loops(family.disassemble(family.build(config, arch, spec))))
    assert loops
    assert [each for loop in loops for each in early_writes(loop)] == []
