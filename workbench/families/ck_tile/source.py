"""The HIP source of one instance."""

import re
from string import Template

from workbench.families.ck_tile.tiling import Tiling
from workbench.model.architecture import Architecture
from workbench.model.config import Config
from workbench.model.problem import D_OPERANDS, Signature
from workbench.toolchains.sources import Sources

PIPELINES = {
    "mem": "GemmPipelineAgBgCrMem",
    "compv3": "GemmPipelineAgBgCrCompV3",
    "compv4": "GemmPipelineAgBgCrCompV4",
}
SCHEDULERS = {"intrawave": "Intrawave", "interwave": "Interwave"}
EPILOGUES = {"cshuffle": True, "default": False}
"""Whether each passes the sums through LDS, to store whole vectors."""
SCALED = ("fp8", "int8")

_TYPES = {"fp16": "ck::half_t", "bf16": "ck::bf16_t", "fp8": "ck::fp8_t", "int8": "ck::int8_t"}
_ORDERS = {"r": "RowMajor", "c": "ColumnMajor"}


def generate(sources: Sources, name: str, config: Config, arch: Architecture, signature: Signature) -> str:
    """One file that needs only CK's headers. A word that is in none of the tables never gets into it."""
    switches = {operand: operand in signature.d_operands for operand in D_OPERANDS} | {
        "double_lds": config["pipeline"] == "compv4",
        "cshuffle": EPILOGUES[config["epilogue"]],
        "scaled": signature.dtype in SCALED,
    }
    numbers = {knob: value for knob, value in config.items() if isinstance(value, int)} | switches
    text = Template(sources.text("instance.hip.in")).substitute(
        {knob: str(value).lower() for knob, value in numbers.items()},
        name=name,
        arch=arch.name,
        ocp_fp8=int(arch.fp8 != "fnuz"),
        native_bf16=int(arch.name == "gfx950"),
        input=_TYPES[signature.dtype],
        accumulator="ck::int32_t" if signature.dtype == "int8" else "float",
        output=_TYPES[signature.out_dtype],
        layout_a=_ORDERS[signature.layout[0]],
        layout_b=_ORDERS[signature.layout[1]],
        threads=Tiling.of(config).threads(arch),
        store_vector=Tiling.of(config).store_vector(arch),
        pipeline=PIPELINES[config["pipeline"]],
        scheduler=SCHEDULERS[config["scheduler"]],
    )
    return re.sub(r'^#include "(.+)"$', lambda match: sources.text(match[1]), text, flags=re.MULTILINE)
