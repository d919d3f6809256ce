"""Runs the Python examples of the README, the docs and the docstrings."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import cflat_jax
from cflat_jax.cli.parser import FIELDS
from cflat_jax.experiment import Results
from cflat_jax.options import flag

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}
MODULES = [
    "cflat_jax",
    "cflat_jax.linen",
    "cflat_jax.nnx",
    "cflat_jax.experiment",
    "cflat_jax.extend",
    "cflat_jax.diagnostics",
]
PUBLIC = {
    f"{name}.{member}": getattr(module, member)
    for name in MODULES
    for module in [importlib.import_module(name)]
    for member in module.__all__
}


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_of_a_page_run_in_order(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in EXAMPLES[name]:
        exec(compile(block, name, "exec"), namespace)


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")])
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_reference_pages_are_complete():
    reference = page("api.md") + page("extending.md") + page("diagnostics.md")
    # A name counts where it is defined: before its arguments, or alone between backticks.
    prose = re.sub(r"^```python\n.*?^```", "", reference, flags=re.M | re.S)
    defined = re.findall(r"(?:^|`)(?:\w+\.)*(\w+)[(`]", prose, re.M)
    assert [name for name in PUBLIC if name.split(".")[-1] not in defined] == []
    options = "".join(path.read_text("utf-8") for path in PAGES)
    assert [name for name in FIELDS if f"`{flag(name)}`" not in options] == []
    assert [name for name in Results.model_fields if f"`{name}`" not in page("results.md")] == []


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(source):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text("utf-8")):
        target = source.parent / file if file else source
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_package_is_marked_as_typed():
    assert Path(cflat_jax.__file__).with_name("py.typed").exists()
