"""Plots of accuracy and cost."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from cflat_jax.report.cells import printed
from cflat_jax.report.comparisons import title_of
from cflat_jax.report.labels import axis_labels
from cflat_jax.report.names import named_runs
from cflat_jax.report.style import (
    OPTIMIZER_COLOURS,
    Look,
    add_legend,
    looks,
    new_figure,
    plain,
    whole_ticks,
)
from cflat_jax.report.tables import evaluation_table
from cflat_jax.storage.results import Comparison, Evaluation, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SCREEN_INCHES = 9


def _finished(comparison: Comparison) -> list[tuple[str, list[Results], Look]]:
    arm_looks = looks(comparison.arms)
    named = named_runs(comparison).items()
    return [(plain(name), runs, arm_looks[name]) for name, runs in named if runs]


def _by(by: str) -> str:
    return f"by the {by.replace('-', ' ')}"


def _accuracy_curve(run: Results) -> tuple[Any, Any, str]:
    """Returns the places of a run's tests, its accuracies, and what the places count."""
    if run.online_tests:
        arrived, accuracies = zip(*run.online_tests, strict=True)
        return arrived, accuracies, "Images seen"
    if run.config["setting"] == "dil":
        return range(1, len(run.task_sizes) + 1), run.stage_accuracy, "Domains seen"
    return np.cumsum(run.task_sizes), run.stage_accuracy, "Classes seen"


def _draw_accuracy(axes: "Axes", comparison: Comparison) -> None:
    for name, runs, look in _finished(comparison):
        places, _, unit = _accuracy_curve(runs[0])
        # With classes of unequal size, each class order has its online tests at other places.
        curves = np.array([np.interp(places, *_accuracy_curve(run)[:2]) for run in runs])
        mean = curves.mean(0)
        axes.plot(places, mean, label=name, markevery=1 + len(mean) // 21, **look)
        if len(runs) > 1:
            spread = curves.std(0, ddof=1)
            band = mean - spread, mean + spread
            axes.fill_between(places, *band, color=look["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel=unit, ylabel="Accuracy (%)")
    whole_ticks(axes.xaxis)


def _draw_costs(speed: "Axes", gradients: "Axes", comparison: Comparison) -> None:
    for name, runs, look in _finished(comparison):
        style: Look = look | {"linestyle": ""}
        averages = [run.avg for run in runs]
        if runs[0].steps:
            speed.plot([run.images_per_second for run in runs], averages, **style)
        gradients.plot([run.grad_evals for run in runs], averages, label=name, **style)
    if controls := [run for runs in comparison.controls.values() for run in runs]:
        points = [run.grad_evals for run in controls], [run.avg for run in controls]
        gradients.scatter(
            *points, color=OPTIMIZER_COLOURS["vanilla"], facecolors="none", label="Control"
        )
    for axes, label in ((speed, "Training images a second"), (gradients, "Gradients in all")):
        axes.margins(0.15)
        axes.set(xlabel=label, ylabel="Avg (%)")
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=4)


def _band(comparison: Comparison) -> str:
    count = max(map(len, comparison.runs.values()))
    return f"Mean ± standard deviation of {count} runs" if count > 1 else "One run"


def comparison_figure(comparison: Comparison) -> "Figure":
    """Plots accuracy through the tasks, and accuracy against cost."""
    figure, (curves, speed, gradients) = new_figure(
        "comparison", title_of(comparison), 1, 3, 3.0, _SCREEN_INCHES
    )
    _draw_accuracy(curves, comparison)
    curves.set_title(_band(comparison), fontsize=9)
    _draw_costs(speed, gradients, comparison)
    add_legend(figure, [gradients])
    return figure


def accuracy_figure(comparison: Comparison, by: str) -> "Figure":
    title = f"{printed(title_of(comparison))}: accuracy {_by(by)}. {_band(comparison)}"
    figure, (axes,) = new_figure("accuracy", title, row_inches=1.9)
    _draw_accuracy(axes, comparison)
    add_legend(figure, [axes])
    return figure


def cost_figure(comparison: Comparison, by: str) -> "Figure":
    title = f"{printed(title_of(comparison))}: each run's Avg {_by(by)}, against its cost"
    figure, (speed, gradients) = new_figure("cost", title, 2)
    _draw_costs(speed, gradients, comparison)
    add_legend(figure, [gradients])
    return figure


def _columns_for(panels: int) -> int:
    if panels == 4:
        return 2
    return min(panels, 3) if panels <= 15 else 4


def matrix_figure(comparison: Comparison, by: str) -> "Figure":
    arms = _finished(comparison)
    columns = _columns_for(len(arms))
    title = f"{printed(title_of(comparison))}: accuracy on each task, {_by(by)}"
    rows = math.ceil(len(arms) / columns)
    row_inches = min(2.0, 0.4 + 2.8 / columns)
    figure, panels = new_figure("tasks", title, rows, columns, row_inches, sharex=True, sharey=True)
    for axes in panels[len(arms) :]:
        axes.set_visible(False)
    for axes, (name, runs, _) in zip(panels, arms, strict=False):
        size = len(runs[0].task_sizes)
        matrix = np.full((size, size), np.nan)
        for stage in range(size):
            matrix[stage, : stage + 1] = np.mean([run.accuracy_matrix[stage] for run in runs], 0)
        image = axes.imshow(matrix, vmin=0, vmax=100, extent=(0.5, size + 0.5, size + 0.5, 0.5))
        for row, column in np.argwhere(np.isfinite(matrix)) if size * columns <= 15 else ():
            value = matrix[row, column]
            look: Look = {"color": "black" if value > 55 else "white", "fontsize": 6}
            axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", **look)
        axes.set_title(textwrap.fill(name, 45 // columns), fontsize=7 if columns < 4 else 6)
        axes.grid(False)
        whole_ticks(axes.xaxis)
        whole_ticks(axes.yaxis)
    for axes in panels[::columns]:
        axes.set_ylabel("After task")
    for axes in panels[: len(arms)][-columns:]:
        axes.set_xlabel("Tested task")
        axes.tick_params(labelbottom=True)
    bar = figure.colorbar(image, ax=panels, location="bottom", aspect=40, shrink=0.8, pad=0.03)
    bar.set_label("Accuracy (%)")
    figure.set_figheight(figure.get_figheight() + 0.45)
    return figure


def confusion_figure(evaluation: Evaluation) -> "Figure":
    figure, (axes,) = new_figure("confusion", evaluation_table(evaluation).title)
    counts = np.array(evaluation.confusion)
    size = len(evaluation.class_names)
    figure.set_size_inches(np.clip(2.5 + 0.14 * size, 6, 17) * np.array([1.1, 1]))
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, vmin=0, vmax=100, cmap="Blues")
    if size <= 100:
        names, family = axis_labels(evaluation.class_names)
        look: Look = {"parse_math": False, "fontsize": 9 if size <= 30 else 7, "fontfamily": family}
        axes.set_xticks(range(size), names, rotation=90, **look)
        axes.set_yticks(range(size), names, **look)
    for row, column in np.argwhere(counts) if size <= 20 else ():
        colour = "white" if shares[row, column] > 55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    axes.set(xlabel="Predicted", ylabel="True")
    axes.grid(False)
    figure.colorbar(image, ax=axes, shrink=0.7, label="% of the true class")
    return figure
