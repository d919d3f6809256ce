"""What the study found, as tables and a plot."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.study.scores import Arms, Score
from benchmarks.study.settings import ARMS, CFLAT, STEADY, STEERED, TURBO, VANILLA
from cflat_jax.report.cells import Number, Table
from cflat_jax.report.differences import Estimate
from cflat_jax.report.plots import new_figure


def _mean(scores: list[Score]) -> Score:
    """A run that failed leaves its arm without figures, rather than with flattering ones."""
    return Score(*np.mean(scores, 0))


def _gain(arms: Arms, name: str) -> Estimate:
    return Estimate.of([a.avg - b.avg for a, b in zip(arms[name], arms[VANILLA], strict=True)])


def _cell(arms: Arms, name: str) -> str:
    if name not in arms:
        return ""
    if name == VANILLA:
        return Number(_mean(arms[name]).avg)
    if math.isnan((gain := _gain(arms, name)).mean):
        return "diverged"
    return gain.cell() + {"better": " ▲", "worse": " ▼"}.get(gain.verdict, "")


def _costs(found: Mapping[str, Arms], name: str) -> str:
    costs = [_mean(arms[name]).gradients for arms in found.values() if name in arms]
    return "–".join(dict.fromkeys(f"{cost:.2f}" for cost in (np.nanmin(costs), np.nanmax(costs))))


def _compared(found: Mapping[str, Arms]) -> dict[str, Arms]:
    return {name: arms for name, arms in found.items() if TURBO in arms}


def _optimizers(found: Mapping[str, Arms]) -> Table:
    rows = [
        [arm, _costs(found, arm), *(_cell(arms, arm) for arms in found.values())]
        for arm in ARMS
        if any(arm in arms for arms in found.values())
    ]
    return Table("optimizers", "Against SGD", ["", "Gradients a step", *found], rows)


def _shares(found: Mapping[str, Arms]) -> Table:
    def share(arms: Arms, arm: str) -> str:
        return f"{_gain(arms, arm).mean / _gain(arms, CFLAT).mean:.0%}" if arm in arms else ""

    with_cflat = {name: arms for name, arms in found.items() if {VANILLA, CFLAT} <= arms.keys()}
    gaining = {n: arms for n, arms in with_cflat.items() if _gain(arms, CFLAT).verdict == "better"}
    rows = [
        [arm, *(share(arms, arm) for arms in gaining.values())]
        for arm in ARMS
        if arm.startswith(("Turbo", STEADY, STEERED))
        if any(arm in arms for arms in gaining.values())
    ]
    return Table("shares", "Share of C-Flat's gain", ["", *gaining], rows)


def _further(found: Mapping[str, Arms]) -> Table:
    shown = [VANILLA, CFLAT, STEERED]
    rows = [
        [name, *(_cell(arms, arm) for arm in shown)]
        for name, arms in found.items()
        if VANILLA in arms and TURBO not in arms
    ]
    return Table("further", "Further settings", ["Setting", *shown], rows)


def _chosen(found: Mapping[str, Arms]) -> Table:
    def value(arms: Arms, arm: str, name: str) -> str:
        return f"{getattr(arms[arm][0], name):g}" if arm in arms else ""

    columns = {"Rate": (VANILLA, "lr"), "ρ": (CFLAT, "rho"), "MSAM's ρ": ("MSAM", "rho")}
    columns |= {"Fewer epochs": ("SGD, fewer epochs", "epochs")}
    columns |= {"Matched rate": ("SGD, Turbo's step length", "lr")}
    rows = [
        [name, str(len(arms[VANILLA])), *(value(arms, *column) for column in columns.values())]
        for name, arms in found.items()
    ]
    return Table("chosen", "What was chosen", ["Setting", "Seeds", *columns], rows)


def _caches(found: Mapping[str, Arms]) -> Table:
    rows = [
        [name, Number(mean.cosine), Number(mean.size)]
        for name, arms in found.items()
        for arm in ("Turbo, auto", "Turbo, auto, no trigger")
        if arm in arms
        for mean in [_mean(arms[arm])]
    ]
    return Table("caches", "How well the cache predicts", ["Setting", "Cosine", "Size"], rows)


def tables(found: Mapping[str, Arms]) -> list[Table]:
    compared = _compared(found)
    made = _optimizers(compared), _shares(found), _further(found), _caches(found)
    return [table for table in (*made, _chosen(compared)) if table.rows]


def figure(found: Mapping[str, Arms]) -> Any:
    """Each optimizer's gain over SGD against its cost, with 95% intervals."""
    compared = _compared(found)
    whole, panels = new_figure("Accuracy against cost", 3, -(-len(compared) // 3))
    handles = {}
    for axes, (name, arms) in zip(panels, compared.items(), strict=False):
        plain = _mean(arms[VANILLA])
        for number, arm in enumerate(ARMS):
            if arm in arms:
                gain, mean, is_ours = _gain(arms, arm), _mean(arms[arm]), arm == STEERED
                handles[arm] = axes.errorbar(
                    mean.gradients * mean.epochs / plain.epochs,
                    gain.mean,
                    gain.margin,
                    fmt="*" if is_ours else "osD^v"[number % 5],
                    color="black" if is_ours else f"C{number % 9}",
                    markersize=13 if is_ours else 6,
                    elinewidth=0.6,
                    zorder=3 + is_ours,
                )
        axes.axhline(0, color="grey", linewidth=1)
        axes.set(
            title=name, xlabel="Gradients ÷ SGD's", ylabel="Avg − SGD's, points", xlim=(0, 4.3)
        )
    for axes in panels[len(compared) :]:
        axes.axis("off")
    panels[-1].legend(
        [handles[a] for a in ARMS if a in handles],
        [a for a in ARMS if a in handles],
        loc="center",
        fontsize="small",
    )
    return whole
