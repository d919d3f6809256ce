"""Notices when the gradient that reaches an optimizer is not the one that `grad_fn` gives.

The optimizer would take the difference for curvature, and train wrongly without a sign.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import is_traced, when
from cflat_jax.optim.core.step import Step
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves
from cflat_jax.optim.core.vector import Vector, norm

REFUSED = -1
"""What `grad_evals` holds once the gradients have disagreed."""
GRADIENTS = 2
"""What the comparison takes."""
_TOLERANCE = 0.05
"""Relative to the gradient's length."""
_NUDGE = 2.0**-11
"""Scaling the weights by this much changes how half precision rounds, and little else."""
_NOISE_MARGIN = 2
_REMEDY = (
    "Put this optimizer first in the chain and outside `optax.MultiSteps`, or use "
    "`cflat_jax.value_and_grad`, which any chain can follow."
)


def require_untouched(trained: TrainedLeaves, updates: PyTree, taken: PyTree) -> None:
    """Compares `updates` with a gradient that this package took. It needs no computation."""
    if not all(map(operator.is_, trained.leaves_of(updates), trained.leaves_of(taken))):
        raise ValueError(f"A transformation has changed the gradient on its way here. {_REMEDY}")


def is_due(state: Any) -> jax.Array:
    """Only the first step after `init` is checked."""
    return state.task_step == 0


def disagrees(step: Step, state: Any) -> jax.Array:
    """Compares the caller's gradient with `grad_fn`'s, if that is due."""
    differs = when(is_due(state), lambda: _differs(step), lambda: jnp.array(False))
    is_refused = differs | (state.grad_evals == REFUSED)
    if not is_traced(is_refused) and is_refused:
        raise ValueError(
            "The gradient given to `update` is not `grad_fn(params)`. Make both with the same "
            f"batch, random key and loss scale. {_REMEDY}"
        )
    return is_refused


def _differs(step: Step) -> jax.Array:
    """No fixed tolerance would do: in half precision, or near a minimum, two evaluations of one
    gradient can be far apart. So a second one, at slightly larger weights, measures that noise."""
    theta, g = jax.lax.stop_gradient((step.theta, step.g))

    def sketch_at(factor: jax.Array) -> Vector:
        return _sketch(step.gradient_at(factor * theta))

    factors = jnp.array([0, max(_NUDGE, step.trained.epsilon)], jnp.float32)
    if is_traced((theta, g)):  # In a loop, the program holds one backward pass for both.
        both = jax.lax.map(sketch_at, factors)
        expected = jax.tree.map(lambda piece: piece[0], both)
        nudged = jax.tree.map(lambda piece: piece[1], both)
    else:
        expected, nudged = map(sketch_at, factors)

    distance = norm(_sketch(g) - expected)
    noise = norm(nudged - expected)
    return distance > _TOLERANCE * step.g_norm + _NOISE_MARGIN * noise


def _sketch(gradient: Vector) -> Vector:
    """Sums each leaf down to its longest axis, so that comparing takes no memory to speak of.

    The entries get weights that are as good as random, which roughly preserves distances.
    """

    def shrunk(leaf: jax.Array) -> jax.Array:
        if leaf.ndim < 2:
            return leaf
        others = sorted(range(leaf.ndim), key=leaf.shape.__getitem__)[:-1]
        angles = jnp.ones((), leaf.dtype)
        for axis in others:
            places = jax.lax.broadcasted_iota(leaf.dtype, leaf.shape, axis)
            angles = 0.7 * angles + 2.4 * places
        return jnp.sum(2**0.5 * jnp.cos(angles) * leaf, others)

    return jax.tree.map(shrunk, gradient)
