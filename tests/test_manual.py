"""Everything that the manual shows a reader must run."""

import doctest
import re
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_gibbs as pg

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    if PYTHON_BLOCK.search(page.read_text(encoding="utf-8"))
]
OUTPUT_BLOCK = re.compile(r"\s*```text\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"-?\d[\d,]*\.?\d*(?:e[+-]?\d+)?")
DEMO = ROOT / "examples" / "rand_hie.py"


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    plt.switch_backend("agg")
    yield
    plt.close("all")


def assert_same_output(printed, shown):
    """Require the same words, and numbers within 5% of the largest one on their line."""
    printed_lines, shown_lines = (text.strip().splitlines() for text in (printed, shown))
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split(), printed
    for lines in zip(printed_lines, shown_lines, strict=True):
        actual, expected = (
            np.array([float(number.replace(",", "")) for number in NUMBER.findall(line)])
            for line in lines
        )
        tolerance = 0.05 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=printed)


def run_script(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, capsys):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        line_padding = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks point into the page.
        exec(compile(line_padding + block[1], page, "exec"), namespace)
        printed = re.sub(r".*━.*\n", "", capsys.readouterr().out)  # Without progress bars.
        if shown := OUTPUT_BLOCK.match(text, block.end()):
            assert_same_output(printed, shown[1])


@pytest.mark.parametrize(
    "script", sorted(set(ROOT.glob("examples/*.py")) - {DEMO}), ids=lambda script: script.name
)
def test_example(script, monkeypatch):
    run_script(script, monkeypatch)


def test_demo(monkeypatch, capsys):
    run_script(DEMO, monkeypatch)
    verdicts = re.findall(r"^  (\w+).*? (equivalent|different) ", capsys.readouterr().out, re.M)
    assert dict(verdicts) == {
        "nested": "equivalent",
        "combined": "equivalent",
        "updated": "equivalent",
        "averaged": "different",
    }
    assert Path("rand_hie.png").stat().st_size > 0


@pytest.mark.parametrize(
    "path",
    [p for p in sorted(ROOT.glob("pymc_gibbs/**/*.py")) if ">>>" in p.read_text(encoding="utf-8")],
    ids=lambda path: path.stem,
)
def test_docstring_examples(path):
    module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    scope = {"az": az, "np": np, "pd": pd, "pg": pg, "pm": pm, "pt": pt}
    failed, attempted = doctest.testmod(module, globs=scope)
    assert attempted and not failed


def test_the_reference_is_current_and_complete():
    page = runpy.run_path(str(ROOT / "docs" / "build_reference.py"))["build_page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), "run build_reference.py"
    assert [name for name in pg.__all__ if f"pg.{name}" not in page] == []


def test_links_and_named_tests_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [link for link in links if not (page.parent / link).exists()] == [], page.name
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "theory.md").read_text(encoding="utf-8"))
    assert named and [name for name in named if f"def {name}(" not in source] == []


def test_importing_the_package_imports_no_part_of_it():
    code = "import sys, pymc_gibbs; print([m for m in sys.modules if m.startswith('pymc')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['pymc_gibbs']\n"
