"""Sharpness-aware minimisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import Flag, when
from cflat_jax.optim.core.steering import Radius, direction_lengthening, first_radius, with_radius
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation
from cflat_jax.optim.link.stepping import climbs_on_a_share


@climbs_on_a_share
class SAMState(CounterState):
    """The counters alone."""


@climbs_on_a_share
class SteeredState(NamedTuple):
    """The counters of `CounterState`, and the radius for the task's next step."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    steered_radius: jax.Array


def sam(
    rho: Radius = 0.05,
    *,
    rho_strength: float | None = None,
    adaptive: bool = False,
    mask: Mask = None,
) -> Optimizer:
    """SAM: replaces the gradient by the one at `rho` uphill, at two gradients a step.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task. "auto" starts
            each task with a tiny radius, and slowly steers it by the loss, whatever its scale.
        rho_strength: With "auto", the perturbation is to raise each batch's loss by this much of
            its size. None is 0.25.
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

    def rule(step: Step, state: Any, radius: ScalarOrSchedule) -> Outcome:
        return Outcome(step.sam_gradient(radius), state, 1)

    def initial_state(trained: TrainedLeaves) -> SAMState | SteeredState:
        if isinstance(rho, str):
            return SteeredState(*zero_counters(), first_radius(trained))
        return SAMState(*zero_counters())

    steered = with_radius(rule, rho, rho_strength, _lengthening)
    return transformation(steered, mask, initial_state, adaptive=adaptive)


def _lengthening(step: Step, outcome: Outcome) -> jax.Array:
    """On a share s, the perturbation is 1/√s times as long, so it may do that much more."""
    return float(step.share) ** 0.5 * direction_lengthening(step, outcome)


def sam_if(flag: Flag, step: Step, state: Any, rho: ScalarOrSchedule) -> Outcome:
    """Gives SAM's gradient on the steps that have `flag` set, and g on the others."""

    def sam_step() -> Outcome:
        ready, taken = step.prepared(subtracts=False)
        return Outcome(ready.sam_gradient(rho), None, 1 + taken)

    return when(flag, sam_step, lambda: Outcome(step.g, None, jnp.int32(0)))._replace(state=state)
