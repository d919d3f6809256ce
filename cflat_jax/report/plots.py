"""Plots of accuracy and cost."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np

from cflat_jax.report.comparisons import title_of
from cflat_jax.report.labels import axis_labels
from cflat_jax.report.tables import evaluation_table
from cflat_jax.storage.results import Comparison, Evaluation, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(
    title: str, columns: int, rows: int = 1, **sharing: Any
) -> tuple["Figure", list[Any]]:
    # Slow to import. A bare Figure needs no display and leaves pyplot's state alone.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(min(11, 5.5 * columns), 0.5 + 3.2 * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure, panels


def whole_ticks(axis: Any) -> None:
    axis.get_major_locator().set_params(integer=True)


def png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def _finished(comparison: Comparison) -> dict[str, list[Results]]:
    """Returns the finished runs, by labels that Matplotlib does not take for formulas."""
    return {name.replace("$", r"\$"): runs for name, runs in comparison.runs.items() if runs}


def _by(by: str) -> str:
    return f"by the {by.replace('-', ' ')}"


def comparison_figure(comparison: Comparison, by: str = "classifier") -> "Figure":
    """Plots accuracy through the tasks, and accuracy against cost."""
    arms = _finished(comparison)
    first = max(comparison.runs.values(), key=len)
    figure, (curves, speed, cost) = new_figure(f"{title_of(comparison)}, {_by(by)}", 3)
    by_domain = first[0].config["setting"] == "dil"
    for position, (name, runs) in enumerate(arms.items()):
        style = {"color": f"C{position}", "marker": "osD^vP*"[position % 7]}
        classes = np.cumsum(np.ones_like(runs[0].task_sizes) if by_domain else runs[0].task_sizes)
        accuracy = np.array([run.stage_accuracy for run in runs])
        curves.plot(classes, accuracy.mean(0), label=name, **style)
        low = accuracy.min(0)
        high = accuracy.max(0)
        curves.fill_between(classes, low, high, color=style["color"], alpha=0.15, lw=0)
        speed.scatter([run.images_per_second for run in runs], [run.avg for run in runs], **style)
        cost.scatter([run.grad_evals for run in runs], [run.avg for run in runs], **style)
    if controls := [run for runs in comparison.controls.values() for run in runs]:
        points = [run.grad_evals for run in controls], [run.avg for run in controls]
        cost.scatter(*points, color="C0", facecolors="none", label="vanilla, more epochs")
        cost.legend()

    band = f"Mean and range of {len(first)} runs" if len(first) > 1 else "One seed"
    curves.set(
        xlabel=f"{'Domains' if by_domain else 'Classes'} seen", ylabel="Accuracy (%)", title=band
    )
    whole_ticks(curves.xaxis)
    figure.legend(*curves.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.set_figheight(figure.get_figheight() + 0.25 * -(-len(arms) // 4))
    for axes, label in ((speed, "Training images a second"), (cost, "Gradients in all")):
        axes.margins(0.15)
        axes.set(xlabel=label, ylabel="Avg accuracy (%)", title="Each run")
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", nbins=4)
    return figure


def matrix_figure(comparison: Comparison, by: str) -> "Figure":
    arms = _finished(comparison)
    columns = min(len(arms), 4)
    figure, panels = new_figure(
        f"Accuracy on each task (%), {_by(by)}", columns, -(-len(arms) // columns)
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
        axes.set(title=name, xlabel="Tested task", ylabel="After task")
        axes.grid(False)
        whole_ticks(axes.xaxis)
        whole_ticks(axes.yaxis)
    figure.colorbar(image, ax=panels, shrink=0.8)
    return figure


def confusion_figure(evaluation: Evaluation) -> "Figure":
    figure, (axes,) = new_figure(evaluation_table(evaluation).title, 1)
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
    figure, panels = new_figure("The sweep, on the validation split", 2)
    lines: dict[str, list[Any]] = {}
    for trial in (trial for trial in comparison.trials if trial.runs):
        (name, value), *others = trial.setting.items()
        label = " ".join([trial.optimizer, *(f"{key}={other}" for key, other in others)])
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
    panels[0].legend(fontsize="small")
    return figure
