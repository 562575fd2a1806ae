"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import runpy
import shlex
from pathlib import Path

import pytest

from workbench.cli.main import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```(python|console)\n(.*?)```", re.S)
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMM_WORKBENCH_DB", str(tmp_path / "default.db"))
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "console":
            for arguments in (shlex.split(line)[2:] for line in code.splitlines()):
                # With --confirm the machine's noise may show a regression, which exits with 1.
                assert run(arguments) in ((0, 1) if "--confirm" in arguments else (0,)), (
                    capfd.readouterr().err
                )
        elif named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            if "import torch" in code:
                pytest.importorskip("torch", reason="torch is not installed")
            exec(code, {})


def test_the_api_reference_has_the_docstrings_as_they_are_now():
    script = runpy.run_path(ROOT / "scripts" / "api_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "run: python scripts/api_reference.py"


def test_the_instruction_tables_examples_print_what_they_show():
    failed, tried = doctest.testfile(str(ROOT / "docs" / "architectures.md"), module_relative=False)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
