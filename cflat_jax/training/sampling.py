"""A trainer and a reader that do a little of their work, and tally how long the rest would take."""

import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.backends.hosts import on_any_host
from cflat_jax.data.batches import Batch
from cflat_jax.training.chunk import Chunk, train_chunk
from cflat_jax.training.inference import Reader
from cflat_jax.training.loop import Loop
from cflat_jax.training.phases import Phase, Snapshot
from cflat_jax.training.step import Carry, Objective, Problem, start
from cflat_jax.training.trainer import Trainer

_LEAST_SECONDS = 2.0
_LEAST_STEPS = 2
_SECONDS_OF_READING = 0.1
_COUNTED_STEPS = 500


class Pace(NamedTuple):
    seconds_per_gradient: float
    gradients_per_step: float


@dataclasses.dataclass
class Tally:
    skipped_seconds: float = 0.0
    compile_seconds: float = 0.0
    """Of the training steps. That time was really spent."""
    carry_bytes: int = 0
    """What the latest steps would add to a checkpoint."""
    paces: dict[Hashable, Pace] = dataclasses.field(default_factory=dict)
    """By program, so that each is timed only once."""


@dataclasses.dataclass(frozen=True)
class SamplingReader(Reader):
    tally: Tally

    def each(
        self, function: Callable[[Batch], Any], indices: np.ndarray
    ) -> Generator[tuple[np.ndarray, Any]]:
        """After a few batches, it makes up rows that are like the last one's."""
        whole = super().each(function, indices)
        seconds: list[float] = []
        # The first batch may have to wait for the compiler.
        while not on_any_host(sum(seconds[1:]) >= _SECONDS_OF_READING):
            began = time.perf_counter()
            if (taken := next(whole, None)) is None:
                return
            seconds.append(time.perf_counter() - began)
            rows = taken[1]
            yield taken
        whole.close()

        rng = np.random.default_rng(int(indices[0]))
        for first in range(len(seconds) * self.batch_size, len(indices), self.batch_size):
            began = time.perf_counter()
            of_batch = indices[first : first + self.batch_size]
            made_up = jax.tree.map(functools.partial(_like, rng, len(of_batch)), rows)
            self.tally.skipped_seconds += np.mean(seconds[1:]) - (time.perf_counter() - began)
            yield of_batch, made_up


def _like(rng: np.random.Generator, count: int, rows: np.ndarray) -> np.ndarray:
    """Mere copies would make a method's matrices singular."""
    rows = rows[:count]
    if rows.dtype != np.float32:
        return rows
    return rows * (0.5 + rng.random(rows.shape, np.float32))


@dataclasses.dataclass
class SamplingTrainer(Trainer):
    tally: Tally = dataclasses.field(default_factory=Tally)

    def mean_over_gradients(
        self,
        function: Callable[[jax.Array], jax.Array],
        objective: Objective,
        params: Any,
        stats: object,
        frozen: object,
        indices: np.ndarray,
        key: jax.Array,
    ) -> Any:
        few = indices[: _LEAST_STEPS * self.setup.recipe.batch_size]
        arguments = function, objective, params, stats, frozen, few, key
        of_few = functools.partial(super().mean_over_gradients, *arguments)
        jax.block_until_ready(of_few())  # It compiles.
        began = time.perf_counter()
        mean = jax.block_until_ready(of_few())
        self.tally.skipped_seconds += (time.perf_counter() - began) * (len(indices) / len(few) - 2)
        return mean

    def _take_steps(
        self, loop: Loop, program: jax.stages.Compiled, phase: Phase, carry: Carry
    ) -> Snapshot:
        left = loop.epochs.steps - phase.cost.steps
        if not left:
            return super()._take_steps(loop, program, phase, carry)
        began = time.perf_counter()
        paces = self.tally.paces
        leaves, structure = jax.tree.flatten((loop.problem, carry))
        name = structure, *map(jnp.shape, leaves), loop.epochs.batch_size
        if name not in paces:
            paces[name], carry = _timed(loop, program, phase, carry)
        per_gradient, per_step = paces[name]
        # One of the user's own may need the real parameters, so its first steps stand for all.
        if isinstance(loop.problem.optimizer.name, str):
            per_step = _gradients_per_step(loop.problem, loop.epochs.batch_size, loop.epochs.steps)
        seconds = left * per_step * per_gradient
        self.tally.carry_bytes = bytes_of(carry)
        self.tally.skipped_seconds += seconds - (time.perf_counter() - began)
        self.tally.compile_seconds += 0 if phase.cost.steps else phase.cost.compile_seconds
        cost = dataclasses.replace(phase.cost, steps=loop.epochs.steps, train_seconds=seconds)
        return Snapshot(Phase(cost, is_finished=True), carry)


def bytes_of(tree: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(tree))


def _timed(
    loop: Loop, program: jax.stages.Compiled, phase: Phase, carry: Carry
) -> tuple[Pace, Carry]:
    marks = [(time.perf_counter(), phase.cost)]

    def is_enough(now: Phase) -> bool:
        marks.append((time.perf_counter(), now.cost))
        began, first = marks[1]
        has_steps = now.cost.steps - first.steps >= _LEAST_STEPS
        return has_steps and on_any_host(marks[-1][0] - began >= _LEAST_SECONDS)

    # Made-up features could make any other rate diverge.
    still = dataclasses.replace(loop, learning_rates=[0.0] * len(loop.learning_rates))
    _, carry = still.run(program, phase, carry, lambda *_: None, is_enough)
    # The first step waits for its images, and for the memory to be mapped.
    (began, first), (ended, last) = marks[min(1, len(marks) - 2)], marks[-1]
    gradients = max(last.grad_evals - first.grad_evals, 1)
    return Pace((ended - began) / gradients, gradients / (last.steps - first.steps)), carry


@dataclasses.dataclass(frozen=True)
class _Noise:
    """An objective whose gradient has a length that varies by chance."""

    def prepare(self, *_: Any) -> None:
        return None

    def loss(self, params: Any, stats: Any, *rest: Any) -> tuple[jax.Array, Any]:
        key = rest[-1]
        return jnp.square(params - jax.random.normal(key, params.shape)).mean(), stats


def _gradients_per_step(problem: Problem, batch_size: int, steps: int) -> float:
    """Lets the optimizer run on noise. The first few real steps say little about its schedule."""
    if problem.optimizer.name == "vanilla":
        return 1
    devices = problem.backend.devices
    unread: dict[str, Any] = {"frozen": None, "next_stats": None, "rate_scales": 1.0}
    problem = dataclasses.replace(problem, objective=_Noise(), base="sgd", **unread)
    zeros = np.zeros((_COUNTED_STEPS, batch_size), np.float32)
    count = min(steps, _COUNTED_STEPS)
    chunk = Chunk(Batch(zeros, zeros, zeros == 0), None, zeros[:, 0], 0, 0, count)  # type: ignore[arg-type]
    carry = start(problem, devices.place(np.ones(64, np.float32)), None)
    _, columns = train_chunk(problem, carry, devices.replicate(chunk))
    return float(devices.gather(columns["grad_evals"]).sum()) / count
