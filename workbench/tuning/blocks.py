"""A report as headings, lists and tables, and its rendering as text, Markdown and HTML."""

import html
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TypeAlias

import pandas as pd

from workbench.model.markup import markdown_table, markdown_text, printable

Block: TypeAlias = str | list[str] | pd.DataFrame
"""A heading, a list or a table."""


class BlockReport(ABC):
    """A result that prints as text, shows as HTML in a notebook, and can be written as Markdown."""

    def to_markdown(self) -> str:
        """The report, ready to paste into a pull request."""
        return _as_markdown(self._blocks())

    def __repr__(self) -> str:
        return _as_text(self._blocks())

    def _repr_html_(self) -> str:
        return _as_html(self._blocks())

    @abstractmethod
    def _blocks(self) -> Iterable[Block]:
        """The report, in parts that each format renders in its own way."""


def milliseconds(value: float) -> str:
    """Four significant digits, with no exponent."""
    if pd.isna(value):
        return ""
    return f"{value:,.{max(0, 3 - math.floor(math.log10(value))) if value else 0}f}"


def _as_text(blocks: Iterable[Block]) -> str:
    def shown(block: Block) -> str:
        if not isinstance(block, pd.DataFrame):
            return printable(block) if isinstance(block, str) else "\n".join(map(printable, block))
        rows = [list(map(printable, row)) for row in (block.columns, *block.to_numpy())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    return "\n\n".join(map(shown, blocks))


def _as_markdown(blocks: Iterable[Block]) -> str:
    def shown(block: Block) -> str:
        if isinstance(block, pd.DataFrame):
            rows = (map(markdown_text, row) for row in block.to_numpy())
            return markdown_table(list(map(markdown_text, block.columns)), rows)
        if isinstance(block, str):
            return f"### {markdown_text(block)}"
        return "\n".join(f"- {markdown_text(line)}" for line in block)

    return "\n\n".join(map(shown, blocks)) + "\n"


def _as_html(blocks: Iterable[Block]) -> str:
    def shown(block: Block) -> str:
        if isinstance(block, pd.DataFrame):
            with pd.option_context("display.max_colwidth", None):
                return (
                    f'<div style="max-height:30em;overflow:auto">{block.to_html(index=False, border=0)}</div>'
                )
        if isinstance(block, str):
            return f"<h4>{html.escape(block)}</h4>"
        return f"<ul>{''.join(f'<li>{html.escape(line)}</li>' for line in block)}</ul>"

    return "".join(map(shown, blocks))
