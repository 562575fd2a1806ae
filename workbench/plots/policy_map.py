"""The selection map: which tile a policy picks where."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench.model.errors import InputError, counted
from workbench.model.problem import DIMS, Problem, as_row
from workbench.plots.regions import regions
from workbench.plots.style import figure, plain
from workbench.results.labels import shape_labels

_MOST_SIZES, _MOST_LAYERS = 14, 22
_WIDTH = 780
_CONFIG_SIZES = [2**power for power in range(13)]
"""The values of M, or of tokens, over which another tool's configs are drawn."""
_ANY_HIDDEN_SIZE = 2**16
"""An MoE config serves any hidden size. This one divides by every tile, and is no layer's width."""


def selection_map(policy: Any, problems: Any = None) -> go.Figure:
    """The tiles that a policy picks, as labelled regions over M and the layers. It needs no results.

    Every M is paired with every layer, so the map is full, and most of it may never have been measured.
    `pick_map` shows the held-out picks on measured shapes instead.

    Args:
        policy: What `fit_policy` or `load_policy` gave.
        problems: Anything that `load_problems` takes, for its values of M and its layers. By default the
            shapes that the policy was fitted on, or the layers that configs of vLLM or AITER name. Any other
            rule needs them.
    """
    if not hasattr(policy, "picks"):
        raise InputError(
            f"this plot takes a policy, from fit_policy or load_policy, not a {type(policy).__name__}"
        )
    if hasattr(policy, "policies"):
        raise InputError("a map is of one kind of GEMM: give one of the entries of policy.policies")
    fitted = getattr(policy, "shapes", ())
    if problems is None and getattr(policy, "moe_layers", None):
        return _moe_map(policy)
    if problems is None:
        named = getattr(policy, "dense_layers", ())
        shapes = list(fitted) or [(m, n, k, 1, 1) for m in _CONFIG_SIZES for n, k in named]
    else:
        sizes = policy.picks(problems).reindex(columns=policy.scope.dims if fitted else DIMS, fill_value=1)
        shapes = [tuple(row) for row in sizes.to_numpy().tolist()]
    if not shapes:
        raise InputError(f"{policy.name} was not fitted on any shapes, so give the problems to draw it over")
    every_m, layers = {shape[0] for shape in shapes}, {shape[1:] for shape in shapes}
    grid = [(m, *layer) for m in _spread(every_m, _MOST_SIZES) for layer in _spread(layers, _MOST_LAYERS)]
    if fitted:
        asked = [policy.scope.problem(shape) for shape in grid if policy.scope.has_shape(shape)]
    else:
        asked = [Problem(m, n, k, batch=batch, experts=experts) for m, n, k, batch, experts in grid]
    if not asked:
        raise InputError(f"{policy.name} covers only {policy.scope.what}, and none of these problems")

    picks = _picks(policy, asked)
    hover = shape_labels(picks) + "<br>" + picks["kernel"].map(plain)
    traces, layout, _ = regions(picks.assign(hover=hover), _WIDTH)
    remarks = [str(policy.scope)] if fitted else []
    remarks += [_untimed(picks), *_left_out(every_m, _MOST_SIZES, "values of M")]
    remarks += _left_out(layers, _MOST_LAYERS, "layers")
    return figure(traces, _title(policy), ". ".join(remarks), **layout)


def _moe_map(policy: Any) -> go.Figure:
    """The map of vLLM's mixture-of-experts configs, which go by tokens and by their files' E and N."""
    layers = set(policy.moe_layers)
    grid = [(tokens, layer) for tokens in _CONFIG_SIZES for layer in _spread(layers, _MOST_LAYERS)]
    picks = _picks(policy, [Problem(m, _ANY_HIDDEN_SIZE, at.width, experts=at.experts) for m, at in grid])
    picks["layer_name"] = [str(layer) for _, layer in grid]
    hover = picks["layer_name"] + ", tokens=" + picks["M"].astype(str) + "<br>" + picks["kernel"].map(plain)
    traces, layout, _ = regions(picks.assign(hover=hover), _WIDTH)
    layout["xaxis"]["title"]["text"], layout["yaxis"]["title"]["text"] = "Tokens", "Layer"
    remarks = [_untimed(picks), *_left_out(layers, _MOST_LAYERS, "layers")]
    return figure(traces, _title(policy), ". ".join(remarks), **layout)


def _picks(policy: Any, problems: list[Problem]) -> pd.DataFrame:
    return pd.DataFrame(map(as_row, problems)).join(policy.picks(problems)[["kernel", "tile"]])


def _title(policy: Any) -> str:
    return f"The tiles that {policy.name} picks (tile_m x tile_n)"


def _untimed(picks: pd.DataFrame) -> str:
    return f"{counted(picks['kernel'].nunique(), 'kernel')}, picked and not timed"


def _left_out(values: set[Any], most: int, what: str) -> list[str]:
    return [f"{most} of its {len(values):,} {what}"] * (len(values) > most)


def _spread(values: set[Any], most: int) -> list[Any]:
    """At most so many of the values, evenly from the smallest to the largest."""
    ordered, count = sorted(values), min(most, len(values))
    return [ordered[round(place * (len(ordered) - 1) / max(1, count - 1))] for place in range(count)]
