"""Many steps in one compiled program, so that Python does not run between them. It is pure.

On a GPU, XLA still copies the predicate of each conditional to the host, and waits for it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.backends.devices import Devices
from cflat_jax.data.batches import Batch
from cflat_jax.data.images.views import normalised
from cflat_jax.training.step import Carry, Problem, Turn, step


class Chunk(NamedTuple):
    """The steps [start, stop) of a feed's block. The bounds are arrays, so one program serves."""

    block: Batch
    scaling: Any
    learning_rates: Any
    """One for each step of the block."""
    first_number: Any
    """Of the block's first step, within its phase."""
    start: Any
    stop: Any

    def turn(self, at: Any) -> Turn:
        def row(field: jax.Array) -> jax.Array:
            return normalised(field[at], self.scaling) if field.dtype == jnp.uint8 else field[at]

        return Turn(jax.tree.map(row, self.block), self.learning_rates[at], self.first_number + at)


def _with_whole_masks(block: Batch, devices: Devices) -> Batch:
    """Lets each device count a batch's rows, which would otherwise take an exchange each time."""
    others = tuple(_with_whole_masks(other, devices) for other in block.others)
    return block._replace(valid=Devices(devices.mesh).kept_in_place(block.valid), others=others)


@functools.partial(jax.jit, donate_argnames="carry")
def train_chunk(problem: Problem, carry: Carry, chunk: Chunk) -> tuple[Carry, dict[str, jax.Array]]:
    """Returns the new carry; and by step of the block, the loss and the optimizer's report."""

    devices = problem.backend.devices
    chunk = chunk._replace(block=_with_whole_masks(chunk.block, devices))
    state = carry.optimizer_state
    names = ["loss", *problem.optimizer.report(state, state, carry.params, carry.params)]

    def body(at: jax.Array, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        before, table = state
        turn = chunk.turn(at)
        turn = turn._replace(batch=_with_whole_masks(turn.batch, devices))
        after, report = problem.backend.looped(step)(problem, before, turn)
        row = jnp.array([report[name] for name in names], jnp.float32)
        return after, table.at[at].set(row)

    table = jnp.zeros((len(chunk.learning_rates), len(names)), jnp.float32)
    carry, table = jax.lax.fori_loop(chunk.start, chunk.stop, body, (carry, table))
    columns = dict(zip(names, table.T, strict=True))
    return devices.kept_in_place((carry, columns))


@functools.partial(jax.jit, static_argnames="function", donate_argnames="total")
def add_gradients(
    function: Callable[[jax.Array], jax.Array],
    problem: Problem,
    at: Carry,
    chunk: Chunk,
    total: Any,
) -> Any:
    """Adds `function` of each leaf of each step's gradient to `total`. Nothing is updated."""

    def added(problem: Problem, total: Any, turn: Turn) -> Any:
        grads = problem.measure(turn, at.params, at.stats).whole
        return jax.tree.map(lambda sum, leaf: sum + function(leaf), total, grads)

    def body(number: jax.Array, total: Any) -> Any:
        return problem.backend.looped(added)(problem, total, chunk.turn(number))

    total = jax.lax.fori_loop(chunk.start, chunk.stop, body, total)
    return problem.backend.devices.kept_in_place(total)
