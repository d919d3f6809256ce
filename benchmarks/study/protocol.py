"""Tunes on validation images, and then scores each choice once on the test images."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks.study.images import Purpose
from benchmarks.study.ledger import Job, Ledger, Score
from benchmarks.study.settings import ARMS, CONTROL, SETTINGS, VANILLA

_FIRST_TUNING_SEED = 1000


class Arm(NamedTuple):
    options: dict[str, Any]
    scores: list[Score]
    """One for each seed."""


def study(name: str, ledger: Ledger) -> dict[str, Arm]:
    setting = SETTINGS[name]

    def scores(purpose: Purpose, seeds: range, arms: list[dict[str, Any]]) -> list[list[Score]]:
        jobs = [Job.of(name, purpose, options, seed) for seed in seeds for options in arms]
        found = ledger.scores(jobs)
        return [found[number :: len(arms)] for number in range(len(arms))]

    def best(options: Mapping[str, Any], **values: tuple[float, ...]) -> dict[str, Any]:
        grid = itertools.product(*values.values())
        candidates = [{**options, **dict(zip(values, point, strict=True))} for point in grid]
        if len(candidates) == 1:
            return candidates[0]
        seeds = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + setting.tuning_seeds)
        tried = scores("validation", seeds, candidates)
        means = [np.nan_to_num([score.avg for score in runs]).mean() for runs in tried]
        return candidates[np.argmax(means)]

    vanilla = best({"optimizer": "vanilla"}, lr=setting.rates)
    rates = (vanilla["lr"],) if setting.shares_rate else setting.rates
    plain = {VANILLA: vanilla, CONTROL: vanilla | {"epochs": 4 * setting.options["epochs"]}}
    chosen = {
        arm: plain.get(arm) or best(ARMS[arm], lr=rates, rho=setting.radii) for arm in setting.arms
    }
    tested = scores("test", range(setting.seeds), list(chosen.values()))
    return {arm: Arm(chosen[arm], runs) for arm, runs in zip(chosen, tested, strict=True)}
