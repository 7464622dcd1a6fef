"""The generated pages of the manual."""

import runpy
from pathlib import Path

import markdown
import pytest

import nnwrap as nn

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "generate.py"))


def test_the_committed_pages_are_current(generator):
    stale = [name for name, text in generator["pages"]().items() if (DOCS / name).read_text("utf-8") != text]
    assert not stale, "run: python docs/generate.py"


def test_every_component_and_op_has_an_entry(generator):
    pages = generator["pages"]()
    for cls in nn.registry._built_in.values():
        assert cls.kind not in generator["KINDS"] or f"### {cls.__name__}\n" in pages["layers.md"]
    for name in nn.ops.__all__:
        assert f"### `nn.ops.{name}`" in pages["api.md"]
    assert "- `fit(x, y=None, *" in pages["api.md"]


def test_docstrings_stay_text(generator):
    rendered = markdown.markdown(generator["text"]("# a * b * c, <b>, [x](y), __z__ and `x ** 2 < 1`"))
    assert rendered == "<p># a * b * c, &lt;b&gt;, [x](y), __z__ and <code>x ** 2 &lt; 1</code></p>"
