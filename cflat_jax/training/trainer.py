"""What a method can do with a task's images: train on them, and read their features."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cflat_jax.backends.base import Backend, reserved_bytes
from cflat_jax.data.batches import Batch, Epochs, Extras
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError, OutOfMemory
from cflat_jax.progress import Progress
from cflat_jax.training.chunk import add_gradients
from cflat_jax.training.features import Features
from cflat_jax.training.inference import Reader
from cflat_jax.training.loop import Loop, whole_blocks
from cflat_jax.training.optimizers import OptimizerOptions, OptimizerSettings
from cflat_jax.training.phases import Cost, Phase, Row, SavedPhase, Snapshot, total_cost
from cflat_jax.training.probes import DiagnosticOptions, Diagnostics
from cflat_jax.training.recipe import Recipe
from cflat_jax.training.step import Carry, NextStats, Objective, Problem, start
from cflat_jax.training.timer import CheckpointTimer

Params = TypeVar("Params")
Stats = TypeVar("Stats")
Frozen = TypeVar("Frozen")


@dataclasses.dataclass(frozen=True)
class Setup:
    """What all the tasks of a run train with."""

    num_tasks: int
    reader: Reader
    recipe: Recipe
    optimizer: OptimizerOptions
    backend: Backend
    progress: Progress
    diagnostics: DiagnosticOptions = dataclasses.field(default_factory=DiagnosticOptions)
    features: Features = dataclasses.field(default_factory=Features)


def _ignore(*_: object) -> None:
    pass


@dataclasses.dataclass(frozen=True)
class Callbacks:
    """How a run follows the task under way."""

    on_row: Callable[[Cost, Row], None] = _ignore
    """Gets the task's cost so far, and a row for the curves."""
    on_checkpoint: Callable[[Sequence[Snapshot]], None] = _ignore
    """Gets the task's phases so far."""
    checkpoint_seconds: float = math.inf


