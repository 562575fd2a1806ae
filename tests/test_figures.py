"""Each measured figure in the README and the manual is what its own rows of data give."""

import figure_data
import figures
import pandas as pd
import pytest

from workbench.model.paths import bundled

RACE = 'peers("dense", "bf16", "cublaslt")'


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_a_page_has_the_figures_of_its_data(page):
    text, faults = figures.renewed(page.name, page.read_text())
    assert faults == []
    assert text.splitlines() == page.read_text().splitlines(), "run: python scripts/figures.py"


@pytest.mark.parametrize(
    ("table", "call", "series"),
    [
        ("vs_peers", "peers", ["suite", "dtype", "peer"]),
        ("models", "models", ["model", "timing"]),
    ],
)
def test_no_recorded_race_is_left_out_of_the_manual(table, call, series):
    manual = "".join(page.read_text() for page in figures.PAGES)
    for names in pd.read_csv(bundled("data", "benchmarks", f"{table}.csv"))[series].drop_duplicates().values:
        assert f'{call}("' + '", "'.join(names) + '"' in manual


def test_changed_and_swapped_figures_are_written_again():
    cases, mean, lowest = figure_data.peers("dense", "bf16", "cublaslt").summary
    row = f"| `1.5x` | {{}} | {{:.3f}}x | {{:.2f}}x | <!-- {RACE}.summary -->".format
    right = row(cases, mean, lowest)
    for wrong in (row(cases, lowest, mean), row(cases + 1, mean, lowest), row(0, 0, 0)):
        assert wrong != right
        assert figures.renewed("figures.md", wrong) == (right, [])


def test_a_figure_keeps_its_unit_and_its_decimals():
    text = "- On 16x4096 in 0.1 alone, 0.0% of 0 timed cells\n  took 0 to 0.00 s, not 3 s. <!-- {} -->"
    text = text.format("0.9876, 11052, (7.6, 12), setting")
    expected = text.replace("0.0% of 0", "98.8% of 11,052").replace("0 to 0.00", "8 to 12.00")
    assert figures.renewed("new.md", text) == (expected, [])


@pytest.mark.parametrize(
    ("page", "text", "fault"),
    [
        ("new.md", "Fast.\n\nIt is 1.2x as fast.", "new.md:3: 1.2x has no data"),
        ("new.md", "It took 12\nµs.", "12 µs has no data"),
        ("new.md", "It is 1.2x. <!-- 1.2 --> It was 40%.", "40% has no data"),
        ("new.md", "It is 1.2x, or 1.3x. <!-- 1.2 -->", "has 1 values for ['1.2x', '1.3x']"),
        ("new.md", "- It is 1.2x.\n- It is 1.2x. <!-- 1.2 -->", "new.md:1: 1.2x has no data"),
        ("figures.md", "| Tokens | 16 |\n|---|---|\n| Cells | 910 |", "figures.md:3: 910 has no data"),
        ("new.md", '1.2x <!-- peers("dense", "fp32", "torch").mean -->', 'no row for peers("dense", "fp32"'),
        ("new.md", '1.2x <!-- measured("no", "such", "row") -->', "no row for measured("),
        ("ci.md", "The threshold is 3%, and it gained 3%.", "3% has no data"),
    ],
)
def test_a_figure_with_no_data_is_a_fault(page, text, fault, monkeypatch):
    monkeypatch.setattr(figures, "SETTINGS", {"ci.md": "3%"})
    (found,) = figures.renewed(page, text)[1]
    assert fault in found
