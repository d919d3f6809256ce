"""Tunes on validation images, and then scores each choice once on the test images."""

import concurrent.futures
import itertools
import math
import statistics
from pathlib import Path
from typing import Any

from benchmarks.study.images import Purpose
from benchmarks.study.scores import Arms, Score
from benchmarks.study.settings import (
    ARMS,
    CFLAT,
    MATCHED,
    SHORTER,
    STEERED,
    TURBO,
    VANILLA,
    Setting,
)
from cflat_jax.data.dataset import Dataset
from cflat_jax.experiment import Results, compare
from cflat_jax.experiment.grid.axes import Variant

_FIRST_TUNING_SEED = 1000


def study(
    setting: Setting,
    dataset: Dataset,
    out: Path,
    executor: concurrent.futures.Executor | None,
    known: Arms,
) -> Arms:
    """It goes on with the runs that `out` holds. The `known` arms and their choices stand."""

    def runs(purpose: Purpose, variants: list[Variant]) -> list[list[Results]]:
        is_test = purpose == "test"
        found = compare(
            out=out / purpose,
            resume=True,
            checkpoints=False,
            executor=executor,
            data=setting.images.of(dataset, purpose, setting.options["increment"]),
            class_order="sorted",
            defaults="published",
            optimizers=list({variant.label: variant for variant in variants}.values()),
            seed=0 if is_test else _FIRST_TUNING_SEED,
            seeds=setting.seeds if is_test else setting.tuning_seeds,
            **setting.options,
        )
        return [found.runs[variant.label] for variant in variants]

    def best(arm: str, **values: tuple[float, ...]) -> Variant:
        name, options = Variant.of(ARMS[arm])
        if arm in known:
            values = {option: (getattr(known[arm][0], option),) for option in values}
        points = (
            dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())
        )
        candidates = [Variant(name, options | point) for point in points]
        if len(candidates) == 1:
            return candidates[0]
        totals = [sum(run.avg for run in own) for own in runs("validation", candidates)]
        return candidates[totals.index(max(totals))]

    vanilla = best(VANILLA, lr=setting.rates)
    rate = (vanilla.options["lr"],)
    cflat = best(CFLAT, lr=rate if setting.shares_rate else setting.rates, rho=setting.radii)
    rho = cflat.options["rho"]
    # The others take C-Flat's radius. MSAM's lies along the momentum, and has to be larger.
    grids: dict[str, dict[str, Any]] = {
        "MSAM": {"rho": (round(3 * rho, 6), round(10 * rho, 6))},
        "GAM": {"rho": (rho,), "rho_probe": (rho,)},
        STEERED: {},
        SHORTER: {"epochs": setting.fewer_epochs},
    }
    chosen = {
        arm: {VANILLA: vanilla, CFLAT: cflat}.get(arm)
        or best(arm, lr=rate, **grids.get(arm, {"rho": (rho,)}))
        for arm in setting.arms
        if arm != MATCHED and arm not in known
    }
    if not chosen:
        return known
    tested = dict(zip(chosen, runs("test", list(chosen.values())), strict=True))
    if MATCHED in setting.arms and TURBO in tested:
        longer = round(rate[0] * statistics.mean(map(step_length, tested[TURBO])), 6)
        (tested[MATCHED],) = runs("test", [best(MATCHED, lr=(longer,))])
    by_seed = {arm: {r.config["seed"]: Score.of(r) for r in own} for arm, own in tested.items()}
    seeds = range(setting.seeds)
    return known | {arm: [own.get(n, Score()) for n in seeds] for arm, own in by_seed.items()}


def step_length(turbo: Results) -> float:
    """Relative to the gradient's, on average: what reuse at the fixed β makes of it.

    Sharpness adds β across the gradient. Flatness adds λ along it, and λ·β across.
    """
    assert turbo.reuse
    beta, lam, reuse = turbo.config["beta"], turbo.config["lam"], turbo.reuse
    sharpness, flatness = math.hypot(1, beta) - 1, math.hypot(1 + lam, lam * beta) - 1
    return 1 + reuse.sharpness.reuse_rate * sharpness + reuse.flatness.reuse_rate * flatness
