"""One training step, for any objective and any optimizer. It is pure."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import optax

from cflat_jax.backends import Backend
from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.training.optimizers import OptimizerSettings
from cflat_jax.training.recipe import BaseOptimizer


class Objective(Protocol):
    """What a method minimises. It holds no arrays: equal objectives share a compiled step."""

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

    batch: Batch
    learning_rate: Any
    number: Any


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=["objective", "base", "backend"],
    data_fields=["frozen", "task", "optimizer", "momentum", "weight_decay", "rate_scales", "key"],
)
@dataclasses.dataclass(frozen=True)
class Problem:
    """What all steps of a phase share. A change in the first three needs a new compilation."""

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

    def loss_on(self, turn: Turn, stats: Any) -> Any:
        """A function from the parameters to the loss and the new statistics."""
        prepared = self.objective.prepare(self.frozen, turn.batch, self.task)
        key = jax.random.fold_in(self.key, turn.number)
        return lambda params: self.objective.loss(
            params, stats, prepared, turn.batch, self.task, key
        )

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
            self.optimizer.build(self.backend),
            optax.add_decayed_weights(coupled),
            base,
        )


@jax.jit
def start(problem: Problem, params: Any, stats: Any) -> Carry:
    """A carry with buffers of its own, which the steps may overwrite."""
    params, stats = jax.tree.map(jax.numpy.copy, (params, stats))
    return Carry(params, stats, problem.chain(jax.numpy.float32(0)).init(params))


def step(problem: Problem, carry: Carry, turn: Turn) -> tuple[Carry, jax.Array]:
    """The new carry, and the loss before the step."""
    loss = problem.loss_on(turn, carry.stats)
    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(carry.params)
    updates, optimizer_state = problem.chain(turn.learning_rate).update(
        problem.backend.layers.once(grads),  # So that all optimizers round the same gradient alike.
        carry.optimizer_state,
        carry.params,
        grad_fn=jax.grad(lambda params: loss(params)[0]),
        task=problem.task.number,
        value=value,
    )
    updates = jax.tree.map(optax.tree.scale, problem.rate_scales, updates)
    return Carry(optax.apply_updates(carry.params, updates), stats, optimizer_state), value
