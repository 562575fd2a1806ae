"""Writing users' text into a terminal or into Markdown, so that it stays text."""

import html
import re
from collections.abc import Iterable, Sequence

_MARKDOWN = re.compile(
    r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+]|(?<=^\d)[.)](?!\d)"
)
"""The characters that mean something in GitHub's Markdown, also as mentions, emoji, bare links and lists."""


def printable(text: object) -> str:
    """The text on one line, and without the control characters that XML forbids and terminals obey."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def markdown_text(text: object) -> str:
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", printable(text).strip()), quote=False)


def markdown_table(head: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells must be Markdown already."""
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])
