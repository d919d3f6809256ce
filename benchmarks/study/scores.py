"""What is kept of each test run: a line in its setting's CSV file."""

import csv
import math
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from cflat_jax.experiment import Results


class Score(NamedTuple):
    """All NaN for a run that failed."""

    lr: float = math.nan
    rho: float = math.nan
    epochs: float = math.nan
    seed: float = math.nan
    avg: float = math.nan
    last: float = math.nan
    gradients: float = math.nan
    """For each step."""
    cosine: float = math.nan
    """Of Turbo's sharpness cache with the component that replaces it."""
    size: float = math.nan
    """Of that component, relative to the gradient."""

    @classmethod
    def of(cls, run: Results) -> Self:
        term = run.reuse and run.reuse.sharpness
        values = [run.config.get(name) for name in ("lr", "rho", "epochs", "seed")]
        values += [run.avg, run.last, run.grad_evals_per_step]
        values += [term.cosine, term.relative_size] if term else []
        return cls(*(value if isinstance(value, int | float) else math.nan for value in values))


Arms: TypeAlias = dict[str, list[Score]]
"""A score for each seed."""


def write(file: Path, arms: Arms) -> None:
    rows = [[arm, *(f"{v:.4g}" for v in score)] for arm, own in arms.items() for score in own]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as lines:
        csv.writer(lines, lineterminator="\n").writerows([["arm", *Score._fields], *rows])


def read(file: Path) -> Arms:
    arms: Arms = {}
    for arm, *values in csv.reader(file.read_text("utf-8").splitlines()[1:]):
        arms.setdefault(arm, []).append(Score(*map(float, values)))
    return arms
