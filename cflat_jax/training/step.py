"""One training step, for any objective and any optimizer. It is pure."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax

from cflat_jax.backends import Backend
from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.optim.core.parts import Gradients, gradients
from cflat_jax.training.optimizers import OptimizerSettings
from cflat_jax.training.recipe import BaseOptimizer


class Objective(Protocol):
    """What a method minimises. It holds no arrays: equal objectives share a compiled step.

    If it has `next_stats(stats, output, batch)`, that makes the new statistics of the loss's second
    output. Unlike `loss`, it sees the whole batch even where that is taken in parts.
    """

    def prepare(self, frozen: Any, batch: Batch, task: Task) -> Any:
        """All that does not depend on trained parameters, such as a teacher's logits.

        It runs once a batch. XLA would not share this work between the optimizer's branches.
        """

    def loss(
        self, params: Any, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        """The loss and the new BatchNorm statistics.

        It runs up to four times a batch, with only `params` changed. The first statistics are kept.
        """


class Carry(NamedTuple):
    """What the steps change."""

    params: Any
    stats: Any
    optimizer_state: Any


class Turn(NamedTuple):
    """What each step has of its own."""

    batch: Any
    """A `Batch` or an `ExtendedBatch`."""
    learning_rate: Any
    number: Any


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=["objective", "base", "backend", "accumulate", "shards"],
    data_fields=["frozen", "task", "optimizer", "momentum", "weight_decay", "rate_scales", "key"],
)
@dataclasses.dataclass(frozen=True)
class Problem:
    """What all steps of a phase share. A change in a meta field needs a new compilation."""

    objective: Objective
    base: BaseOptimizer
    """A name, a function from the learning rate to a transformation, or one itself."""
    backend: Backend
    frozen: Any
    task: Task
    optimizer: OptimizerSettings
    momentum: Any
    weight_decay: Any
    rate_scales: Any
    """Factors of the learning rate: a prefix of the parameter tree."""
    key: jax.Array
    accumulate: int = 1
    shards: int = 1

    def loss_on(self, turn: Turn, stats: Any) -> Any:
        """A function from the parameters to the loss and the new statistics."""
        prepared = self.objective.prepare(self.frozen, turn.batch, self.task)
        key = jax.random.fold_in(self.key, turn.number)
        return lambda params: self.objective.loss(
            params, stats, prepared, turn.batch, self.task, key
        )

    def gradients(self, turn: Turn, params: Any, stats: Any) -> Gradients:
        """With the new statistics as `aux`."""
        if (count := self.accumulate * self.shards) == 1:
            loss = self.loss_on(turn, stats)
            found = gradients(lambda point, *_: loss(point), params, None)
        else:
            turn = turn._replace(batch=_padded(turn.batch, count))
            found = self._in_parts(turn, params, stats)
        if next_stats := getattr(self.objective, "next_stats", None):
            return found._replace(aux=next_stats(stats, found.aux, turn.batch))
        return found

    def _in_parts(self, turn: Turn, params: Any, stats: Any) -> Gradients:
        batch, count = turn.batch, self.accumulate * self.shards

        def of_part(point: Any, part: Batch, number: Any) -> tuple[jax.Array, Any]:
            # A part that is all padding weighs nothing, but still has to be finite.
            weight = count * part.valid.sum() / batch.valid.sum()
            part = part._replace(valid=part.valid | (weight == 0))
            own = Turn(part, None, turn.number * count + number)
            loss, new_stats = self.loss_on(own, stats)(point)
            return weight * loss, new_stats

        return gradients(of_part, params, batch, self.accumulate, self.shards)

    def chain(self, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
        base: Any = self.base
        coupled = self.weight_decay  # As in PyTorch's SGD and Adam.
        if base == "adamw":
            base, coupled = optax.adamw(learning_rate, self.momentum, weight_decay=coupled), 0
        elif isinstance(base, str):
            base = {"sgd": optax.sgd, "adam": optax.adam}[base](learning_rate, self.momentum)
        elif callable(base):
            base = base(learning_rate)
        return optax.chain(
            self.optimizer.build(self.backend if self.shards == 1 else Backend()),
            optax.add_decayed_weights(coupled),
            base,
        )


def _padded(batch: Any, multiple: int) -> Any:
    if not (size := len(batch.valid)) % multiple:
        return batch
    rows = np.arange(-(-size // multiple) * multiple)

    def padded(field: jax.Array) -> jax.Array:
        return field[rows % size] & (rows < size) if field.dtype == bool else field[rows % size]

    return jax.tree.map(padded, batch)


@jax.jit
def start(problem: Problem, params: Any, stats: Any) -> Carry:
    """A carry with buffers of its own, which the steps may overwrite."""
    params, stats = jax.tree.map(jax.numpy.copy, (params, stats))
    return Carry(params, stats, problem.chain(jax.numpy.float32(0)).init(params))


def step(problem: Problem, carry: Carry, turn: Turn) -> tuple[Carry, jax.Array]:
    """The new carry, and the loss before the step."""
    value, stats, grads, keywords = problem.gradients(turn, carry.params, carry.stats)
    updates, optimizer_state = problem.chain(turn.learning_rate).update(
        problem.backend.layers.once(grads),  # So that all optimizers round the same gradient alike.
        carry.optimizer_state,
        carry.params,
        task=problem.task.number,
        **keywords,
    )
    updates = jax.tree.map(optax.tree.scale, problem.rate_scales, updates)
    return Carry(optax.apply_updates(carry.params, updates), stats, optimizer_state), value
