"""Runs each notebook's cells in order, with the cell that sets its size replaced."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

TOY = {"STEPS": 12, "TASKS": 2, "EPOCHS": 1, "SEEDS": 2, "CLASSES": 4}
NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_draws_its_plots(notebook, tmp_path, monkeypatch):
    plt.switch_backend("agg")
    shown = []

    def show():
        shown.append(plt.gcf().axes[0].has_data())
        plt.close()

    monkeypatch.setattr(plt, "show", show)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    imports, size, *rest = (
        "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"
    )
    assert set(compile(size, "size", "exec").co_names) <= TOY.keys()
    namespace = {"__name__": __name__} | TOY
    for cell in (imports, *rest):
        exec(compile(cell, notebook.name, "exec"), namespace)
    assert shown and all(shown)
