"""Writes each measured figure in the README and the manual from its data. A test fails while one differs.

A comment after some figures gives their values, in order, as Python in the terms of `figure_data.py`:

    | `dense` | bf16 | 77 | 1.056x | 0.973x | <!-- peers("dense", "bf16", "cublaslt").summary -->

It covers its table row, list item or paragraph, back to the previous comment. A figure keeps its unit and its
number of decimals, so type a new one as 0.000x and run this script.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import figure_data

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SETTINGS = {
    "api.md": "150 s, 1%",
    "architectures.md": "80 GB, 0.5%, 80 GB, 2.5%",
    "ci.md": "3%, 90%, 24 kernels, 10%, 95%, 0.5%, 12%, 20%",
    "ck-tile.md": "150 FP8 kernels, 20 kernels, 1.8 times",
    "clusters.md": "10 s, 30 s, 60 s, 30 s, 1 GB, 20 NumPy kernels, 2 s",
    "explain.md": "2 µs",
    "families.md": "32 MiB",
    "files.md": "256 MB, 10 s, 1 GB, 256 MB",
    "gate-a-change.md": "3%",
    "measuring.md": (
        "1.25 times, 2 s, 10 ms, 100 µs, 8%, 8%, 10%, 0.3 ms, 20%, 1 ms, 2 ms, 20 ms, 1 ms, 2 ms, 5 ms, 0.5%"
    ),
    "panel.md": "256 MB",
    "policies.md": "16 kernels, 1%, 1,500 shapes, 95%, 1%, 1 kernels, 32 kernels",
    "self-test.md": "10 minutes, 5%, 1.25 times",
    "triton.md": "15 legal kernels, 3%, 6%",
    "tune-a-model.md": "2%, 80%, 1%, 150 s",
    "your-kernel.md": "40 more shapes",
}
"""By page, what looks like a figure but was not measured: thresholds, limits and the sizes of examples."""

_NUMBER = r"\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?"
_UNIT = (
    r"%|x(?!\w)|\s(?:[mµn]?s|seconds|minutes|times|[MG]B|MiB|[GT]B/s|TFLOPS"
    r"|(?:\w+\s)?(?:shapes|cases|cells|kernels))\b"
)
_FIGURE = re.compile(
    rf"(?<![\w.^-])(?<!\d,)(?P<number>{_NUMBER})(?![\d.,]?\d)"
    rf"(?=(?:(?:,|\sto|\sor|\sof)\s(?:{_NUMBER}))*(?P<unit>{_UNIT})|(?P<bare>\s\|))"
)
"""A number with a unit, which a range or a list may share, or a number at the end of a table's cell."""
_BLOCK = re.compile(r"^\|.*|^(?:- )?\S.*(?:\n(?![|#]|- ).+)*", re.M)
_COMMENT = re.compile(r"<!--(.*?)-->", re.S)
_CODE_OR_HEADER = re.compile(r"```.*?```|(?<!`)`[^`]+`|^\|[^\n]*(?=\n\|[-:])", re.S | re.M)


def renewed(name: str, text: str) -> tuple[str, list[str]]:
    """A page's text with its figures as the data has them, and a sentence for each that has no data."""
    prose = _CODE_OR_HEADER.sub(lambda code: re.sub(r".", "_", code[0]), text)
    settings, faults = Counter(SETTINGS.get(name, "").split(", ")), []
    changes: list[tuple[re.Match[str], str]] = []

    def fault(at: int, message: str) -> None:
        faults.append(f"{name}:{text.count(chr(10), 0, at) + 1}: {message}")

    for block in _BLOCK.finditer(prose):
        start = block.start()
        for comment in _COMMENT.finditer(prose, start, block.end()):
            figures, start = list(_figures(prose, start, comment.start(), bare=True)), comment.end()
            try:
                values = list(_flat(eval(f"[{comment[1]}]", dict(vars(figure_data)))))
            except LookupError:
                fault(comment.start(), f"the data has no row for{comment[1].rstrip()}")
                continue
            if len(values) != len(figures):
                fault(
                    comment.start(), f"the comment has {len(values)} values for {list(map(_shown, figures))}"
                )
                continue
            pairs = zip(figures, values, strict=True)
            changes += [(old, _written(new, old)) for old, new in pairs if new is not figure_data.setting]
        for figure in _figures(prose, start, block.end(), bare=name in ("README.md", "figures.md")):
            settings[_shown(figure)] -= 1
            if settings[_shown(figure)] < 0:
                advice = "give its value in a comment, or list it in SETTINGS in scripts/figures.py"
                fault(figure.start(), f"{_shown(figure)} has no data; {advice}")
    for figure, number in reversed(changes):
        text = text[: figure.start()] + number + text[figure.end() :]
    return text, faults


def _figures(prose: str, start: int, end: int, bare: bool) -> Iterator[re.Match[str]]:
    """With `bare`, a number that is alone in a table's cell counts too."""
    for found in _FIGURE.finditer(prose, start, end):
        if found["unit"] or (bare and prose.endswith("| ", 0, found.start())):
            yield found


def _shown(figure: re.Match[str]) -> str:
    return figure["number"] + re.sub(r"\s", " ", figure["unit"] or "")


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, Iterable) else [value]


def _written(value: float, figure: re.Match[str]) -> str:
    decimals = len(figure["number"].partition(".")[2])
    return f"{value * (100 if figure['unit'] == '%' else 1):,.{decimals}f}"


def main() -> int:
    status = 0
    for page in PAGES:
        text, faults = renewed(page.name, before := page.read_text())
        if text != before:
            page.write_text(text)
            print(f"{page.name} has new figures. Check that its words still suit them.")
        for fault in faults:
            print(fault, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
