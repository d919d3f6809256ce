"""SS-SAM."""

import jax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation
from cflat_jax.optim.sam import sam_if


def ss_sam(
    rho: ScalarOrSchedule = 0.05,
    probability: ScalarOrSchedule = 0.5,
    *,
    key: jax.Array,
    mask: Mask = None,
) -> Optimizer:
    """SS-SAM: `sam` on a random share of the steps, and the plain gradient on the others.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task.
        probability: The chance that a step runs SAM.
        key: A JAX random key, the same on all devices. Each draw follows from it, the task and
            the step, so the state holds no key.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> first_three_steps = lambda step: jnp.where(step < 3, 1.0, 0.0)
        >>> tx = cflat_jax.ss_sam(probability=first_three_steps, key=jax.random.key(0))
        >>> params, grad_fn = jnp.array(1.0), jax.grad(lambda w: w**2)
        >>> state = tx.init(params)
        >>> for _ in range(10):
        ...     _, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        >>> int(state.grad_evals)  # Two of them checked the first step.
        15

    References:
        Zhao et al., "SS-SAM: Stochastic Scheduled Sharpness-Aware Minimization for Efficiently
        Training Deep Neural Networks", 2022.
    """
    validation.radius(rho=rho)
    if not callable(probability):
        validation.fraction(probability=probability)
    try:
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError):
        raise ValueError(f"`key` must be like `jax.random.key(0)`, but got {key!r}.") from None

    def rule(step: Step, state: CounterState) -> Outcome:
        step_key = jax.random.fold_in(jax.random.fold_in(key, step.task), step.index)
        # Always float32, so that the draws do not depend on the parameters' precision.
        drawn = jax.random.bernoulli(step_key, step.value_of(probability).astype("float32"))
        return sam_if(drawn, step, state, rho)

    return transformation(rule, mask)
