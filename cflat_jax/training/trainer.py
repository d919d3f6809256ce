"""What a method can do with a task's images: train on them, and read their features."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from cflat_jax.backends.base import Backend, reserved_bytes
from cflat_jax.data.batches import Batch, Epochs, Extras
from cflat_jax.data.stream import Task
from cflat_jax.progress import Progress
from cflat_jax.training.chunk import add_gradients
from cflat_jax.training.inference import Reader
from cflat_jax.training.phases import Cost, Journal, Phase
from cflat_jax.training.loop import Loop, whole_blocks
from cflat_jax.training.optimizers import OptimizerOptions, OptimizerSettings
from cflat_jax.training.probes import DiagnosticOptions, Diagnostics
from cflat_jax.training.recipe import Recipe
from cflat_jax.training.step import Carry, Objective, Problem, start


@dataclasses.dataclass
class Trainer:
    """Lets a method learn one task without knowing the optimizer, the devices or checkpoints.

    A resumed task is learned again from its start, while `fit` skips the steps already taken. So
    a method's calls have to follow from its state and its key alone.
    """

    task: Task
    num_tasks: int
    _reader: Reader
    _recipe: Recipe
    _optimizer: OptimizerOptions
    _backend: Backend
    _progress: Progress
    _journal: Journal = dataclasses.field(default_factory=Journal)
    _diagnostics: DiagnosticOptions = dataclasses.field(default_factory=DiagnosticOptions)
    revisited: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    """New images of classes that an earlier run has learned."""
    earlier_counts: dict[int, int] = dataclasses.field(default_factory=dict)
    """How many images of each label that run has learned."""

    @property
    def labels(self) -> np.ndarray:
        """The label of every training image, by index."""
        return self._reader.feed.split.labels

    @property
    def new_indices(self) -> np.ndarray:
        """The task's own training images, and the revisited ones."""
        own = self._reader.feed.split.between(self.task.start, self.task.stop)
        return np.concatenate([own, self.revisited])

    @property
    def cost(self) -> Cost:
        return self._journal.cost

    def each(
        self, function: Callable[[Batch], Any], indices: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Applies `function` to the images without augmentation; yields indices and their rows."""
        return self._reader.each(function, indices)

    def map(self, function: Callable[[Batch], Any], indices: np.ndarray) -> Any:
        """All the rows of `each` together."""
        outputs = (rows for _, rows in self.each(function, indices))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)

    def fit(
        self,
        objective: Objective,
        params: Any,
        stats: Any,
        frozen: Any,
        indices: np.ndarray,
        key: jax.Array,
        *,
        epochs: int | None = None,
        rate_scales: Any = 1.0,
        weight_decay: float | None = None,
        plain: bool = False,
        extras: Extras | None = None,
    ) -> tuple[Any, Any]:
        """Minimises `objective` over the images at `indices`; returns `params` and `stats`.

        `epochs` and `weight_decay` replace the recipe's, and `rate_scales` multiplies its learning
        rate for subtrees of `params`. `plain` takes the base optimizer alone. With `extras`, made
        for these `batches`, the objective gets an `ExtendedBatch`. Each call has a fresh optimizer.
        """
        journal = self._journal
        if (phase := journal.saved_phase()) and phase.is_finished:
            carry = self._backend.devices.replicate(journal.saved_carry(Carry(params, stats, None)))
        else:
            problem = self._problem(objective, frozen, key, rate_scales, weight_decay, plain)
            steps = self._epochs(indices, epochs)
            steps = dataclasses.replace(steps, extras=extras) if extras else steps
            phase, carry = self._train(problem, params, stats, steps)
        journal.finished.append((phase, carry._replace(optimizer_state=None)))
        return carry.params, carry.stats

    def batches(self, indices: np.ndarray, epochs: int | None = None) -> np.ndarray:
        """(steps, B): the images that the next `fit` will take at each step, and -1 for padding."""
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
        params: Any,
        stats: Any,
        frozen: Any,
        indices: np.ndarray,
        key: jax.Array,
    ) -> Any:
        """The mean of `function` of each leaf of the batches' gradients, in one training epoch.

        Nothing is updated, so the results count no steps and no gradients for it.
        """
        problem, steps = self._problem(objective, frozen, key, plain=True), self._epochs(indices, 1)
        at, total = self._backend.devices.replicate(
            (Carry(params, stats, None), optax.tree.zeros_like(params))
        )
        with self._progress.bar("  reading gradients", steps.steps) as advance:
            for chunk in whole_blocks(self._reader.feed, steps, [0]):
                total = add_gradients(function, problem, at, chunk, total)
                advance("", int(chunk.stop))
        return optax.tree.scale(1 / steps.steps, total)

    def _epochs(self, indices: np.ndarray, count: int | None) -> Epochs:
        recipe, number = self._recipe, self.task.number
        seed = recipe.seed, number, len(self._journal.finished)
        return Epochs(indices, recipe.batch_size, len(recipe.learning_rates(number, count)), seed)

    def _problem(
        self,
        objective: Objective,
        frozen: Any,
        key: jax.Array,
        scales: Any = 1.0,
        decay: float | None = None,
        plain: bool = False,
    ) -> Problem:
        recipe, number = self._recipe, self.task.number
        is_plain = plain or (recipe.plain_first_task and number == 0)
        options = OptimizerOptions(optimizer="vanilla") if is_plain else self._optimizer
        optimizer_key, dropout_key = jax.random.split(key)
        problem = Problem(
            objective,
            recipe.base_optimizer,
            self._backend,
            frozen,
            self.task,
            OptimizerSettings.of(options, self.num_tasks, optimizer_key, recipe.momentum),
            momentum=np.float32(recipe.momentum),
            weight_decay=np.float32(recipe.decay(number) if decay is None else decay),
            rate_scales=scales,
            key=dropout_key,
            accumulate=recipe.accumulate,
            shards=recipe.shards,
        )
        return self._backend.devices.replicate(problem)

    def _train(
        self, problem: Problem, params: Any, stats: Any, epochs: Epochs
    ) -> tuple[Phase, Carry]:
        recipe, journal, feed = self._recipe, self._journal, self._reader.feed
        rates, number = recipe.learning_rates(self.task.number, epochs.count), len(journal.finished)
        diagnostics = Diagnostics(self._diagnostics, problem, self._optimizer.rho)
        loop = Loop(problem, feed, epochs, rates, journal, diagnostics)

        began, saved = time.perf_counter(), journal.saved_phase()
        with self._progress.bar("  compiling", None):
            carry = start(problem, *self._backend.devices.replicate((params, stats)))
            carry = self._backend.devices.replicate(self._restored(loop, carry) if saved else carry)
            program = loop.compile(jax.block_until_ready(carry))
        preparation = Cost(
            images=0 if saved else epochs.count * len(epochs.indices),
            compile_seconds=time.perf_counter() - began,
            trained_parameters=optax.tree.size(params),
            step_bytes=reserved_bytes(program),
        )
        phase = dataclasses.replace(phase := saved or Phase(), cost=phase.cost + preparation)

        title = f"task {self.task.number + 1}/{self.num_tasks}"
        remaining = epochs.steps - phase.cost.steps
        with journal.stepping(), self._progress.bar(title, remaining) as advance:
            phase, carry = loop.run(program, phase, carry, advance)
        if "curvature" in self._diagnostics.diagnose and number == 0:
            with self._progress.bar("  measuring curvature", None):
                journal.log(phase.cost, curvature=diagnostics.curvature(carry, feed, epochs))
        return phase, carry

    def _restored(self, loop: Loop, fresh: Carry) -> Carry:
        carry = self._journal.saved_carry(loop.to_saved(fresh))
        state = self._backend.from_saved(carry.optimizer_state, fresh.optimizer_state)
        return carry._replace(optimizer_state=state)
