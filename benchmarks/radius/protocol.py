"""Runs one problem: the base optimizer, a sweep of it, and ours with nothing tuned."""

import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import optax

import cflat_jax
from benchmarks.radius.problem import Problem
from benchmarks.rows import read_rows, write_rows
from cflat_jax.trial import trainer

BASE = "AdamW"
SWEPT = "Sweep"
TRIAL = "trial"
OURS: dict[str, tuple[Callable[[], optax.GradientTransformation], float]] = {
    "Turbo": (lambda: cflat_jax.cflat_turbo("auto"), 1),
    "Turbo, β 0.8": (lambda: cflat_jax.cflat_turbo("auto", beta=0.8), 1),
    "C-Flat": (lambda: cflat_jax.cflat("auto"), 1),
    "steady": (lambda: cflat_jax.steady("auto"), 1),
    "SAM": (lambda: cflat_jax.sam("auto"), 1),
    "SAM on a quarter": (lambda: cflat_jax.sam("auto"), 0.25),
}
"""Each optimizer, and its share."""
_LENGTHS = 0.125, 0.25, 0.5, 1, 2
_SHRINKAGES = 0, 1e-4, 1e-3, 1e-2
_TUNING_SEED = 1000


class Run(NamedTuple):
    """A line of a problem's CSV file."""

    arm: str
    length: float
    """Its steps, divided by the problem's."""
    shrinkage: float
    """The decay times the highest rate."""
    seed: int
    score: float
    """On the validation rows for a trial of the sweep, and otherwise on the test rows."""
    gradients: float
    """All of them, divided by those of the base optimizer's run."""


def read(file: Path) -> list[Run]:
    return read_rows(file, Run)


def complete(problem: Problem, seeds: int, is_error: bool, file: Path) -> None:
    """Adds to `file` the runs that it lacks."""
    known = {run[:4]: run for run in read(file)}
    score = jax.jit(problem.score)

    @functools.lru_cache(1)
    def compiled(arm: str, steps: int, shrinkage: float) -> Callable:
        make, share = OURS.get(arm, (lambda: None, 1))
        base = problem.base(steps, shrinkage / problem.rate)
        return trainer(problem.loss, base, make(), share=share)

    def run(arm: str, length: float, shrinkage: float, seed: int) -> Run:
        setting = arm, length, shrinkage, seed
        if setting not in known:
            steps = round(length * problem.steps)
            first = problem.init(jax.random.key(seed))
            trained = compiled(arm, steps, shrinkage)(first, problem.batches(seed, steps))
            rows = problem.data.validation if arm == TRIAL else problem.data.test
            figures = score(trained.params, rows), length * trained.gradients_per_step
            known[setting] = Run(*setting, *(float(f"{figure:.5g}") for figure in figures))
            write_rows(file, Run, known.values())
        return known[setting]

    def badness(trial: Run) -> float:
        if math.isnan(trial.score):
            return math.inf
        return trial.score if is_error else -trial.score

    for arm, seed in itertools.product((BASE, *OURS), range(seeds)):
        run(arm, 1, 0, seed)
    grid = itertools.product(_LENGTHS, _SHRINKAGES)
    best = min((run(TRIAL, *point, _TUNING_SEED) for point in grid), key=badness)
    for seed in range(seeds):
        run(SWEPT, best.length, best.shrinkage, seed)
