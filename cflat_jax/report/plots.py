"""Plots of accuracy and cost."""

import io
import math
import textwrap
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cflat_jax.report.cells import printed
from cflat_jax.report.comparisons import title_of
from cflat_jax.report.labels import axis_labels
from cflat_jax.report.names import named_runs
from cflat_jax.report.tables import evaluation_table
from cflat_jax.storage.results import Comparison, Evaluation, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(
    name: str, title: str, columns: int, rows: int = 1, **sharing: Any
) -> tuple["Figure", list[Any]]:
    """Returns the figure and its panels. `name` is for its file."""
    # Slow to import. A bare Figure needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(min(9, 4.8 * columns), 0.5 + 2.8 * rows), layout="constrained")
    figure.set_label(name)
    figure.suptitle(printed(title), parse_math=False)
    panels = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure, panels


def plain(name: str) -> str:
    """Returns a name as it is printed, in a form that Matplotlib does not take for a formula."""
    return printed(name).replace("$", r"\$")


def whole_ticks(axis: Any) -> None:
    axis.get_major_locator().set_params(integer=True)


def png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def vector(figure: "Figure", kind: Literal["pdf", "svg"]) -> bytes:
    """The same figure gives the same bytes. Publishers refuse Matplotlib's usual Type 3 fonts."""
    import matplotlib

    undated = {"CreationDate": None} if kind == "pdf" else {"Date": None}
    image = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "cflat"}):
        figure.savefig(image, format=kind, dpi=200, metadata=undated)
    return image.getvalue()


def _finished(comparison: Comparison) -> dict[str, list[Results]]:
    return {plain(name): runs for name, runs in named_runs(comparison).items() if runs}


def _by(by: str) -> str:
    return f"by the {by.replace('-', ' ')}"


def _style(position: int) -> dict[str, Any]:
    """Markers tell the lines apart in black and white too."""
    return {"color": f"C{position}", "marker": "osD^vP*"[position % 7], "markersize": 5}


def _accuracy_curve(run: Results) -> tuple[Any, Any, str]:
    """Returns the places of a run's tests, its accuracies, and what the places count."""
    if run.online_tests:
        arrived, accuracies = zip(*run.online_tests, strict=True)
        return arrived, accuracies, "Images seen"
    if run.config["setting"] == "dil":
        return range(1, len(run.task_sizes) + 1), run.stage_accuracy, "Domains seen"
    return np.cumsum(run.task_sizes), run.stage_accuracy, "Classes seen"


def _draw_accuracy(axes: Any, comparison: Comparison) -> None:
    for position, (name, runs) in enumerate(_finished(comparison).items()):
        places, _, unit = _accuracy_curve(runs[0])
        # With classes of unequal size, each class order has its online tests at other places.
        curves = np.array([np.interp(places, *_accuracy_curve(run)[:2]) for run in runs])
        mean = curves.mean(0)
        axes.plot(places, mean, label=name, **_style(position))
        if len(runs) > 1:
            spread = curves.std(0, ddof=1)
            band = mean - spread, mean + spread
            axes.fill_between(places, *band, color=f"C{position}", alpha=0.15, linewidth=0)
    axes.set(xlabel=unit, ylabel="Accuracy (%)")
    whole_ticks(axes.xaxis)


def _draw_costs(speed: Any, gradients: Any, comparison: Comparison) -> None:
    for position, (name, runs) in enumerate(_finished(comparison).items()):
        style = _style(position) | {"linestyle": ""}
        averages = [run.avg for run in runs]
        speed.plot([run.images_per_second for run in runs], averages, **style)
        gradients.plot([run.grad_evals for run in runs], averages, label=name, **style)
    if controls := [run for runs in comparison.controls.values() for run in runs]:
        points = [run.grad_evals for run in controls], [run.avg for run in controls]
        gradients.scatter(*points, color="C0", facecolors="none", label="Control")
    for axes, label in ((speed, "Training images a second"), (gradients, "Gradients in all")):
        axes.margins(0.15)
        axes.set(xlabel=label, ylabel="Avg accuracy (%)")
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=4)


def add_legend(figure: "Figure", axes: Any) -> None:
    """Puts it below the panels, in as many columns as fit."""
    handles, labels = axes.get_legend_handles_labels()
    entry_inches = 0.6 + 0.07 * max(map(len, labels))
    columns = max(1, int(figure.get_figwidth() / entry_inches))
    figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, fontsize=9, frameon=False
    )
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / columns))


def _band(comparison: Comparison) -> str:
    count = max(map(len, comparison.runs.values()))
    return f"Mean ± standard deviation of {count} runs" if count > 1 else "One run"


