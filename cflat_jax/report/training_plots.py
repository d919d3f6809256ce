"""Plots of what happened during training, from the rows of curves.jsonl."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from cflat_jax.diagnostics.terms import RATIO_EDGES
from cflat_jax.report.cells import printed
from cflat_jax.report.plots import add_legend, new_figure, plain, whole_ticks
from cflat_jax.training.probes import LANDSCAPE_OFFSETS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]
_MANY_POINTS: dict[str, Any] = {"markersize": 4, "rasterized": True}
"""As shapes, a marker for every step would take megabytes."""
_FOLLOWED = ("g", "g_0", "v_s", "v_f")


def training_figures(arms: Mapping[str, Rows]) -> Iterator["Figure"]:
    """Returns all the figures that these rows allow."""

    def having(key: str) -> dict[str, Rows]:
        found = {name: [row for row in rows if key in row] for name, rows in arms.items()}
        return {name: rows for name, rows in found.items() if rows}

    if epochs := having("loss"):
        yield _convergence(epochs)
    for name, rows in having("reuse").items():
        yield _reuse(name, rows)
        if "trace" in rows[0]:
            yield _trace(name, rows)
            yield _quantiles(name, rows)
    if measured := having("curvature"):
        yield _curvature(measured)
    for name, rows in having("terms").items():
        yield _terms(name, rows)


def _mark_tasks(panels: Sequence[Any], rows: Rows) -> None:
    ends = list({row["task"]: row["steps"] for row in rows}.values())
    for axes in panels:
        axes.set_xlabel("Step (dotted lines end tasks)")
        for end in ends[:-1]:
            axes.axvline(end, color="grey", linestyle=":", linewidth=1)


def _convergence(arms: Mapping[str, Rows]) -> "Figure":
    figure, panels = new_figure("loss", "Training loss by epoch", 2, sharey=True)
    for name, rows in arms.items():
        for axes, unit in zip(panels, ("steps", "grad_evals"), strict=True):
            axes.plot([row[unit] for row in rows], [row["loss"] for row in rows], label=plain(name))
    panels[0].set(xlabel="Steps", ylabel="Loss")
    panels[1].set(xlabel="Gradients")
    add_legend(figure, panels[0])
    return figure


def _reuse(name: str, rows: Rows) -> "Figure":
    figure, panels = new_figure("reuse", f"{printed(name)}: triggers and caches, by epoch", 3)
    for term in ("sharpness", "flatness"):
        ratios = [("fired", "steps"), ("cosine", f"{term}_compared"), ("size", f"{term}_refreshed")]
        for axes, (total, count) in zip(panels, ratios, strict=True):
            counted = [row for row in rows if row["reuse"][count]]
            means = [row["reuse"][f"{term}_{total}"] / row["reuse"][count] for row in counted]
            axes.plot([row["steps"] for row in counted], means, ".", label=term)
    panels[0].set(title="Share of steps that fire", ylim=(-0.03, 1.03))
    panels[1].set(title="Cosine of cache and truth", ylim=(-1, 1))
    panels[2].set(title="True size ÷ gradient's", ylim=(0, None))
    panels[0].legend()
    _mark_tasks(panels, rows)
    return figure


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.concatenate([row["trace"][name] for row in rows])


def _steps(rows: Rows, counts: Sequence[int]) -> np.ndarray:
    ranges = (
        np.arange(row["steps"] - n, row["steps"]) for row, n in zip(rows, counts, strict=True)
    )
    return np.concatenate(list(ranges))


def _trace(name: str, rows: Rows) -> "Figure":
    figure, panels = new_figure("steps", f"{printed(name)}: every step", 1, 2, sharex=True)
    figure.set_size_inches(9, 5)
    steps = _steps(rows, [len(row["trace"]["loss"]) for row in rows])
    watched = {"sharpness": ("gradient_norm", "‖g‖"), "flatness": ("proxy_gradient_norm", "‖g_0‖")}
    for axes, (term, (key, symbol)) in zip(panels, watched.items(), strict=True):
        norms = _column(rows, key)
        fired, refreshed = (
            _column(rows, f"{term}_{event}") > 0 for event in ("fired", "refreshed")
        )
        axes.semilogy(steps, norms, color="grey", linewidth=0.7)
        for chosen, marker, label in (
            (refreshed, "o", "refreshed"),
            (fired & ~refreshed, "x", "reused"),
        ):
            axes.plot(steps[chosen], norms[chosen], marker, **_MANY_POINTS, label=f"{term} {label}")
        axes.set(ylabel=symbol)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    _mark_tasks(panels, rows)
    panels[0].set_xlabel("")
    return figure


def _quantiles(name: str, rows: Rows) -> "Figure":
    """The trigger assumes that squared norms are roughly normal (Figure 4)."""
    title = f"{printed(name)}: squared norms against a normal distribution"
    figure, panels = new_figure("norms", title, 2)
    for axes, key, symbol in zip(
        panels, ("gradient_norm", "proxy_gradient_norm"), ("‖g‖²", "‖g_0‖²"), strict=True
    ):
        for task in sorted({rows[0]["task"], rows[-1]["task"]}):
            values = np.sort(_column([row for row in rows if row["task"] == task], key) ** 2)
            normal = [
                NormalDist().inv_cdf((rank + 0.5) / len(values)) for rank in range(len(values))
            ]
            axes.plot(
                normal,
                (values - values.mean()) / (values.std() or 1),
                ".",
                **_MANY_POINTS,
                label=f"task {task + 1}",
            )
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        axes.set(xlabel="Normal quantile", ylabel=f"{symbol}, standardised")
    panels[0].legend()
    return figure


def _curvature(arms: Mapping[str, Rows]) -> "Figure":
    figure, panels = new_figure("curvature", "Curvature after each task, on one training batch", 4)
    for name, rows in arms.items():
        for axes, key in zip(panels, ("sharpness", "flatness", "top_eigenvalue"), strict=False):
            values = [row["curvature"][key] for row in rows]
            axes.plot([row["task"] + 1 for row in rows], values, "o-", label=plain(name))
            axes.set(xlabel="Task", title=key.replace("_", " ").capitalize())
            whole_ticks(axes.xaxis)
        panels[3].plot(LANDSCAPE_OFFSETS, rows[-1]["curvature"]["landscape"])
    panels[3].set(xlabel="Along a random direction", title="Final loss")
    add_legend(figure, panels[0])
    return figure


def _terms(name: str, rows: Rows) -> "Figure":
    """Figures 3, 4 and 7, with cosines beside the distances."""
    title = f"{printed(name)}: C-Flat's exact terms along the way"
    figure, panels = new_figure("terms", title, 3, 2)
    probed = [step for row in rows for step in row["terms"]]
    steps = _steps(rows, [len(row["terms"]) for row in rows])
    titles = {
        "norm": "Norm",
        "distance": "Distance to 5 steps before",
        "cosine": "Cosine with 5 steps before",
    }
    for axes, (key, title) in zip(panels, titles.items(), strict=False):
        for vector in _FOLLOWED:
            values = np.array([step[f"{vector}_{key}"] for step in probed], float)
            axes.plot(steps, values, linewidth=0.8, label=vector)
        axes.set(title=title, yscale="linear" if key == "cosine" else "log")
    panels[0].legend()
    _mark_tasks(panels[:3], rows)
    first_task = [row for row in rows if row["task"] == rows[0]["task"] and not row["phase"]]
    ratios = {"sharpness_ratios": "log |(g_s − g) / g|", "flatness_ratios": "log |g_f / g_s|"}
    for axes, (key, label) in zip(panels[3:], ratios.items(), strict=False):
        for row in (first_task[0], first_task[-1]):
            counts = np.sum([step[key] for step in row["terms"]], 0)
            axes.stairs(
                counts / max(counts.sum(), 1), RATIO_EDGES, label=f"epoch {row['epoch'] + 1}"
            )
        axes.set(xlabel=label, ylabel="Share of entries", title="Correction ratio, first task")
    panels[3].legend()
    panels[5].set_visible(False)
    return figure
