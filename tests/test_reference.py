"""The manual builds, and its reference pages cover the public names."""

import html
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import markdown
import pytest

import nnwrap as nn
from nnwrap.core import registry

ROOT = Path(__file__).parents[1]
HOOK = runpy.run_path(str(ROOT / "docs/reference.py"))


def words(page):
    """HTML as the text that a reader sees."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """The text under each heading of the two reference pages, by the heading's id."""
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "--strict", "-d", site], cwd=ROOT, check=True)
    pages = "".join((site / name / "index.html").read_text(encoding="utf-8") for name in ("api", "layers"))
    found = re.findall(r'<h\d id="(nnwrap\.[\w.]+)"[^>]*>(.*?)(?=<h\d|<footer)', pages, re.DOTALL)
    assert len(dict(found)) == len(found), "an entry is repeated"
    return {path: words(text) for path, text in found}


def offered(module, path):
    for name in getattr(module, "__all__", ()):
        item = getattr(module, name)
        if inspect.ismodule(item):
            yield from offered(item, f"{path}.{name}")
        elif inspect.isclass(item) or inspect.isfunction(item):
            yield f"{path}.{name}", item


def test_every_public_name_has_an_entry(entries):
    listed = [item for path, item in HOOK["PUBLIC"].items() if path in entries]
    assert not [path for path, item in offered(nn, "nnwrap") if item not in listed]
    assert {"nnwrap.errors.CheckError", "nnwrap.testing.check_layer", "nnwrap.storage.LoadReport"} <= set(entries)


def test_every_function_has_its_signature_and_docstring_as_written(entries):
    functions = {path: item for path, item in offered(nn, "nnwrap") if inspect.isfunction(item) and path in entries}
    assert {f"nnwrap.ops.{name}" for name in nn.ops.__all__} - set(functions) == {"nnwrap.ops.fft", "nnwrap.ops.linalg"}
    assert {"nnwrap.ops.fft.stft", "nnwrap.ops.linalg.solve"} <= set(functions)
    for path, function in functions.items():
        assert entries[path].startswith(f"{path}(")
        assert all(name in entries[path] for name in inspect.signature(function).parameters), path
        assert " ".join(function.__doc__.replace("`", "").split()) in entries[path]


def test_every_component_has_an_entry_with_its_arguments(entries):
    paths = {item: path for path, item in HOOK["PUBLIC"].items() if path in entries}
    for kind in HOOK["KINDS"]:
        for cls in (cls for cls in registry.registered(kind).values() if cls.__module__.startswith("nnwrap.")):
            own = cls.fields().keys() - registry.BASES[kind].fields().keys()
            assert all(f" {name} " in entries[paths[cls]] for name in own), cls
    assert "alpha float 1.0" in entries["nnwrap.layers.ELU"]


def test_a_method_is_listed_once_and_an_internal_never(entries):
    assert entries["nnwrap.Network.fit"].startswith("fit(x, y=None, *")
    assert {"nnwrap.Network.save", "nnwrap.Layer.parameter", "nnwrap.Optimizer.delta"} <= set(entries)
    assert [path for path in entries if path.endswith(".setup")] == ["nnwrap.Layer.setup"]
    assert not [path for path in entries if re.search(r"[A-Z]\w+\.(expand|fields|module|numbered|build_record)$", path)]


def test_docstrings_stay_text():
    prose = "# x ** 2 ** 3, a < b, <b>, */weight or */bias, [x](y), __z__ & `a * b < 1`\n\n    y = x ** 2"
    rendered = markdown.markdown(HOOK["escaped"](prose))
    assert words(rendered) == " ".join(prose.replace("`", "").split())
    assert re.findall(r"<(\w+)", rendered) == ["p", "code", "pre", "code"]


def test_help_shows_a_components_arguments():
    assert str(inspect.signature(nn.layers.Dense)).startswith("(n_nodes, initializers=None, with_bias=True, *, ")