def comparison_figure(comparison: Comparison) -> "Figure":
    """Plots accuracy through the tasks, and accuracy against cost."""
    figure, (curves, speed, gradients) = new_figure("comparison", title_of(comparison), 3)
    _draw_accuracy(curves, comparison)
    curves.set_title(_band(comparison), fontsize=9)
    _draw_costs(speed, gradients, comparison)
    add_legend(figure, gradients)
    return figure


def accuracy_figure(comparison: Comparison, by: str) -> "Figure":
    title = f"{printed(title_of(comparison))}: accuracy {_by(by)}. {_band(comparison)}"
    figure, (axes,) = new_figure("accuracy", title, 1)
    _draw_accuracy(axes, comparison)
    add_legend(figure, axes)
    return figure


def cost_figure(comparison: Comparison, by: str) -> "Figure":
    title = f"Each run's accuracy {_by(by)}, against its cost"
    figure, (speed, gradients) = new_figure("cost", title, 2)
    _draw_costs(speed, gradients, comparison)
    add_legend(figure, gradients)
    return figure


def matrix_figure(comparison: Comparison, by: str) -> "Figure":
    arms = _finished(comparison)
    columns = min(len(arms), 4)
    figure, panels = new_figure(
        "tasks", f"Accuracy on each task (%), {_by(by)}", columns, -(-len(arms) // columns)
    )
    for axes in panels[len(arms) :]:
        axes.set_visible(False)
    for axes, (name, runs) in zip(panels, arms.items(), strict=False):
        size = len(runs[0].task_sizes)
        matrix = np.full((size, size), np.nan)
        for stage in range(size):
            matrix[stage, : stage + 1] = np.mean([run.accuracy_matrix[stage] for run in runs], 0)
        image = axes.imshow(matrix, vmin=0, vmax=100, extent=(0.5, size + 0.5, size + 0.5, 0.5))
        for row, column in np.argwhere(np.isfinite(matrix)) if size <= 10 else ():
            value = matrix[row, column]
            look = {"color": "black" if value > 55 else "white", "fontsize": 9 - size // 3}
            axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", **look)
        axes.set(xlabel="Tested task", ylabel="After task")
        axes.set_title(textwrap.fill(name, 26), fontsize=9)
        axes.grid(False)
        whole_ticks(axes.xaxis)
        whole_ticks(axes.yaxis)
    figure.colorbar(image, ax=panels, shrink=0.8)
    return figure


def confusion_figure(evaluation: Evaluation) -> "Figure":
    figure, (axes,) = new_figure("confusion", evaluation_table(evaluation).title, 1)
    counts = np.array(evaluation.confusion)
    size = len(evaluation.class_names)
    figure.set_size_inches(np.clip(2.5 + 0.14 * size, 6, 17) * np.array([1.1, 1]))
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, vmin=0, vmax=100, cmap="Blues")
    if size <= 100:
        names, family = axis_labels(evaluation.class_names)
        look = {"parse_math": False, "fontsize": 9 if size <= 30 else 7, "fontfamily": family}
        axes.set_xticks(range(size), names, rotation=90, **look)
        axes.set_yticks(range(size), names, **look)
    for row, column in np.argwhere(counts) if size <= 20 else ():
        colour = "white" if shares[row, column] > 55 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    axes.set(xlabel="Predicted", ylabel="True")
    axes.grid(False)
    figure.colorbar(image, ax=axes, shrink=0.7, label="% of the true class")
    return figure


def sweep_figure(comparison: Comparison) -> "Figure":
    """Plots the first swept option, with a line for each value of the others (Figures 5 and 6)."""
    figure, panels = new_figure("sweep", "The sweep, on the validation split", 2)
    lines: dict[str, list[Any]] = {}
    names = {name: printed(name) for name in named_runs(comparison)}
    for trial in (trial for trial in comparison.trials if trial.runs):
        (name, value), *others = trial.setting.items()
        label = " ".join([names[trial.optimizer], *(f"{key}={other}" for key, other in others)])
        speed = np.mean([run.images_per_second for run in trial.runs])
        lines.setdefault(label, []).append((f"{name}={value}", trial.mean_avg, speed))
    for label, points in lines.items():
        places, *measured = zip(*points, strict=True)
        for axes, values in zip(panels, measured, strict=True):
            axes.plot(
                [p.replace("$", "") for p in places], values, "o-", label=label.replace("$", "")
            )
    panels[0].set(ylabel="Avg accuracy (%)")
    panels[1].set(ylabel="Training images a second", ylim=(0, None))
    add_legend(figure, panels[0])
    return figure
