"""SAMformer on ETTh1, trained as the script of its authors does (romilbert/samformer)."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import cflat_jax
from benchmarks.radius.problem import Problem
from benchmarks.rows import read_rows, write_rows
from benchmarks.study.tuning import Ladder, Point, climb

HORIZONS = 96, 192, 336, 720
SEEDS = 3
_RHO = 0.7
_RATE = 1e-3
_LEAST_RATE = 1e-6
_CYCLE_EPOCHS = 5
_PATIENCE = 5
_MOST_EPOCHS = 100

ADAM = "Adam"
SAM = "SAM"
TUNED = "AdamW, tuned"
ARMS: dict[str, Callable[[], optax.GradientTransformation | None]] = {
    SAM: lambda: cflat_jax.sam(_RHO),
    ADAM: lambda: None,
    "C-Flat": lambda: cflat_jax.cflat(_RHO),
    "Turbo": lambda: cflat_jax.cflat_turbo(_RHO),
    'Turbo, `rho="auto"`': lambda: cflat_jax.cflat_turbo("auto"),
    TUNED: lambda: None,
}
TUNING_SEED = 1000
_LADDERS = {
    "rate": Ladder((1e-4, 3e-4, 1e-3, 3e-3, 1e-2), _RATE),
    "decay": Ladder((0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0), 3.0),
}


class Run(NamedTuple):
    """A line of a horizon's CSV file. The errors are those of the epoch that validates best."""

    arm: str
    rate: float
    decay: float
    seed: int
    validation: float
    test: float
    epochs: int
    gradients: float
    """For each step."""


def file_of(results: Path, horizon: int) -> Path:
    return results / f"etth1-{horizon}.csv"


def read(file: Path) -> list[Run]:
    return read_rows(file, Run)


def rate_in(epoch: int, highest: float) -> float:
    """The rate falls along a cosine, and starts again every five epochs."""
    turned = (epoch % _CYCLE_EPOCHS) / _CYCLE_EPOCHS
    return _LEAST_RATE + (highest - _LEAST_RATE) * (1 + np.cos(np.pi * turned)) / 2


def _trainer(problem: Problem, arm: str) -> Callable[[float, float, int], Run]:
    """Returns a function of the rate, the decay and the seed. Its runs share one program."""
    ours = ARMS[arm]()
    train, validation, test = jax.device_put(problem.data)
    error = jax.jit(problem.score)

    @jax.jit
    def epoch(carry: Any, data: Any, order: jax.Array, rate: float, decay: float) -> Any:
        adam = optax.adamw(rate, eps=1e-7, weight_decay=decay)  # The epsilon is Keras's.

        def step(carry: Any, rows: jax.Array) -> tuple[Any, None]:
            params, state, adam_state = carry
            batch = tuple(array[rows] for array in data)
            if ours:
                _, grads, state = cflat_jax.value_and_grad(ours, problem.loss)(state, params, batch)
            else:
                grads = jax.grad(problem.loss)(params, batch)
            updates, adam_state = adam.update(grads, adam_state, params)
            return (optax.apply_updates(params, updates), state, adam_state), None

        return jax.lax.scan(step, carry, order)[0]

    def run(rate: float, decay: float, seed: int) -> Run:
        best = problem.init(jax.random.key(seed))
        carry: Any = best, ours and ours.init(best), optax.adamw(rate).init(best)
        rng = np.random.default_rng(seed)
        steps = len(train[0]) // problem.batch_size
        errors: list[float] = []
        while len(errors) < _MOST_EPOCHS and not _has_stalled(errors):
            order = rng.permutation(len(train[0]))[: steps * problem.batch_size].reshape(steps, -1)
            carry = epoch(carry, train, order, rate_in(len(errors), rate), decay)
            errors.append(float(error(carry[0], validation)))
            if errors[-1] == min(errors):
                best = carry[0]
        gradients = int(carry[1].grad_evals) / (steps * len(errors)) if ours else 1
        found = round(min(errors), 5), round(float(error(best, test)), 5)
        return Run(arm, rate, decay, seed, *found, len(errors), round(gradients, 3))

    return run


def _has_stalled(errors: list[float]) -> bool:
    return len(errors) > _PATIENCE and min(errors[-_PATIENCE:]) >= min(errors[:-_PATIENCE])


def complete(problem: Problem, file: Path) -> None:
    """Adds to `file` the runs that it lacks. Only AdamW is tuned, by its validation error."""
    known = {run[:4]: run for run in read(file)}
    trainer = functools.cache(functools.partial(_trainer, problem))

    def run(arm: str, rate: float, decay: float, seed: int) -> Run:
        setting = arm, rate, decay, seed
        if setting not in known:
            known[setting] = trainer(arm)(rate, decay, seed)
            write_rows(file, Run, known.values())
        return known[setting]

    def merit(point: Point) -> float:
        return -run(TUNED, **point, seed=TUNING_SEED).validation

    for arm in ARMS:
        point: Point = {"rate": _RATE, "decay": 0.0}
        if arm == TUNED:
            point = climb(
                {name: ladder.start for name, ladder in _LADDERS.items()}, _LADDERS, merit
            )
        for seed in range(SEEDS):
            run(arm, **point, seed=seed)
