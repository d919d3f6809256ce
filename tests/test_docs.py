"""Runs the examples of the manual and of the docstrings. MkDocs checks the rest as it builds."""

import doctest
import importlib
import inspect
import re
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest

import cflat_jax
from cflat_jax import experiment
from cflat_jax.cli import main
from cflat_jax.cli.parser import parse
from cflat_jax.config.checking import check_options
from cflat_jax.config.presets import load_preset
from cflat_jax.config.schema import FIELDS
from tests.manual import PAGES, ROOT, blocks, has_placeholder, without_figures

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
PHOTO_TUTORIAL = "docs/tutorials/photos.md"
NEED_THE_HUB = ["README.md", PHOTO_TUTORIAL]
NEED_A_MODEL = ["docs/how-to/models.md", "docs/how-to/learning-later.md"]
FEW_DIGITS = ["--train-per-class", "10", "--test-per-class", "4"]


def runnable(block):
    return [w for w in block.commands if w[0] in ("cflat", "mv") and not has_placeholder(w)]


WITH_EXAMPLES = [
    page for page in PAGES if any(b.language == "python" or runnable(b) for b in blocks(page))
]


def draw_the_tutorials_photos():
    (program,) = (block.code for block in blocks(PHOTO_TUTORIAL) if block.language == "python")
    namespace = {}
    exec(program, namespace)
    for shape in ("triangle", "square"):
        namespace["draw"](shape, f"holiday/{shape}", count=3)


def type_in(words):
    command, *arguments = words
    if command == "mv":
        shutil.move(*arguments)
        return
    trains_on_digits = arguments[0] in ("run", "compare") and "--data" not in arguments
    assert main(arguments + FEW_DIGITS if trains_on_digits else arguments) == 0


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page in NEED_THE_HUB:
        try:
            huggingface_hub.hf_hub_download("facebook/dinov2-small", "model.safetensors")
        except OSError:
            pytest.skip("The default backbone cannot be downloaded.")
    if page in ("README.md", *NEED_A_MODEL):
        draw_the_tutorials_photos()
    if page in NEED_A_MODEL:
        small = {"method": "probe", "backbone": "resnet8", "image_size": 16}
        experiment.run(data="photos", increment="all", out="runs/january", **small)

    namespace, printed = {"__name__": __name__}, []
    for block in blocks(page):
        if block.language == "text" and "tutorials" in page:
            assert [line for line in without_figures(block.code) if line not in printed] == []
            continue
        if block.language == "python":
            exec(compile(block.code, page, "exec"), namespace)
        for words in runnable(block):
            type_in(words)
        printed = without_figures("\n".join(capsys.readouterr()))


ALL_BLOCKS = [block for page in PAGES for block in blocks(page)]
NEED_MORE = [w for b in ALL_BLOCKS for w in b.commands if w[0] == "cflat" and has_placeholder(w)]
PRESETS = [block.code for block in ALL_BLOCKS if block.language == "toml"]


def test_the_manual_has_examples_of_each_kind():
    assert WITH_EXAMPLES and NEED_MORE and PRESETS


@pytest.mark.parametrize("words", NEED_MORE, ids=" ".join)
def test_a_command_that_cannot_run_here_has_valid_options(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "FILE.py").write_text("from cflat_jax.extend import ICaRL as MyICaRL")
    _, options = parse(words[1:])  # It refuses an unknown command or flag.
    check_options({n: v for n, v in options.items() if n in FIELDS and n != "data"})
    assert "preset" not in options or load_preset(options["preset"]).options


@pytest.mark.parametrize("number", range(len(PRESETS)))
def test_a_preset_of_the_manual_loads(number, tmp_path):
    (tmp_path / "own.toml").write_text(PRESETS[number], "utf-8")
    assert load_preset(tmp_path / "own.toml").options


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")])
def test_docstring_example(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_reference_lists_every_public_name():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: (.*)", pages, re.M))
    # Those of `extend` are listed as the manual is built, and the records' fields too.
    records = {
        f"cflat_jax.experiment.{n}" for n in ("Accuracy", "Comparison", "Evaluation", "Results")
    }
    assert {name for name in PUBLIC if ".extend." not in name} - listed == records


def test_package_is_marked_as_typed():
    assert Path(cflat_jax.__file__).with_name("py.typed").exists()
