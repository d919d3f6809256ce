"""Plots of what happened during training, from the rows of curves.jsonl."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from cflat_jax.diagnostics.terms import RATIO_EDGES
from cflat_jax.report.cells import printed
from cflat_jax.report.style import OTHER_COLOURS, Look, add_legend, new_figure, plain, whole_ticks
from cflat_jax.training.probes import LANDSCAPE_OFFSETS

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]
_MANY_POINTS: dict[str, Any] = {"markersize": 2, "rasterized": True}
"""As shapes, a marker for every step would take megabytes."""
_MOST_POINTS = 100
_FOLLOWED = ("g", "g_0", "v_s", "v_f")
_TERMS = {"sharpness": OTHER_COLOURS[0], "flatness": OTHER_COLOURS[1]}


def training_figures(arms: Mapping[str, Rows], looks: Mapping[str, Look]) -> Iterator["Figure"]:
    """Returns all the figures that these rows allow. Their titles continue a caption."""

    def having(key: str) -> dict[str, Rows]:
        found = {name: [row for row in rows if key in row] for name, rows in arms.items()}
        return {name: rows for name, rows in found.items() if rows}

    if epochs := having("loss"):
        yield _convergence(epochs, looks)
    for name, rows in having("reuse").items():
        yield _reuse(name, rows)
        if "trace" in rows[0]:
            yield _trace(name, rows)
            yield _quantiles(name, rows)
    if measured := having("curvature"):
        yield _curvature(measured, looks)
    for name, rows in having("terms").items():
        yield _terms(name, rows)


def _mark_tasks(panels: Sequence["Axes"], rows: Rows) -> None:
    """The panels are stacked, and share their steps."""
    ends = list({row["task"]: row["steps"] for row in rows}.values())
    panels[-1].set_xlabel("Step (dotted lines end tasks)" if ends[:-1] else "Step")
    for axes in panels:
        for end in ends[:-1]:
            axes.axvline(end, color="grey", linestyle=":", linewidth=0.7)


def _convergence(arms: Mapping[str, Rows], looks: Mapping[str, Look]) -> "Figure":
    title = "training loss by epoch in the first run. Each task has a line of its own"
    figure, panels = new_figure("loss", title, 2, sharey=True)
    for name, rows in arms.items():
        # Each task has another loss, so a line from one to the next would mean nothing.
        for _, group in itertools.groupby(rows, lambda row: (row["task"], row.get("phase"))):
            epochs = list(group)
            look: Look = looks[name] | {"label": plain(name), "markevery": [-1]}
            for axes, unit in zip(panels, ("steps", "grad_evals"), strict=True):
                axes.plot([row[unit] for row in epochs], [row["loss"] for row in epochs], **look)
    panels[0].set(xlabel="Steps", ylabel="Loss")
    panels[1].set(xlabel="Gradients", ylabel="Loss")
    add_legend(figure, panels)
    return figure


def _reuse(name: str, rows: Rows) -> "Figure":
    title = f"the triggers and caches of {printed(name)}, by epoch"
    figure, panels = new_figure("reuse", title, 3, row_inches=1.0, sharex=True)
    for (term, colour), marker in zip(_TERMS.items(), "ox", strict=True):
        ratios = [("fired", "steps"), ("cosine", f"{term}_compared"), ("size", f"{term}_refreshed")]
        for axes, (total, count) in zip(panels, ratios, strict=True):
            counted = [row for row in rows if row["reuse"][count]]
            means = [row["reuse"][f"{term}_{total}"] / row["reuse"][count] for row in counted]
            steps = [row["steps"] for row in counted]
            axes.plot(steps, means, marker, color=colour, label=term.capitalize())
    panels[0].set(title="Share of steps that fire", ylim=(-0.05, 1.05))
    panels[1].set(title="Cosine between the cached and the true term", ylim=(-1.1, 1.1))
    panels[2].set(title="The true term's length ÷ the gradient's", ylim=(0, None))
    _mark_tasks(panels, rows)
    add_legend(figure, panels)
    return figure


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.concatenate([row["trace"][name] for row in rows])


def _steps(rows: Rows, counts: Sequence[int]) -> np.ndarray:
    ranges = (
        np.arange(row["steps"] - n, row["steps"]) for row, n in zip(rows, counts, strict=True)
    )
    return np.concatenate(list(ranges))


def _trace(name: str, rows: Rows) -> "Figure":
    figure, panels = new_figure(
        "steps", f"every step of {printed(name)}", 2, row_inches=1.3, sharex=True
    )
    steps = _steps(rows, [len(row["trace"]["loss"]) for row in rows])
    watched = {"sharpness": ("gradient_norm", "‖g‖"), "flatness": ("proxy_gradient_norm", "‖g₀‖")}
    for axes, (term, (key, symbol)) in zip(panels, watched.items(), strict=True):
        norms = _column(rows, key)
        fired, refreshed = (
            _column(rows, f"{term}_{event}") > 0 for event in ("fired", "refreshed")
        )
        axes.semilogy(steps, norms, color="grey", linewidth=0.4)
        events = {"Refreshed": (refreshed, "o"), "Reused": (fired & ~refreshed, "x")}
        for colour, (label, (chosen, marker)) in zip(
            OTHER_COLOURS[2:], events.items(), strict=False
        ):
            axes.plot(
                steps[chosen], norms[chosen], marker, color=colour, label=label, **_MANY_POINTS
            )
        axes.set(ylabel=symbol, title=f"The {term} term")
    _mark_tasks(panels, rows)
    add_legend(figure, panels)
    return figure


def _quantiles(name: str, rows: Rows) -> "Figure":
    """The trigger assumes that squared norms are roughly normal (Figure 4)."""
    title = f"the squared norms of {printed(name)} against a normal distribution"
    figure, panels = new_figure("norms", title, 1, 2, 1.4)
    for axes, key, symbol in zip(
        panels, ("gradient_norm", "proxy_gradient_norm"), ("‖g‖²", "‖g₀‖²"), strict=True
    ):
        tasks = sorted({rows[0]["task"], rows[-1]["task"]})
        for task, colour in zip(tasks, OTHER_COLOURS, strict=False):
            values = np.sort(_column([row for row in rows if row["task"] == task], key) ** 2)
            normal = [
                NormalDist().inv_cdf((rank + 0.5) / len(values)) for rank in range(len(values))
            ]
            axes.plot(
                normal,
                (values - values.mean()) / (values.std() or 1),
                ".",
                **_MANY_POINTS,
                color=colour,
                label=f"Task {task + 1}",
            )
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        axes.set(xlabel="Normal quantile", ylabel=f"{symbol}, standardised")
    add_legend(figure, panels)
    return figure


def _curvature(arms: Mapping[str, Rows], looks: Mapping[str, Look]) -> "Figure":
    figure, panels = new_figure(
        "curvature", "curvature after each task, on one training batch", 2, 2, 1.35
    )
    for name, rows in arms.items():
        for axes, key in zip(panels, ("sharpness", "flatness", "top_eigenvalue"), strict=False):
            values = [row["curvature"][key] for row in rows]
            axes.plot([row["task"] + 1 for row in rows], values, label=plain(name), **looks[name])
            axes.set(xlabel="Task", title=key.replace("_", " ").capitalize())
            whole_ticks(axes.xaxis)
        landscape = rows[-1]["curvature"]["landscape"]
        line: Look = looks[name] | {"marker": ""}
        panels[3].plot(LANDSCAPE_OFFSETS, landscape, **line)
    panels[3].set(xlabel="A random direction", title="Final loss")
    add_legend(figure, panels)
    return figure


def _in_blocks(steps: np.ndarray, values: np.ndarray) -> tuple[list[float], list[float]]:
    """Takes the medians of neighbouring steps, since a column has no room for every one."""
    measured = np.flatnonzero(np.isfinite(values))
    blocks = np.array_split(measured, min(_MOST_POINTS, len(measured))) if len(measured) else []
    return [steps[block].mean() for block in blocks], [np.median(values[b]) for b in blocks]


def _terms(name: str, rows: Rows) -> "Figure":
    """Figures 3, 4 and 7, with cosines beside the distances."""
    title = (
        f"C-Flat's exact terms along the way of {printed(name)}, as medians of neighbouring steps"
    )
    figure, panels = new_figure("terms", title, 5, row_inches=1.2)
    probed = [step for row in rows for step in row["terms"]]
    steps = _steps(rows, [len(row["terms"]) for row in rows])
    titles = {
        "norm": "Norm",
        "distance": "Distance to 5 steps before",
        "cosine": "Cosine with 5 steps before",
    }
    for axes, (key, title) in zip(panels, titles.items(), strict=False):
        for vector, colour in zip(_FOLLOWED, OTHER_COLOURS, strict=False):
            values = np.array([step[f"{vector}_{key}"] for step in probed], float)
            axes.plot(*_in_blocks(steps, values), linewidth=0.8, color=colour, label=f"${vector}$")
        axes.set(title=title, yscale="linear" if key == "cosine" else "log")
    panels[0].legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1.2), frameon=False)
    _mark_tasks(panels[:3], rows)
    first_task = [row for row in rows if row["task"] == rows[0]["task"] and not row["phase"]]
    ratios = {"sharpness_ratios": "log $|(g_s - g) / g|$", "flatness_ratios": "log $|g_f / g_s|$"}
    for axes, (key, label) in zip(panels[3:], ratios.items(), strict=False):
        for row, colour in zip((first_task[0], first_task[-1]), OTHER_COLOURS[4:], strict=False):
            counts = np.sum([step[key] for step in row["terms"]], 0)
            axes.stairs(
                counts / max(counts.sum(), 1),
                RATIO_EDGES,
                color=colour,
                label=f"Epoch {row['epoch'] + 1}",
            )
        axes.set(xlabel=label, ylabel="Share", title="Correction ratio, first task")
    panels[3].legend(frameon=False)
    return figure
