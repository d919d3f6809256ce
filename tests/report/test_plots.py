"""What the figures show, read from their lines."""

import numpy as np
import pytest

from cflat_jax.experiment import compare
from cflat_jax.report import plots, style
from cflat_jax.report.sweep_plot import sweep_figure
from cflat_jax.report.tables import speed
from cflat_jax.report.training_plots import training_figures
from cflat_jax.storage.results import Arm
from tests.experiment.execution.test_online import TRAINED


def looks(*optimizers):
    return style.looks({name: Arm(method="", optimizer=name, folders=[]) for name in optimizers})


def test_an_optimizer_keeps_its_colour_in_any_company():
    many = looks("vanilla", "own:mine", "cflat", "turbo", "turbo:k=9")
    assert looks("turbo", "sam")["turbo"]["color"] == many["turbo:k=9"]["color"]
    assert many["turbo"]["linestyle"] != many["turbo:k=9"]["linestyle"]
    assert len({look["color"] for look in many.values()}) == 4


def test_no_loss_is_joined_to_that_of_the_next_task():
    rows = [{"task": n // 2, "steps": n, "grad_evals": n, "loss": 1} for n in range(4)]
    (figure,) = training_figures({"sam": rows}, looks("sam"))
    assert [list(line.get_xdata()) for line in figure.axes[0].lines] == [[0, 1], [2, 3]]


@pytest.fixture(scope="module")
def swept():
    sweep = {"rho": [0.05, 2.0], "lr": [0.0001, 0.03]}
    options = {name: value for name, value in TRAINED.items() if name != "lr"}
    return compare(**options, optimizers="vanilla,sam", epochs=1, seeds=2, sweep=sweep)


@pytest.mark.slow
def test_a_sweep_has_a_panel_for_each_option_with_bars_and_the_choice(swept):
    by_label = {axes.get_xlabel(): axes for axes in sweep_figure(swept).axes[::2]}
    assert by_label.keys() == {"ρ", "lr"}
    chosen = swept.runs["sam"][0].config
    along_rho = [
        t for t in swept.trials if t.optimizer == "sam" and t.setting["lr"] == chosen["lr"]
    ]
    averages = np.array([[run.avg for run in trial.runs] for trial in along_rho])
    ((line, _, (bars,)),) = by_label["ρ"].containers
    assert line.get_ydata().tolist() == pytest.approx(averages.mean(1))
    lengths = [top - bottom for (_, bottom), (_, top) in bars.get_segments()]
    assert lengths == pytest.approx(2 * averages.std(1, ddof=1))
    (ring,) = (each for each in by_label["ρ"].lines if each.get_fillstyle() == "none")
    assert [0.05, 2.0][ring.get_xdata()[0]] == chosen["rho"]
    assert len(by_label["lr"].containers) == 2


@pytest.mark.slow
def test_figures_fit_a_column_and_name_the_base_optimizer(swept):
    figures = [
        draw(swept, "classifier")
        for draw in (plots.accuracy_figure, plots.matrix_figure, plots.cost_figure)
    ]
    assert all(figure.get_figwidth() == 3.25 for figure in (*figures, sweep_figure(swept)))
    assert [text.get_text() for text in figures[0].legends[0].texts] == ["SGD", "SAM"]
    untrained = swept.runs["sam"][0].model_copy(update={"images_per_second": 0.0})
    assert speed([untrained]) == ""
