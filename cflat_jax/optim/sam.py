"""Sharpness-aware minimisation."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.vector import dot, unit
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation

_FIRST_RADIUS = 1e-3
_RISE = 0.35
"""How far the perturbation is to raise the loss."""
_PACE = 0.01
"""The most that the radius's logarithm changes in a step. A short task thus ends before the radius
matters, which is as it should be: flatness only slows a network that has yet to fit its data."""


class SteeredState(NamedTuple):
    """The counters of `CounterState`, and the radius for the task's next step."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    steered_radius: jax.Array


def sam(
    rho: ScalarOrSchedule | Literal["auto"] = 0.05, *, adaptive: bool = False, mask: Mask = None
) -> Optimizer:
    """SAM: replaces the gradient by the one at `rho` uphill, at two gradients a step.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task. "auto" starts
            each task with a tiny radius, and slowly steers it to where the perturbation raises
            the loss by 0.35. That can ruin a rare class, or any loss but a mean cross-entropy.
        adaptive: Scale each weight's perturbation by its size, as ASAM (Kwon et al., ICML 2021)
            does. `rho` is then relative, and wants to be about ten times as large.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.sam(rho=0.5), jnp.array(1.0)
        >>> grad_fn = jax.grad(lambda w: w**2)
        >>> updates, _ = tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)
        >>> float(updates)  # The gradient at 1.5.
        3.0

    References:
        Foret et al., "Sharpness-Aware Minimization for Efficiently Improving Generalization",
        ICLR 2021.
    """
    if isinstance(rho, str):
        validation.one_of("rho", rho, ("auto",))
        return transformation(_steered_step, mask, _steered_state, adaptive=adaptive)
    validation.radius(rho=rho)

    def rule(step: Step, state: CounterState) -> Outcome:
        return Outcome(step.sam_gradient(rho), state, 1)

    return transformation(rule, mask, adaptive=adaptive)


def _steered_state(trained: TrainedLeaves) -> SteeredState:
    radius = jnp.full((), _FIRST_RADIUS, trained.working_dtype)
    return SteeredState(*zero_counters(), radius)


def _steered_step(step: Step, state: SteeredState) -> Outcome:
    radius = jnp.where(step.index == 0, _FIRST_RADIUS, state.steered_radius)
    epsilon = step.perturbation(radius, unit(step.g, step.g_norm))
    g_s = step.gradient_at(epsilon)

    # The trapezoid rule gives the rise of these rows' loss from the two gradients.
    rise_of_rows = dot(epsilon, step.g + g_s) / 2
    rise = step.pooled(float(step.share) * rise_of_rows)
    # Without a rise, there is no telling whether the radius is too small or far too large.
    shortfall = jnp.log(_RISE / jnp.where(rise > 0, rise, _RISE))
    steered = radius * jnp.exp(_PACE * jnp.clip(shortfall, -1, 1))
    return Outcome(g_s, state._replace(steered_radius=steered), 1)
