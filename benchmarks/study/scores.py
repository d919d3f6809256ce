"""What is kept of each test run: a line in its setting's CSV file."""

import csv
import json
import math
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from cflat_jax.experiment import Results


class Score(NamedTuple):
    """All NaN for a run that failed."""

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
        score = cls(run.config["seed"], run.avg, run.last, run.grad_evals_per_step)
        if not run.reuse:
            return score
        term = run.reuse.sharpness
        return score._replace(cosine=term.cosine or math.nan, size=term.relative_size or math.nan)


class Tested(NamedTuple):
    options: dict[str, Any]
    """What tuning chose."""
    scores: list[Score]
    """One for each seed."""


Arms: TypeAlias = dict[str, Tested]


def write(file: Path, arms: Arms) -> None:
    rows = [
        [arm, json.dumps(tested.options), *(f"{value:.4g}" for value in score)]
        for arm, tested in arms.items()
        for score in tested.scores
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as lines:
        header = ["arm", "options", *Score._fields]
        csv.writer(lines, lineterminator="\n").writerows([header, *rows])


def read(file: Path) -> Arms:
    arms: Arms = {}
    for arm, options, *values in csv.reader(file.read_text("utf-8").splitlines()[1:]):
        tested = arms.setdefault(arm, Tested(json.loads(options), []))
        tested.scores.append(Score(*map(float, values)))
    return arms
