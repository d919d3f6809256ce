"""The saved results as one table. An experiment that is not finished has no row."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import markdown
from benchmarks.published import cifar, samformer

_HEAD = "Experiment", "Source", "Published", "Ours", "Gradients", "Command"
_SAMFORMER = {
    samformer.SAM: {96: 0.381, 192: 0.409, 336: 0.423, 720: 0.427},
    samformer.ADAM: {96: 0.509, 720: 0.601},
}
_SAMFORMER_COMMAND = "`python -m benchmarks.published --ett ETTh1.csv`"


def _mean(values: Sequence[float], digits: int) -> str:
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}"


def _forecasting_rows(results: Path) -> Iterator[list[str]]:
    files = {horizon: samformer.file_of(results, horizon) for horizon in samformer.HORIZONS}
    for arm in samformer.ARMS:
        runs = [
            [run for run in samformer.read(file) if run.arm == arm and run.seed < samformer.SEEDS]
            for file in files.values()
        ]
        if any(len(of_horizon) < samformer.SEEDS for of_horizon in runs):
            continue
        figures = _SAMFORMER.get(arm, {})
        theirs = ", ".join(str(figures.get(horizon, "–")) for horizon in files) if figures else ""
        ours = ", ".join(f"{np.mean([run.test for run in seeds]):.3f}" for seeds in runs)
        gradients = np.mean([run.gradients for seeds in runs for run in seeds])
        source = "Ilbert et al., 2024" if figures else ""
        yield [f"SAMformer: {arm}", source, theirs, ours, f"{gradients:.2f}", _SAMFORMER_COMMAND]


def _cifar_rows(results: Path) -> Iterator[list[str]]:
    for name, experiment in cifar.EXPERIMENTS.items():
        runs = cifar.saved(results, name)
        if not runs:
            continue
        theirs = " / ".join("–" if math.isnan(x) else f"{x:.2f}" for x in experiment.figures)
        ours = " / ".join(_mean([getattr(run, key) for run in runs], 2) for key in ("avg", "last"))
        gradients = np.mean([run.grad_evals_per_step for run in runs])
        cost = f"{gradients:.2f}" if gradients else ""
        command = f"`cflat run {experiment.options}`"
        yield [experiment.title, experiment.source, theirs, ours, cost, command]


def table(results: Path) -> str:
    return markdown.table([_HEAD, *_forecasting_rows(results), *_cifar_rows(results)])
