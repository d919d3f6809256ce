"""Tables and figures for a paper."""

import csv
import io
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from cflat_jax import extend
from cflat_jax.experiment import compare, report
from cflat_jax.methods import METHODS
from cflat_jax.report import formats, latex
from cflat_jax.report.cells import Number, Table, mark_best
from cflat_jax.report.names import METHOD_NAMES, OPTIMIZER_NAMES, optimizer_name
from cflat_jax.training.optimizers import OPTIMIZERS
from tests.experiment.execution.test_online import TRAINED

AWKWARD = ["<script>alert(1)</script>", "=cmd|x", r"\input{a}_1 & 5%", "a--b\n\n`c` é $^~#"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def awkward_table(repeats=1):
    rows = [[text] for text in [*AWKWARD, Number(-1.5, ".1f")]] * repeats
    return Table("awkward", AWKWARD[0], ["name"], rows, AWKWARD, remarks=AWKWARD)


def test_users_text_stays_text():
    table = awkward_table()
    page = Page(formats.hypertext(table))
    assert all(text in page.text for text in AWKWARD) and "script" not in dict(page.tags)
    cells = [row[0] for row in csv.reader(io.StringIO(formats.comma_separated(table)))]
    assert cells[1:] == [AWKWARD[0], "'=cmd|x", *AWKWARD[2:], "-1.5"]
    typeset = [line for line in latex.table(table).splitlines() if not line.startswith("%")]
    assert r"\textbackslash{}input\{a\}\_1 \& 5\% \\" in typeset
    assert not any(r"\input" in line or "--" in line for line in typeset)
    assert not re.search(r"[^\\]<|cmd\|", formats.markdown(table))


def test_the_best_are_those_that_show_the_best_digits():
    cells = [Number(value, ".1f") for value in (9.96, 10.04, 9.9, None)]
    mark_best(cells)
    assert [cell.is_best for cell in cells] == [True, True, False, False]
    mark_best(cells, min)
    assert [cell.is_best for cell in cells] == [False, False, True, False]


def test_everything_has_a_printed_name():
    assert METHOD_NAMES.keys() == METHODS.keys() and OPTIMIZER_NAMES.keys() == OPTIMIZERS.keys()
    name = optimizer_name("turbo:beta=auto:k_growth=0")
    assert name.in_print == "C-Flat Turbo (β = auto, k growth = 0)"


class My_Replay(extend.Replay):
    pass


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    out = tmp_path_factory.mktemp("grid")
    methods = ["finetune", My_Replay]
    options = TRAINED | {"epochs": 1, "seeds": 2, "checkpoints": False}
    found = compare(**options, methods=methods, optimizers="vanilla,sam:rho=0.5", out=out)
    return found, report(out).parent


@pytest.mark.slow
def test_latex_has_names_labels_and_the_best_in_bold(reported):
    found, folder = reported
    first_table = (folder / "tables.tex").read_text("utf-8").split(r"\end{table}")[0]
    assert r"\label{tab:accuracy}" in first_table
    assert r"Mean $\pm$ standard deviation over 2 seeds." in first_table
    rows = [line.split(" & ") for line in first_table.splitlines() if " & " in line][1:]
    with_sam = r" + SAM ($\rho$ = 0.5)"
    names = ["Fine-tuning", f"Fine-tuning{with_sam}", r"My\_Replay", rf"My\_Replay{with_sam}"]
    assert [row[0] for row in rows] == names
    for column, metric, best in ((1, "avg", max), (3, "forgetting", min)):
        values = np.array([[getattr(run, metric) for run in runs] for runs in found.runs.values()])
        means, deviations = values.mean(1), values.std(1, ddof=1)
        for row, mean, deviation in zip(rows, means, deviations, strict=True):
            cell = rf"{mean:.2f} $\pm$ {deviation:.2f}"
            is_best = f"{mean:.2f}" == f"{best(means):.2f}"
            assert row[column] == (rf"\textbf{{{cell}}}" if is_best else cell)


@pytest.mark.slow
def test_figures_are_vector_files_that_a_publisher_takes(reported):
    folder = reported[1]
    names = re.findall(r"\\label\{fig:(.*)\}", (folder / "figures.tex").read_text("utf-8"))
    assert names == ["accuracy", "tasks", "cost", "loss"]
    for name in names:
        content = (folder / f"{name}.pdf").read_bytes()
        assert content.startswith(b"%PDF") and b"/Type3" not in content
        assert ElementTree.parse(folder / f"{name}.svg").getroot().tag.endswith("svg")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_a_real_latex_compiles_the_report(reported, tmp_path):
    folder = shutil.copytree(reported[1], tmp_path / "report")
    with (folder / "tables.tex").open("a", encoding="utf-8") as tables:
        tables.write(latex.table(awkward_table(repeats=20)))
    preview = (folder / "preview.tex").read_text("utf-8")
    bare = preview.replace(r"\usepackage{graphicx}", "").replace(r"\input{figures}", "")
    (folder / "bare.tex").write_text(bare, "utf-8")
    for document in ("bare", "preview"):
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", document]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout and "too large" not in done.stdout
