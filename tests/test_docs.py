"""The manual's examples run."""

from pathlib import Path

import pytest

import nnwrap as nn
from examples.table.run import write_tables
from nnwrap.cli import main
from tests.pages import run_page

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```" in page.read_text()]


MARKED = [pytest.param(page, marks=[pytest.mark.download] * (page.name == "pretrained.md")) for page in PAGES]


@pytest.mark.parametrize("page", MARKED, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NNWRAP_BACKEND", "numpy")
    monkeypatch.setattr(nn.registry, "_custom", dict(nn.registry._custom))
    if page.name == "README.md":  # it starts from what `make demo` leaves
        write_tables(Path("out/table"))
    run_page(page, main)
