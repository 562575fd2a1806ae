"""Draws a grid of picks as regions: neighbours that have one tile share a colour, a border and a label."""

import colorsys
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from workbench.model.reading import BASELINE
from workbench.plots.axes import axis_order, layer_labels
from workbench.plots.style import AXIS, CHARACTER_EM, HEIGHT, LEGEND_BELOW, plain

_INK, _VENDOR_FILL = "#1F2328", "#C4C4C4"
"""Every fill is light and opaque, so dark labels can be read on a light page and on a dark one."""
_AROUND_GRID, _ROW = 150, 12
_MOST_IN_LEGEND = 24

_Position = tuple[int, int]


def regions(picks: pd.DataFrame, width: float) -> tuple[list[go.Bar], dict[str, Any], pd.DataFrame]:
    """A trace for each tile, the layout, and `picks` with each one's `column` and `line` in the grid.

    `picks` has a problem's columns, `tile` and `hover`. The grid has M across and the layers down, and can
    count on `width` pixels. The legend lists the tiles that have a region too small for its label. A column
    `layer_name` replaces the layers' N x K.
    """
    layers = picks["layer_name"] if "layer_name" in picks else layer_labels(picks)
    xs, ys = sorted(set(picks["M"])), sorted(set(layers), key=axis_order)
    picks = picks.assign(
        column=picks["M"].map(xs.index), line=layers.map(ys.index), tile=picks["tile"].map(_without_depth)
    )
    tiles = dict(zip(zip(picks["column"], picks["line"], strict=True), picks["tile"], strict=True))
    height = max(HEIGHT, _AROUND_GRID + _ROW * len(ys))
    wide, high = width / len(xs), (height - _AROUND_GRID) / len(ys)

    labels, unlabelled = [], set()
    for region in _connected(tiles):
        tile, (left, bottom, across, down) = tiles[min(region)], _largest_rectangle(region)
        size = int(min(13, (across * wide - 2) / (CHARACTER_EM * len(tile)), down * high - 2))
        if size < 8:
            unlabelled.add(tile)
            continue
        place = {"x": left + (across - 1) / 2, "y": bottom + (down - 1) / 2, "showarrow": False}
        labels.append(place | {"text": plain(tile), "font": {"size": size, "color": _INK}})

    fills = _fills(sorted(set(picks["tile"]), key=axis_order))
    traces = [
        go.Bar(
            orientation="h",
            x=[1] * len(own := picks[picks["tile"] == tile]),
            y=own["line"].tolist(),
            base=(own["column"] - 0.5).tolist(),
            width=1,
            name=plain(tile),
            marker={"color": fill, "line": {"color": fill, "width": 0.6}},
            hovertext=own["hover"].tolist(),
            hoverinfo="text",
            showlegend=tile in unlabelled and len(unlabelled) <= _MOST_IN_LEGEND,
        )
        for tile, fill in fills.items()
    ]
    layout = {
        "xaxis": _axis("M", xs, 11 if wide > 36 else 9),
        "yaxis": _axis("N x K", ys, min(12, high - 2)),
        "annotations": labels,
        "shapes": [{"type": "path", "path": _borders(tiles), "line": {"color": _INK, "width": 0.8}}],
        "legend": LEGEND_BELOW | {"font": {"size": 10}},
        **{"barmode": "overlay", "hovermode": "closest", "showlegend": True, "height": height},
    }
    return traces, layout, picks


def _without_depth(tile: str) -> str:
    """Turns 128x256x64 into 128x256, since regions that differ only in tile_k would fray the map.

    A kernel from a vLLM config has its tile only in its name.
    """
    found = re.fullmatch(r"(\d+)x(\d+)x\d+", tile) or re.match(r"BLOCK_SIZE_M=(\d+)_BLOCK_SIZE_N=(\d+)", tile)
    return "x".join(found.groups()) if found else tile


def _fills(tiles: list[str]) -> dict[str, str]:
    """A colour for each tile. The hue follows tile_m, and the shade tile_n."""
    heights = list(dict.fromkeys(tile.partition("x")[0] for tile in tiles if tile != BASELINE))
    fills = {}
    for place, height in enumerate(heights):
        alike = [tile for tile in tiles if tile.partition("x")[0] == height]
        for shade, tile in enumerate(alike):
            hue, light = 0.7 - 0.64 * (place + 0.5) / len(heights), 0.9 - 0.3 * (shade + 0.5) / len(alike)
            fills[tile] = "#" + bytes(round(255 * c) for c in colorsys.hls_to_rgb(hue, light, 0.62)).hex()
    return {tile: fills.get(tile, _VENDOR_FILL) for tile in tiles}


def _connected(tiles: dict[_Position, str]) -> Iterator[set[_Position]]:
    """The sets of cells that have one tile and touch along their sides."""
    left = dict(tiles)
    while left:
        start, tile = left.popitem()
        found = [start]
        for x, y in found:
            for neighbour in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)):
                if left.get(neighbour) == tile:
                    del left[neighbour]
                    found.append(neighbour)
        yield set(found)


def _largest_rectangle(region: set[_Position]) -> tuple[int, int, int, int]:
    """The first column and line, the width and the height of the best place for a region's label."""
    options = []
    for x, y in sorted(region):
        across, down = 0, len(region)
        while (x + across, y) in region:
            down = next((up for up in range(down) if (x + across, y + up) not in region), down)
            across += 1
            options.append((x, y, across, down))
    return max(options, key=lambda box: (min(box[2], 2), box[2] * box[3]))  # A label needs width most.


def _borders(tiles: dict[_Position, str]) -> str:
    """An SVG path along every side of a cell whose neighbour has another tile, or is empty."""
    sides = set()
    for (x, y), tile in tiles.items():
        for step in (-1, 1):
            if tiles.get((x + step, y)) != tile:
                sides.add(f"M{x + step / 2},{y - 0.5}V{y + 0.5}")
            if tiles.get((x, y + step)) != tile:
                sides.add(f"M{x - 0.5},{y + step / 2}H{x + 0.5}")
    return "".join(sorted(sides))


def _axis(title: str, labels: list[Any], size: float) -> dict[str, Any]:
    ticks = {"tickvals": list(range(len(labels))), "ticktext": list(map(plain, labels))}
    bare = {"showgrid": False, "zeroline": False, "range": [-0.5, len(labels) - 0.5], "type": "linear"}
    return AXIS | ticks | bare | {"title": {"text": title, "standoff": 8}, "tickfont": {"size": size}}
