"""What the study found, as tables and a plot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.study.arms import ARMS, CFLAT, FITTED, SGD, TUNED, TURBO, UNTRIGGERED
from benchmarks.study.scores import Arms, Score, Tested
from benchmarks.study.settings import SETTINGS
from cflat_jax.report.cells import Number, Table
from cflat_jax.report.differences import Estimate
from cflat_jax.report.style import OPTIMIZER_COLOURS, new_figure

Found = Mapping[str, Arms]
"""By the names of the settings."""
MARKS = {"better": " ▲", "worse": " ▼"}


def _mean(tested: Tested) -> Score:
    """A run that failed leaves its arm without figures, rather than with flattering ones."""
    return Score(*np.mean(tested.scores, 0))


def _gain(arms: Arms, arm: str) -> Estimate:
    pairs = zip(arms[arm].scores, arms[SGD].scores, strict=True)
    return Estimate.of([ours.avg - plain.avg for ours, plain in pairs])


def _cell(arms: Arms, arm: str) -> str:
    if arm not in arms:
        return ""
    if arm == SGD:
        return Number(_mean(arms[arm]).avg, ".1f")
    gain = _gain(arms, arm)
    if math.isnan(gain.mean):
        return "diverged"
    return gain.cell("+.1f") + MARKS.get(gain.verdict, "")


def _costs(found: Found, arm: str) -> str:
    costs = [_mean(arms[arm]).gradients for arms in found.values() if arm in arms]
    return "–".join(dict.fromkeys(f"{cost:.2f}" for cost in (np.nanmin(costs), np.nanmax(costs))))


def _gains(title: str, found: Found, settings: Sequence[str]) -> Table:
    shown = {name: found[name] for name in settings if name in found}
    rows = [
        [arm, _costs(shown, arm), *(_cell(arms, arm) for arms in shown.values())]
        for arm in ARMS
        if any(arm in arms for arms in shown.values())
    ]
    return Table("gains", title, ["", "Gradients a step", *shown], rows)


def _caches(found: Found) -> Table:
    rows = []
    for name, arms in found.items():
        for arm in filter(arms.__contains__, (FITTED, UNTRIGGERED)):
            mean = _mean(arms[arm])
            beta = arms[TUNED].options["beta"] if TUNED in arms else ""
            rows.append([name, Number(mean.cosine), Number(mean.size), str(beta)])
    head = ["Problem", "Cosine", "Size", "The β that tuning chose"]
    return Table("caches", "How well the cache predicts", head, rows)


_WRONG_LABELS = "wrong-labels", "wrong-labels-tasks", "fashion-noise-long"
_CLEAN_LABELS = (
    "fashion",
    "fashion-long-tasks",
    "fashion-few-exemplars",
    "cifar-memo",
    "cifar-ease",
)


def tables(found: Found) -> list[Table]:
    made = [
        _gains("Wrong labels", found, _WRONG_LABELS),
        _gains("Clean labels", found, _CLEAN_LABELS),
        _caches(found),
    ]
    return [table for table in made if table.rows]


def figure(found: Found) -> Any:
    """Plots each optimizer's gain over SGD against its cost, with 95% intervals."""
    names = [name for name in (*_WRONG_LABELS, "fashion") if name in found]
    whole, panels = new_figure(
        "study", "Accuracy against cost", math.ceil(len(names) / 2), 2, 2.4, width=9
    )
    handles: dict[str, Any] = {}
    for axes, name in zip(panels, names, strict=False):
        arms = found[name]
        epochs = SETTINGS[name].options["epochs"]
        for number, arm in enumerate(ARMS):
            if arm in arms:
                gain = _gain(arms, arm)
                length = arms[arm].options.get("epochs", epochs) / epochs
                cost = _mean(arms[arm]).gradients * length
                look = _look(number, is_turbo=arm == TURBO)
                handles[arm] = axes.errorbar(cost, gain.mean, gain.margin, elinewidth=0.6, **look)
        axes.axhline(0, color="grey", linewidth=1)
        axes.set(title=name, xlabel="Gradients ÷ SGD's", ylabel="Points above SGD", xlim=(0, 4.3))
    shown = [arm for arm in ARMS if arm in handles]
    whole.legend([handles[arm] for arm in shown], shown, loc="outside right center", fontsize=9)
    return whole


def headline(found: Found) -> Any:
    """Plots Turbo beside C-Flat on every problem that has both: gradients, and gain over SGD."""
    names = [name for name in (*_CLEAN_LABELS, *_WRONG_LABELS) if TURBO in found.get(name, ())]
    whole, (costs, gains) = new_figure("headline", "", 1, 2, 4.1, width=9)
    turbo = OPTIMIZER_COLOURS["turbo"]
    colours = {CFLAT: OPTIMIZER_COLOURS["cflat"], TURBO: turbo, TUNED: f"{turbo}70"}  # Paler.
    for (arm, colour), shift in zip(colours.items(), (-0.27, 0, 0.27), strict=True):
        places = np.arange(len(names)) + shift
        gradients = [_mean(found[name][arm]).gradients for name in names]
        bars = costs.barh(places, gradients, 0.25, color=colour, label=arm)
        costs.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        estimates = [_gain(found[name], arm) for name in names]
        means, margins = [e.mean for e in estimates], [e.margin or 0 for e in estimates]
        gains.errorbar(means, places, xerr=margins, fmt="o", color=colour, markersize=5)
    limits = len(names) - 0.5, -0.5
    costs.set(xlabel="Gradients a step", xlim=(0, 4.6), ylim=limits)
    costs.set_yticks(range(len(names)), names)
    gains.set(xlabel="Points of accuracy above SGD, with 95% intervals", ylim=limits)
    gains.set_yticks(range(len(names)), [])
    gains.axvline(0, color="grey", linewidth=1)
    whole.legend(loc="outside lower center", ncols=3, frameon=False)
    return whole


def _look(number: int, is_turbo: bool) -> dict[str, Any]:
    if is_turbo:
        return {"fmt": "*", "color": "black", "markersize": 13, "zorder": 4}
    return {"fmt": "osD^v"[number % 5], "color": f"C{number % 9}", "markersize": 6, "zorder": 3}
