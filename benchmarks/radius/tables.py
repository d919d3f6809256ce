"""The saved scores as tables, measured against the two targets."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.radius.catalogue import DEVELOPMENT, HELD_OUT, PROBLEMS
from benchmarks.radius.protocol import BASE, OURS, SWEPT, TRIAL, Run, read
from benchmarks.study.tables import MARKS
from cflat_jax.report.cells import Table
from cflat_jax.report.differences import Estimate

_MOST_POINTS = 1
_MOST_PERCENT = 2
_OF_THE_SWEEP = 0.8


class Found(NamedTuple):
    """One problem's runs."""

    runs: list[Run]
    is_error: bool

    def scores(self, arm: str) -> np.ndarray:
        return np.array([run.score for run in self.runs if run.arm == arm])

    def gain(self, arm: str) -> Estimate:
        """In points, or in percent of the base optimizer's error."""
        gaps = self.scores(arm) - self.scores(BASE)
        return Estimate.of(list(-100 * gaps / self.scores(BASE).mean() if self.is_error else gaps))

    def cell(self, arm: str) -> str:
        gain = self.gain(arm)
        if math.isnan(gain.mean):
            return "diverged"
        return f"{gain.mean:+.1f}{'%' * self.is_error}{MARKS.get(gain.verdict, '')}"

    def is_harmless(self, arm: str) -> bool:
        return self.gain(arm).mean >= -(_MOST_PERCENT if self.is_error else _MOST_POINTS)

    def matches_sweep(self, arm: str) -> bool:
        return self.gain(arm).mean >= _OF_THE_SWEEP * self.gain(SWEPT).mean

    def gradients(self, arm: str) -> float:
        if arm == SWEPT:
            return sum(run.gradients for run in self.runs if run.arm == TRIAL)
        return float(np.mean([run.gradients for run in self.runs if run.arm == arm]))


def _count(flags: Iterable[bool]) -> str:
    listed = list(flags)
    return f"{sum(listed)} of {len(listed)}"


def _table(title: str, found: dict[str, Found]) -> Table:
    arms, problems = [SWEPT, *OURS], found.values()
    tunable = [one for one in problems if one.gain(SWEPT).verdict == "better"]
    rows = [
        [name, f"{one.scores(BASE).mean():.3g}", *map(one.cell, arms)]
        for name, one in found.items()
    ]
    costs = (f"{np.mean([one.gradients(arm) for one in problems]):.2f}" for arm in arms)
    harmless = (_count(one.is_harmless(arm) for one in problems) for arm in OURS)
    matching = (_count(one.matches_sweep(arm) for one in tunable) for arm in OURS)
    rows += [
        ["Gradients", "1.00", *costs],
        ["Does no harm", "", "", *harmless],
        ["Matches the sweep", "", "", *matching],
    ]
    return Table("radius", title, ["", BASE, *arms], rows)


def tables(folder: Path) -> list[Table]:
    """Leaves out the problems that are not finished."""
    found = {name: Found(read(folder / f"{name}.csv"), e.is_error) for name, e in PROBLEMS.items()}
    made = []
    for title, group in (("Held out", HELD_OUT), ("Development", DEVELOPMENT)):
        finished = [name for name in group if len(found[name].scores(SWEPT)) == group[name].seeds]
        if finished:
            made.append(_table(title, {name: found[name] for name in finished}))
    return made
