"""Scores as plain text, Markdown and HTML. Each is made from the same blocks, and escapes all in them."""

import html
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from workbench.policies.candidate import shape_text

if TYPE_CHECKING:
    from workbench.policies.scores import Scores

Block: TypeAlias = str | list[str] | pd.DataFrame
"""A heading, a list or a table."""

_SHAPE = "Shape (M x N x K)"
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def text(scores: "Scores") -> str:
    def shown(block: Block) -> str:
        if not isinstance(block, pd.DataFrame):
            return _flat(block) if isinstance(block, str) else "\n".join(map(_flat, block))
        rows = [list(map(_flat, row)) for row in (block.columns, *block.to_numpy())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    return "\n\n".join(map(shown, _blocks(scores)))


def markdown(scores: "Scores") -> str:
    def safe(value: Any) -> str:
        return _MARKUP.sub(
            lambda found: {"<": "&lt;", ">": "&gt;", "&": "&amp;"}.get(found[0], "\\" + found[0]),
            _flat(value),
        )

    def shown(block: Block) -> str:
        if not isinstance(block, pd.DataFrame):
            return (
                f"### {safe(block)}"
                if isinstance(block, str)
                else "\n".join(f"- {safe(line)}" for line in block)
            )
        rows = ["| " + " | ".join(map(safe, row)) + " |" for row in (block.columns, *block.to_numpy())]
        return "\n".join([rows[0], "|" + "---|" * len(block.columns), *rows[1:]])

    return "\n\n".join(map(shown, _blocks(scores))) + "\n"


def html_text(scores: "Scores") -> str:
    def shown(block: Block) -> str:
        if isinstance(block, pd.DataFrame):
            with pd.option_context("display.max_colwidth", None):
                return (
                    f'<div style="max-height:30em;overflow:auto">{block.to_html(index=False, border=0)}</div>'
                )
        if isinstance(block, str):
            return f"<h4>{html.escape(block)}</h4>"
        return f"<ul>{''.join(f'<li>{html.escape(line)}</li>' for line in block)}</ul>"

    return "".join(map(shown, _blocks(scores)))


def _blocks(scores: "Scores") -> Iterator[Block]:
    for policy, rows in scores.df.groupby("policy", sort=False):
        yield f"{policy} against {scores.baseline}"
        summary = scores.summary[scores.summary["policy"] == policy]
        figures = {row.dtype: _figures(row) for row in summary.itertuples()}
        table = pd.DataFrame(figures).rename_axis("Geometric means").reset_index()
        yield table[(table[list(figures)] != "").any(axis=1)]
        if len(shown := rows[rows["changed"] | (rows["status"] != "ok")]):
            yield _shapes_table(shown)
        slower = scores.regressions[scores.regressions["policy"] == policy]
        listed = [f"{shape_text((r.M, r.N, r.K))} {r.dtype} {r.speedup:.3f}x" for r in slower.itertuples()]
        yield [f"Regressions: {', '.join(listed) or 'none among the measured picks'}"]
    yield "Setting"
    yield [*(f"{name}: {value}" for name, value in scores.setting.items()), *scores.notes]


def _figures(row: Any) -> dict[str, str]:
    def ratio(value: float) -> str:
        return "unknown" if pd.isna(value) else f"{value:.3f}x"

    def bounded(name: str) -> str:
        mean, low, high = (getattr(row, name + end) for end in ("", "_low", "_high"))
        return ratio(mean) + ("" if pd.isna(mean) else f" ({low:.3f} to {high:.3f})")

    efficiency = (
        f"{row.efficiency:.1%} (P10 {row.p10:.1%}, worst {row.worst:.1%})" if row.held_out else "unknown"
    )
    if row.held_out and row.held_out_missing:
        efficiency += f" on only {row.held_out} of {row.held_out + row.held_out_missing} shapes"
    return {
        "Held-out efficiency": efficiency,
        "Held-out shapes": f"{row.held_out} scored, {row.held_out_missing} missing",
        "Speedup, all shapes (95% interval)": bounded("speedup"),
        "Speedup, changed shapes": bounded("changed_speedup") if row.changed else "no pick changed",
        "Speedup, held-out picks": ratio(row.held_out_speedup) if row.fitted else "",
        "Speedup over the vendor": ratio(row.vendor_speedup),
        "Shapes": f"{row.shapes}: {row.changed} changed, {row.regressions} slower, {row.missing} missing",
    }


def _shapes_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Datatypes share a line where they share both tiles. Where a tile stays, names show the change."""
    lines: dict[tuple[Any, ...], dict[str, str]] = {}
    for row in rows.sort_values(["N", "K", "M"], kind="stable").itertuples():
        by_name = row.changed and row.tile == row.baseline_tile
        old, new = (row.baseline_kernel, row.kernel) if by_name else (row.baseline_tile, row.tile)
        result = f"{row.speedup:.3f}x" + " (slower)" * row.regression
        if pd.isna(row.speedup):
            result = row.status if row.status != "ok" else f"baseline {row.baseline_status}"
        lines.setdefault((shape_text((row.M, row.N, row.K)), old, new), {})[row.dtype] = result
    dtypes = list(rows["dtype"].unique())
    body = [[*key, *(results.get(dtype, "") for dtype in dtypes)] for key, results in lines.items()]
    return pd.DataFrame(body, columns=[_SHAPE, "Baseline tile", "New tile", *dtypes])


def _flat(value: Any) -> str:
    return "".join(character if character.isprintable() else " " for character in str(value))
