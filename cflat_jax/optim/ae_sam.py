"""AE-SAM."""

from typing import NamedTuple

import jax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.trigger import Moments, Trigger
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation
from cflat_jax.optim.sam import sam_if


class AESAMState(NamedTuple):
    """The counters of `CounterState`, and the moving mean and deviation of ‖g‖²."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    sharpness_moments: Moments


def ae_sam(
    rho: ScalarOrSchedule = 0.05,
    trigger: ScalarOrSchedule | None = 0.0,
    *,
    trigger_decay: float = 0.9,
    mask: Mask = None,
) -> Optimizer:
    """AE-SAM: `sam` when the gradient is unusually large, and the plain gradient otherwise.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task.
        trigger: SAM runs when the squared gradient norm is this many moving deviations above its
            moving mean. None runs it at every step.
        trigger_decay: Decay of the moving mean and deviation.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, grad_fn = cflat_jax.ae_sam(rho=0.5), jax.grad(lambda w: w**2)
        >>> state = tx.init(jnp.array(0.0))
        >>> for params in jnp.array([4.0, 1.0]):  # A large gradient, then a small one.
        ...     updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        ...     print(updates)
        9.0
        2.0

    References:
        Jiang et al., "An Adaptive Policy to Employ Sharpness-Aware Minimization", ICLR 2023.
    """
    validation.radius(rho=rho)
    gate = Trigger(trigger, trigger_decay)

    def initial_state(trained: TrainedLeaves) -> AESAMState:
        return AESAMState(*zero_counters(), gate.initial(trained.working_dtype))

    def rule(step: Step, state: AESAMState) -> Outcome:
        fires, moments = gate.observe(step, state.sharpness_moments, step.g_norm)
        return sam_if(fires, step, state._replace(sharpness_moments=moments), rho)

    return transformation(rule, mask, initial_state)
