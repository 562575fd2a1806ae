"""What the Heatmap tab offers for some results, and the plot that the user's choices come to."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from workbench.model.columns import KIND
from workbench.model.reading import BASELINE
from workbench.plots.axes import TITLES, axis_order, kernel_axes, problem_axes, values_on
from workbench.plots.heatmaps import METRICS, MOST_FACETS, default_axes, metrics_of
from workbench.plots.opening import view_of
from workbench.widgets.state.basics import Call, Choices, Menu, Option, menu
from workbench.widgets.state.sources import Part

ANY = Option("any", ["any"])
"""The entry of a filter that keeps every row. No knob can have its value."""
FILTER = "filter:"
"""A filter's choice is named by this and its column."""

_OF_M = {"M", "M_range", "tokens"}
_LABELS = TITLES | {"shape": "shape", "layer": "layer (N x K)", "tile": "tile"}
_LABELS |= {"M_range": "M, in ranges", "N_range": "N, in ranges"}


@dataclass(frozen=True)
class HeatmapView:
    menus: dict[str, Menu]
    """`value`, `y`, `x` and `by`, after `shape` or `layer` if the axes leave that to be chosen."""
    filters: dict[str, Menu]
    call: Call

    @property
    def active_filters(self) -> int:
        return sum(each.value != ANY.value for each in self.filters.values())


@dataclass(frozen=True)
class _Offers:
    opening: dict[str, Any]
    metrics: list[Option]
    values: dict[str, list[Any]]
    """Each axis's values, in order."""
    of_problems: list[str]
    of_kernels: list[str]

    def axes(self, *taken: str, most: int | None = None) -> list[Option]:
        """The axes that vary, and those of the opening view."""
        usual = () if most else (self.opening["x"], self.opening["y"])
        return [
            Option(_LABELS.get(axis, axis), axis, "Problem" if axis in self.of_problems else "Kernel")
            for axis in (*self.of_kernels, *self.of_problems)
            if axis not in taken and (axis in usual or 1 < len(self.values[axis]) <= (most or 10**9))
        ]


def heatmap_view(part: Part, choices: Choices) -> HeatmapView:
    offers = _offers(part)
    opening = offers.opening
    y = menu("y", offers.axes(), choices.get("y"), opening["y"])
    x = menu("x", offers.axes(y.value), choices.get("x"), opening["x"], opening["y"])
    by = menu(
        "by", [Option("nothing", None), *offers.axes(x.value, y.value, most=MOST_FACETS)], choices.get("by")
    )
    axes = {x.value, y.value, by.value}
    sizes = axes & set(offers.of_problems)

    scope = {}
    if not sizes:
        scope["shape"] = menu("shape", offers.values["shape"], choices.get("shape"), first_shape(part))
    elif sizes <= _OF_M and len(offers.values.get("layer", ())) > 1:
        layer_of_shape = first_shape(part).partition("x")[2]
        preferred = choices.get("layer"), opening.get("layer"), layer_of_shape
        scope["layer"] = menu("layer", offers.values["layer"], *preferred)
    names = list(offers.of_kernels)
    if "shape" not in {*axes, *scope}:
        names += ["M", "N", "K", *KIND] if "layer" not in {*axes, *scope} else ["M"]
    filters = {
        # A heatmap refuses to merge problems of different kinds, so such a filter always has a value.
        name: menu(
            FILTER + name, [ANY] * (name not in KIND) + offers.values[name], choices.get(FILTER + name)
        )
        for name in names
        if name not in (*axes, "tile") and len(offers.values[name]) > 1
    }
    value = menu("value", offers.metrics, choices.get("value"), opening["value"])
    options = {"x": x.value, "y": y.value, "value": value.value}
    options |= {name: each.value for name, each in (scope | filters).items() if each.value != ANY.value}
    shown = part.variable(part.rows)
    call = (
        Call("plots.small_multiples", shown, by.value, **options)
        if by.value
        else Call("plots.heatmap", shown, **options)
    )
    return HeatmapView(scope | {"value": value, "y": y, "x": x, "by": by}, filters, call)


def first_shape(part: Part) -> str:
    """The shape to show until the user chooses one."""
    if shape := _offers(part).opening.get("shape"):
        return shape
    tflops = part.rows["tflops"]
    return part.rows["shape"].iloc[tflops.argmax() if tflops.notna().any() else 0]


@lru_cache(maxsize=2)
def _offers(part: Part) -> _Offers:
    rows = part.rows
    values = {}
    for axis in default_axes(rows):
        found = values_on(rows, axis).dropna().unique().tolist()
        values[axis] = sorted((v for v in found if (axis, v) != ("family", BASELINE)), key=axis_order)
    names = [name for name in metrics_of(rows) if name != "speedup" or part.has_vendor]
    opening = view_of(rows)
    metrics = [Option(METRICS[name].label, name) for name in names or [opening["value"]]]
    return _Offers(opening, metrics, values, problem_axes(rows), kernel_axes(rows))
