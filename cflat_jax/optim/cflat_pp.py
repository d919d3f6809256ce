"""C-Flat++."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.cflat import cflat_step
from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import when
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


class CFlatPPState(NamedTuple):
    """The counters of `CounterState`, and the trigger's."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    threshold_level: jax.Array
    """A, the value that the threshold rises to."""
    last_fired: jax.Array


def cflat_pp(
    rho: ScalarOrSchedule = 0.2,
    lam: float = 0.2,
    *,
    level: float = 5.0,
    steepness: float = 0.01,
    midpoint: float = 80,
    rate: float = 0.005,
    rho_probe: ScalarOrSchedule | None = None,
    mask: Mask = None,
) -> Optimizer:
    """C-Flat++: `cflat` when ‖g‖ reaches a threshold that follows it, and otherwise g itself.

    The threshold starts at 1.56 whatever the scale of the loss. With smaller gradients it takes
    hundreds of steps to come down, so a short task may never fire. In the long run half of the
    steps do, which makes 2.5 gradients a step.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task.
        lam: Weight of the flatness term.
        level: At step n of a task, the threshold is level·sigmoid(steepness·(n − midpoint)).
        steepness: See `level`.
        midpoint: See `level`.
        rate: Each step moves the level by this share of ‖g‖ less the threshold.
        rho_probe: Radius of the flatness probe; `rho` if None.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, grad_fn = cflat_jax.cflat_pp(), jax.grad(lambda w: w**2 / 2)
        >>> state = tx.init(jnp.array(0.0))
        >>> for params in jnp.array([1.0, 2.0]):  # Below the threshold, then above it.
        ...     _, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        ...     print(state.last_fired)
        False
        True

    References:
        Li et al., "C-Flat++", arXiv 2508.18860.
    """
    probe_radius = rho if rho_probe is None else rho_probe
    validation.radius(rho=rho, rho_probe=probe_radius)
    validation.non_negative(lam=lam, level=level, steepness=steepness, midpoint=midpoint, rate=rate)

    def initial_state(trained: TrainedLeaves) -> CFlatPPState:
        first = jnp.full((), level, trained.working_dtype)
        return CFlatPPState(*zero_counters(), first, jnp.zeros((), bool))

    def rule(step: Step, state: CFlatPPState) -> Outcome:
        height = jnp.where(step.index == 0, step.value_of(level), state.threshold_level)
        rise = step.value_of(steepness) * (step.index + 1 - step.value_of(midpoint))
        excess = step.pooled(step.g_norm) - height * jax.nn.sigmoid(rise)
        new_height = height + step.value_of(rate) * excess
        outcome = when(
            excess >= 0,
            lambda: cflat_step(step, None, rho, probe_radius, lam),
            lambda: Outcome(step.g, None),
        )
        after = state._replace(threshold_level=new_height, last_fired=excess >= 0)
        return outcome._replace(state=after)

    return transformation(rule, mask, initial_state, subtracts="at times")
