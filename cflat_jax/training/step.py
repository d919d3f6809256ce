"""One training step, for any objective and any optimizer. It is pure."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from cflat_jax.backends import Backend
from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.models.vit import recomputing
from cflat_jax.optim.batches.gradients import Measured, hand_over
from cflat_jax.optim.batches.measuring import measure
from cflat_jax.optim.batches.parts import Division
from cflat_jax.training.optimizers import OptimizerSettings
from cflat_jax.training.recipe import BaseOptimizer

NextStats: TypeAlias = Callable[[Any, Any, Batch], Any]
"""Makes the new statistics from the old ones, the loss's second output and the batch.

Unlike the loss, it sees the whole batch even where that is taken in parts.
"""


Params = TypeVar("Params", contravariant=True)
Stats = TypeVar("Stats")
Frozen = TypeVar("Frozen", contravariant=True)
Prepared = TypeVar("Prepared")


class Objective(Protocol[Params, Stats, Frozen, Prepared]):
    """What a method minimises. It holds no arrays: equal objectives share a compiled step."""

    def prepare(self, frozen: Frozen, batch: Batch, task: Task) -> Prepared:
        """Returns all that does not depend on trained parameters, such as a teacher's logits.

        It runs once a batch. XLA would not share this work between the optimizer's branches.
        """

    def loss(
        self,
        params: Params,
        stats: Stats,
        prepared: Prepared,
        batch: Batch,
        task: Task,
        key: jax.Array,
    ) -> tuple[jax.Array, Stats]:
        """Returns the loss and the new BatchNorm statistics.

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
    learning_rate: ArrayLike | None
    number: ArrayLike


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=[
        "objective",
        "base",
        "backend",
        "accumulate",
        "shards",
        "next_stats",
        "recomputes",
    ],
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
    next_stats: NextStats | None = None
    recomputes: bool = False
    """Whether a gradient computes a ViT's activations again, rather than keep them."""

    def loss_on(self, turn: Turn, stats: object) -> Callable[[object], tuple[jax.Array, object]]:
        """Returns a function from the parameters to the loss and the new statistics."""
        prepared = self.objective.prepare(self.frozen, turn.batch, self.task)
        key = jax.random.fold_in(self.key, turn.number)

        def loss(params: object) -> tuple[jax.Array, object]:
            params = self.backend.devices.made_whole(params)
            with recomputing(self.recomputes):
                return self.objective.loss(params, stats, prepared, turn.batch, self.task, key)

        return loss

    def measure(self, turn: Turn, params: Any, stats: Any, share: float = 1.0) -> Measured:
        """Takes the gradients, with the loss's second output as `aux`."""
        parts = share, self.accumulate, self.shards
        division = Division(*parts, weight=lambda part: part.valid.sum(), keeps_neighbours=False)
        turn = turn._replace(batch=_padded(turn.batch, division.count))
        whole_loss = self.loss_on(turn, stats) if division.count == 1 else None

        def of_part(point: Any, part: Batch, number: Any) -> tuple[jax.Array, Any]:
            if whole_loss and number is None:
                return whole_loss(point)
            # A part that is all padding weighs nothing, but its statistics have to be finite.
            part = part._replace(valid=part.valid | ~part.valid.any())
            # Otherwise a GPU's compiler spends minutes on fusing that into every layer.
            part = jax.lax.optimization_barrier(part)
            turn_of_part = Turn(part, None, turn.number * division.count + number)
            return self.loss_on(turn_of_part, stats)(point)

        return measure(of_part, params, (turn.batch,), division)

    def new_stats(self, turn: Turn, stats: Any, measured: Measured) -> Any:
        if self.next_stats is None:
            return measured.aux
        batch = _padded(turn.batch, self.accumulate * self.shards)
        return self.next_stats(stats, measured.aux, batch)

    def descent(self, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
        """Builds what turns the corrected gradient into an update."""
        base: Any = self.base
        coupled = self.weight_decay  # As in PyTorch's SGD and Adam.
        if base == "adamw":
            base = optax.adamw(learning_rate, self.momentum, weight_decay=coupled)
            coupled = 0
        elif isinstance(base, str):
            base = {"sgd": optax.sgd, "adam": optax.adam}[base](learning_rate, self.momentum)
        elif callable(base):
            base = base(learning_rate)
        return optax.chain(optax.add_decayed_weights(coupled), base)


def _padded(batch: Any, multiple: int) -> Any:
    size = len(batch.valid)
    if not size % multiple:
        return batch
    rows = np.arange(-(-size // multiple) * multiple)

    def padded(field: jax.Array) -> jax.Array:
        return field[rows % size] & (rows < size) if field.dtype == bool else field[rows % size]

    return jax.tree.map(padded, batch)


@jax.jit
def start(problem: Problem, params: Any, stats: Any) -> Carry:
    """Returns a carry with buffers of its own, which the steps may overwrite."""
    params, stats = jax.tree.map(jax.numpy.copy, (params, stats))
    descent_state = problem.descent(jax.numpy.float32(0)).init(params)
    carry = Carry(params, stats, (problem.optimizer.build().init(params), *descent_state))
    return problem.backend.devices.kept_in_place(carry)


def step(problem: Problem, carry: Carry, turn: Turn) -> tuple[Carry, dict[str, jax.Array]]:
    """Returns the new carry, and scalars about the step that include the loss before it."""
    params = carry.params
    optimizer = problem.optimizer
    task = problem.task.number
    devices = problem.backend.devices

    measured = problem.measure(turn, params, carry.stats, optimizer.share)
    measured = measured.converted(devices.kept_in_place, devices.kept_in_place)
    # So that all optimizers round the same gradient alike.
    measured = measured.converted(problem.backend.layers.once, lambda point: point)
    measured = dataclasses.replace(measured, is_replicated=not devices.splits_weights)

    flat_state, *descent_state = carry.optimizer_state
    measured, (corrected, flat_state) = hand_over(
        measured, optimizer.build().update, flat_state, params, task=task
    )
    updates, descent_state = problem.descent(turn.learning_rate).update(
        corrected,
        tuple(descent_state),
        params,
        task=task,
        value=measured.loss,
        grad_fn=measured.grad_fn,
    )
    updates = jax.tree.map(optax.tree.scale, problem.rate_scales, updates)
    state = (flat_state, *descent_state)

    report = optimizer.report(carry.optimizer_state, state, measured.whole, corrected)
    report["loss"] = measured.loss
    stats = problem.new_stats(turn, carry.stats, measured)
    return Carry(optax.apply_updates(params, updates), stats, state), report