@dataclasses.dataclass
class Trainer:
    """Lets a method learn one task without knowing the optimizer, the devices or checkpoints.

    A resumed task is learned again from its start, while `fit` skips the steps already taken. So
    a method's calls have to follow from its state and its key alone.
    """

    task: Task
    setup: Setup
    callbacks: Callbacks = dataclasses.field(default_factory=Callbacks)
    saved: Sequence[SavedPhase] = ()
    """What an earlier process has done of this task."""
    revisited: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    """New images of classes that an earlier run has learned."""
    earlier_counts: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """How many images of each label that run has learned, and still keeps."""

    def __post_init__(self) -> None:
        self.finished: list[Snapshot] = []
        self.paused: list[Snapshot] = []
        self._arrived: np.ndarray | None = None
        self._timer = CheckpointTimer(self.callbacks.checkpoint_seconds)
        self._feed = self.setup.reader.feed
        self._devices = self.setup.backend.devices

    @property
    def num_tasks(self) -> int:
        """The number of tasks that the method has been told of."""
        return self.setup.num_tasks

    @property
    def labels(self) -> np.ndarray:
        """The label of every training image, by index."""
        return self._feed.split.labels

    @property
    def fingerprints(self) -> np.ndarray:
        """A number for every training image, which follows from its content."""
        assert self._feed.split.fingerprints is not None
        return self._feed.split.fingerprints

    @property
    def new_indices(self) -> np.ndarray:
        """The indices of the task's training images. Online, only those that have arrived."""
        if self._arrived is not None:
            return self._arrived
        of_task = self._feed.split.between(self.task.start, self.task.stop)
        return np.concatenate([of_task, np.setdiff1d(self.revisited, of_task)])

    def receive(self, arrived: np.ndarray) -> None:
        """Readies it for a further `learn` on an online stream, of which more has `arrived`."""
        self._arrived = arrived
        self.finished = []
        if self.paused:
            ((phase, carry),) = self.paused
            # The steps overwrite what they are given, and the last state still has these arrays.
            copy = jax.tree.map(jnp.copy, carry)
            self.saved = [SavedPhase(phase, lambda like: copy)]

    @property
    def _phase_number(self) -> int:
        """Counts the calls of `fit` in this task, from 0."""
        return len(self.finished)

    def each(
        self, function: Callable[[Batch], Any], indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Applies `function` to the images without augmentation; yields indices and their rows."""
        return self.setup.reader.each(function, indices)

    def map(self, function: Callable[[Batch], Any], indices: np.ndarray) -> Any:
        """Returns all the rows of `each` together."""
        outputs = (rows for _, rows in self.each(function, indices))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)

    def frozen_features(
        self, network: Callable[[Batch], jax.Array], indices: np.ndarray
    ) -> list[np.ndarray]:
        """Returns a row for each image. `network` has to stay the same throughout the run, since
        it is shown no image twice."""
        return self.setup.features.of(self.setup.reader, network, indices)

    def fit(
        self,
        objective: Objective[Params, Stats, Frozen, Any],
        params: Params,
        stats: Stats,
        frozen: Frozen,
        indices: np.ndarray,
        key: jax.Array,
        *,
        epochs: int | None = None,
        rate_scales: object = 1.0,
        weight_decay: float | None = None,
        plain: bool = False,
        extras: Extras | None = None,
        next_stats: NextStats | None = None,
    ) -> tuple[Params, Stats]:
        """Minimises `objective` over the images at `indices`; returns `params` and `stats`.

        Each call has a fresh optimizer. `epochs` and `weight_decay` replace the recipe's, and
        `rate_scales` multiplies its learning rate for subtrees of `params`. `plain` takes the base
        optimizer alone. `extras` are made for these `batches`, and arrive in each one.
        """
        if self._arrived is not None and (self.finished or (epochs or 1) > 1):
            raise ExperimentError("With --online, a method may call `fit` once, for one epoch.")
        saved = self.saved[self._phase_number] if self._phase_number < len(self.saved) else None
        if saved and saved.phase.is_finished:
            phase = saved.phase
            carry = self._devices.place(saved.restore(Carry(params, stats, None)))
        else:
            problem = self._problem(objective, frozen, key, rate_scales, weight_decay, plain)
            problem = dataclasses.replace(problem, next_stats=next_stats)
            steps = self._epochs(indices, epochs)
            if extras:
                steps = dataclasses.replace(steps, extras=extras)
            phase, carry = self._train(problem, params, stats, steps, saved)
        self.finished.append(Snapshot(phase, carry._replace(optimizer_state=None)))
        return carry.params, carry.stats

    def batches(self, indices: np.ndarray, epochs: int | None = None) -> np.ndarray:
        """Returns the images that the next `fit` will take, as (steps, B) with -1 for padding."""
        steps = self._epochs(indices, epochs)
        taken = np.full((steps.steps, steps.batch_size), -1, np.int32)
        for step, row in enumerate(taken):
            members = steps.members(step)
            row[: len(members)] = members
        return taken

    def mean_over_gradients(
        self,
        function: Callable[[jax.Array], jax.Array],
        objective: Objective,
        params: Params,
        stats: object,
        frozen: object,
        indices: np.ndarray,
        key: jax.Array,
    ) -> Params:
        """Returns the mean of `function` of each leaf of the gradients of one training epoch.

        Nothing is updated, so the results count no steps and no gradients for it.
        """
        problem = self._problem(objective, frozen, key, plain=True)
        epoch = self._epochs(indices, 1)
        point = self._devices.place(Carry(params, stats, None))
        total = self._devices.place(optax.tree.zeros_like(params))
        with self.setup.progress.bar("  reading gradients", epoch.steps) as advance:
            for chunk in whole_blocks(self._feed, epoch, [0]):
                total = add_gradients(function, problem, point, chunk, total)
                advance("", int(chunk.stop))
        return optax.tree.scale(1 / epoch.steps, total)

    def _epochs(self, indices: np.ndarray, count: int | None) -> Epochs:
        recipe = self.setup.recipe
        count = len(recipe.learning_rates(self.task.number, count))
        seed = recipe.seed, self.task.number, self._phase_number
        return Epochs(indices, recipe.batch_size, count, seed, is_shuffled=self._arrived is None)

    def _problem(
        self,
        objective: Objective,
        frozen: object,
        key: jax.Array,
        rate_scales: object = 1.0,
        weight_decay: float | None = None,
        plain: bool = False,
    ) -> Problem:
        recipe = self.setup.recipe
        is_plain = plain or (recipe.plain_first_task and self.task.number == 0)
        options = OptimizerOptions(optimizer="vanilla") if is_plain else self.setup.optimizer
        if weight_decay is None:
            weight_decay = recipe.decay(self.task.number)
        optimizer_key, dropout_key = jax.random.split(key)
        problem = Problem(
            objective,
            recipe.base_optimizer,
            self.setup.backend,
            frozen,
            self.task,
            OptimizerSettings.of(options, self.num_tasks, optimizer_key, recipe.momentum),
            momentum=np.float32(recipe.momentum),
            weight_decay=np.float32(weight_decay),
            rate_scales=rate_scales,
            key=dropout_key,
            accumulate=recipe.accumulate,
            shards=recipe.shards,
        )
        return self._devices.place(problem)

    def _train(
        self,
        problem: Problem,
        params: object,
        stats: object,
        epochs: Epochs,
        saved: SavedPhase | None,
    ) -> Snapshot:
        setup = self.setup
        began = time.perf_counter()
        with setup.progress.bar("  compiling", None):
            carry = start(problem, *self._devices.place((params, stats)))
            if saved:
                carry = saved.restore(carry)
            carry = self._devices.place(carry)
            loop, program = self._compiled(problem, epochs, jax.block_until_ready(carry))
        phase = saved.phase if saved else Phase()
        preparation = Cost(
            images=epochs.count * len(epochs.indices) - phase.cost.images,
            compile_seconds=time.perf_counter() - began,
            trained_parameters=optax.tree.size(params),
            step_bytes=reserved_bytes(program),
        )
        phase = dataclasses.replace(phase, cost=phase.cost + preparation)

        end = self._take_steps(loop, program, phase, carry)
        if self._arrived is not None:
            unfinished = dataclasses.replace(end.phase, is_finished=False)
            self.paused = [Snapshot(unfinished, end.carry)]
        if "curvature" in setup.diagnostics.diagnose and self._phase_number == 0:
            with setup.progress.bar("  measuring curvature", None):
                curvature = self._diagnostics(loop.problem).curvature(end.carry, self._feed, epochs)
            self._log(end.phase.cost, {"curvature": curvature})
        return end

    def _compiled(
        self, problem: Problem, epochs: Epochs, carry: Carry
    ) -> tuple[Loop, jax.stages.Compiled]:
        """Trades time for memory if the step does not fit. Its results stay the same."""
        loop = self._loop(problem, epochs)
        with contextlib.suppress(OutOfMemory):
            return loop, loop.compile(carry)
        loop = self._loop(dataclasses.replace(problem, recomputes=True), epochs)
        program = loop.compile(carry)
        self.setup.progress.note(
            "note: memory is short, so each gradient runs the network forward twice. "
            "--accumulate 4 may be faster"
        )
        return loop, program

    def _loop(self, problem: Problem, epochs: Epochs) -> Loop:
        rates = self.setup.recipe.learning_rates(self.task.number, epochs.count)
        diagnostics = self._diagnostics(problem)
        return Loop(
            problem, self._feed, epochs, rates, diagnostics, self._timer, self._log, self._save
        )

    def _diagnostics(self, problem: Problem) -> Diagnostics:
        return Diagnostics(self.setup.diagnostics, problem, self.setup.optimizer.rho)

    def _take_steps(
        self, loop: Loop, program: jax.stages.Compiled, phase: Phase, carry: Carry
    ) -> Snapshot:
        title = f"task {self.task.number + 1}/{self.num_tasks}"
        with self.setup.progress.bar(title, loop.epochs.steps - phase.cost.steps) as advance:
            return loop.run(program, phase, carry, advance)

    def _log(self, cost: Cost, row: Row) -> None:
        self.callbacks.on_row(total_cost(self.finished) + cost, {"phase": self._phase_number} | row)

    def _save(self, current: Snapshot) -> None:
        self.callbacks.on_checkpoint([*self.finished, current])
