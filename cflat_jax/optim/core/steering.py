"""`rho="auto"`: a radius that follows the loss, and does not depend on its scale."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import Outcome, Rule, ScalarOrSchedule, Step
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.vector import norm

Radius: TypeAlias = ScalarOrSchedule | Literal["auto"]
Lengthening: TypeAlias = Callable[[Step, Outcome], jax.Array]
"""Says how many times as long as g the gradient is after the perturbation."""

STRENGTH = 0.25
_FIRST_RADIUS = 1e-3
_LEAST_RADIUS = 1e-7
"""From 0, it could never grow again."""
_PACE = 0.01
"""The most that the radius's logarithm changes in a step. A short task thus ends before the radius
matters, which is as it should be: flatness only slows a network that has yet to fit its data."""
_MOST_GROWTH = 4.0
"""The gradient may grow by this many times the strength. That holds the radius where a constant in
the loss would inflate it."""
_MOST_OF_THE_WEIGHTS = 0.05
"""Far out, a gradient may stop growing. So the radius is also held to this much of ‖θ‖."""


def direction_lengthening(step: Step, outcome: Outcome) -> jax.Array:
    return norm(outcome.direction) / step.g_norm


def first_radius(trained: TrainedLeaves) -> jax.Array:
    return jnp.full((), _FIRST_RADIUS, trained.working_dtype)


def with_radius(
    rule: Callable[[Step, Any, ScalarOrSchedule], Outcome],
    rho: Radius,
    strength: float | None,
    lengthening: Lengthening = direction_lengthening,
) -> Rule:
    """Gives `rule` its radius. For "auto", the state needs a field `steered_radius`."""
    if not isinstance(rho, str):
        validation.radius(rho=rho)
        if strength is not None:
            raise ValueError(f'`rho_strength` belongs to `rho="auto"`, but `rho` is {rho!r}.')
        return lambda step, state: rule(step, state, rho)
    validation.one_of("rho", rho, ("auto",))
    rise = STRENGTH if strength is None else strength
    validation.positive(rho_strength=rise)

    def steered(step: Step, state: Any) -> Outcome:
        radius = jnp.where(step.index == 0, _FIRST_RADIUS, state.steered_radius)
        outcome = rule(step, state, radius)
        following = _next_radius(step, radius, rise, lengthening(step, outcome))
        return outcome._replace(state=outcome.state._replace(steered_radius=following))

    return steered


def _next_radius(
    step: Step, radius: jax.Array, strength: float, lengthening: jax.Array
) -> jax.Array:
    """Aims at a perturbation that raises the loss by `strength` times its size.

    Each batch is compared with its own loss. A rise that suited the mean loss would be far too
    much for the many easy batches, as when a class is rare.
    """
    if step.loss is None:
        raise ValueError(
            '`rho="auto"` needs the loss at `params`. Pass it to `update` as `value=loss`, or use '
            "`cflat_jax.value_and_grad`."
        )
    size = step.pooled(jnp.abs(jnp.asarray(step.loss, radius.dtype)))
    rise = radius * step.pooled(step.slope)
    growth = jnp.maximum(step.pooled(lengthening) - 1, 0)
    room = strength * jnp.minimum(size / rise, _MOST_GROWTH / growth)
    # Without a rise, there is no telling whether the radius is too small or far too large.
    change = jnp.where((rise > 0) & ~jnp.isnan(room), jnp.log(room), 0)
    most = jnp.maximum(_MOST_OF_THE_WEIGHTS * step.weights_norm, _FIRST_RADIUS)
    return jnp.clip(radius * jnp.exp(_PACE * change.clip(-1, 1)), _LEAST_RADIUS, most)
