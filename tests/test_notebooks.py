"""Runs each notebook's cells in order, and compares what they print with what is saved."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
NUMBER = r"-?\d+(?:\.\d+)?"


def agree(saved, printed):
    """Another machine rounds otherwise, so a figure may move by a tenth and in its last digit."""
    if re.sub(NUMBER, "#", saved) != re.sub(NUMBER, "#", printed):
        return False
    pairs = zip(re.findall(NUMBER, saved), re.findall(NUMBER, printed), strict=True)
    return all(
        abs(float(new) - float(old))
        <= 0.1 * abs(float(old)) + 2 * 10 ** -len(old.partition(".")[2])
        for old, new in pairs
    )


def test_other_words_or_figures_count_as_stale():
    assert agree("1.19 gradients, 13%", "1.21 gradients, 12%")
    assert not agree("1.36 gradients", "1.19 gradients")
    assert not agree("1.19 gradients", "1.19 steps")


@pytest.mark.slow
@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_shows_what_it_prints_today(notebook, tmp_path, monkeypatch, capsys, optimised):
    plt.switch_backend("agg")
    shown = []

    def show():
        shown.append(plt.gcf().axes[0].has_data())
        plt.close()

    monkeypatch.setattr(plt, "show", show)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    namespace = {"__name__": __name__}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        shown.clear()
        exec(compile("".join(cell["source"]), notebook.name, "exec"), namespace)
        saved = "".join("".join(output.get("text", "")) for output in cell["outputs"])
        printed = capsys.readouterr().out
        assert agree(saved, printed), f"Run it again. It has\n{saved}\nbut prints\n{printed}"
        assert shown == [True for output in cell["outputs"] if "data" in output]
