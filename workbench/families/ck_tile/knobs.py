"""The knobs and kernel names of CK's Tile Engine, whose sweep files both CK families read unchanged."""

from collections.abc import Iterable, Mapping

from workbench.families.ck_tile.tiling import Shape, Tiling, spelled
from workbench.model.config import Config, Knob, KnobValue

Values = Mapping[str, tuple[KnobValue, ...]]

# In the Tile Engine's order, so that an expansion lists kernels as it does.
_HELP = {
    **{f"tile_{dim}": f"A workgroup's tile along {dim.upper()}" for dim in "mnk"},
    **{f"warp_{dim}": f"A workgroup's warps along {dim.upper()}" for dim in "mnk"},
    **{f"warp_tile_{dim}": f"What a warp multiplies in one step, along {dim.upper()}" for dim in "mnk"},
    "pipeline": "How loads overlap with matrix instructions",
    "epilogue": "How the sums reach memory",
    "scheduler": "Whether loads are hidden within a wave, or by other waves",
    **{f"pad_{dim}": f"Mask a partial tile along {dim.upper()}" for dim in "mnk"},
    "persistent": "Launch only as many workgroups as fit, each taking several tiles",
    "k_block_per_cu": "The occupancy that the compiler has to leave registers for",
    "split_k": "How many workgroups share one tile's K, adding into the output atomically",
}
_SWITCHES = ("pad_m", "pad_n", "pad_k", "persistent")
_DEFAULTS: Values = dict.fromkeys(_SWITCHES, (False,)) | {"scheduler": ("intrawave",), "k_block_per_cu": (1,)}
_CHOICES: Values = dict.fromkeys(_SWITCHES, (False, True)) | {"k_block_per_cu": (1, 2)}


def tile_engine_knobs(defaults: Values, choices: Values) -> tuple[Knob, ...]:
    defaults, choices = {**_DEFAULTS, **defaults}, {**_CHOICES, **choices}
    return tuple(
        Knob(name, defaults[name], choices.get(name, ()), text)
        for name, text in _HELP.items()
        if name in defaults
    )


def shape_values(prefix: str, shapes: Iterable[Shape]) -> dict[str, tuple[KnobValue, ...]]:
    """Values of the three knobs that start with `prefix`, whose product includes `shapes`."""
    sizes = zip(*shapes, strict=True)
    return {f"{prefix}_{dim}": tuple(sorted(set(along))) for dim, along in zip("mnk", sizes, strict=True)}


def tile_engine_name(operation: str, dtype: str, layout: str, config: Config) -> str:
    traits = [str(config[knob]) for knob in ("pipeline", "epilogue", "scheduler", *_SWITCHES)]
    return "_".join([operation, dtype, layout, *traits, *map(spelled, Tiling.of(config))])


def name_suffix(config: Config) -> str:
    """Tells apart the configs that differ in a knob which the Tile Engine leaves out of its names."""
    labels = {"k_block_per_cu": "percu", "split_k": "splitk"}
    return "".join(f"_{label}{config[knob]}" for knob, label in labels.items() if config.get(knob, 1) != 1)
