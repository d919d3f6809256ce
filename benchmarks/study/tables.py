"""What the study found, as tables."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from benchmarks.study.ledger import Score
from benchmarks.study.protocol import Arm
from benchmarks.study.settings import MAIN, SETTINGS, VANILLA
from cflat_jax.report.differences import Difference
from cflat_jax.report.tables import Table

Arms: TypeAlias = Mapping[str, Arm]


def _mean(arm: Arm) -> Score:
    """A run that diverged leaves its arm without figures, rather than with flattering ones."""
    return Score(*np.mean(arm.scores, 0))


def _numbers(values: Iterable[float], digits: int = 2) -> list[str]:
    return ["" if math.isnan(value) else f"{value:.{digits}f}" for value in values]


def _difference(arms: Arms, name: str, baseline: str) -> Difference:
    return Difference.of(arms[name].scores, arms[baseline].scores)  # type: ignore[arg-type]


def _gap(arms: Arms, name: str, baseline: str = VANILLA) -> str:
    if name == baseline or not {name, baseline} <= arms.keys():
        return ""
    gap = _difference(arms, name, baseline)
    if math.isnan(gap.mean):
        return "diverged"
    return str(gap) + {"better": " ▲", "worse": " ▼"}.get(gap.verdict, "")


def _of_setting(name: str, arms: Arms) -> Table:
    setting, baseline = SETTINGS[name], next(iter(arms))
    head = ["", "Rate", "ρ", "Avg %", "Last %", "Final loss", "Gradients a step"]
    head += ["Images/s"] * setting.is_timed + [f"Avg − {baseline}'s"]
    rows = [
        [
            label,
            *(str(arm.options.get(option, "")) for option in ("lr", "rho")),
            *_numbers((mean.avg, mean.last, mean.loss, mean.gradients)),
            *_numbers([mean.images_per_second] * setting.is_timed, 0),
            _gap(arms, label, baseline),
        ]
        for label, arm in arms.items()
        for mean in [_mean(arm)]
    ]
    return Table(name, name, head, rows)


def _overview(found: Mapping[str, Arms]) -> Table:
    rows = [
        [name, *_numbers([_mean(arms[VANILLA]).avg]), *(_gap(arms, arm) for arm in MAIN[1:])]
        for name, arms in found.items()
        if VANILLA in arms
    ]
    return Table("overview", "Against SGD", ["Setting", "SGD's Avg %", *MAIN[1:]], rows)


def _of_auto(found: Mapping[str, Arms]) -> Table:
    def kept(arms: Arms) -> str:
        gain, own = (_difference(arms, arm, VANILLA) for arm in ("C-Flat", "auto"))
        return f"{own.mean / gain.mean:.0%}" if gain.verdict == "better" else "no gain"

    head = ["Setting", "auto − Turbo", "auto, no trigger − C-Flat", "Share of C-Flat's gain"]
    rows = [
        [
            name,
            _gap(arms, "auto", "Turbo"),
            _gap(arms, "auto, no trigger", "C-Flat"),
            kept(arms),
            *_numbers([_mean(arms["auto"]).gradients]),
        ]
        for name, arms in found.items()
        if arms.keys() >= set(MAIN)
    ]
    return Table("auto", "auto against Turbo and C-Flat", [*head, "Gradients a step"], rows)


def _of_caches(found: Mapping[str, Arms]) -> Table:
    """Without a trigger, a cache is exactly k steps old when it is compared."""
    head = ["Setting", "Sharpness: cosine", "size", "Flatness: cosine", "size"]
    rows = [
        [name, *_numbers(_mean(arms["auto, no trigger"])[-4:])]
        for name, arms in found.items()
        if "auto, no trigger" in arms
    ]
    return Table("caches", "How well the caches predict", head, rows)


def tables(found: Mapping[str, Arms]) -> list[Table]:
    details = [_of_setting(name, arms) for name, arms in found.items() if len(arms) > 1]
    return [t for t in (_overview(found), _of_auto(found), _of_caches(found), *details) if t.rows]
