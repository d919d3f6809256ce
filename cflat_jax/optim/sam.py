"""Sharpness-aware minimisation."""

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.masks import Mask
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.transformation import Optimizer, transformation


def sam(rho: ScalarOrSchedule = 0.05, *, adaptive: bool = False, mask: Mask = None) -> Optimizer:
    """SAM: replaces the gradient by the one at `rho` uphill, at two gradients a step.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task.
        adaptive: Scale each weight's perturbation by its size, as ASAM (Kwon et al., ICML 2021)
            does. `rho` is then relative, and wants to be about ten times as large.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Example:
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
    validation.radius(rho=rho)

    def rule(step: Step, state: CounterState) -> Outcome:
        return step.finish(step.probe(step.origin, rho), 1)

    return transformation(rule, mask, adaptive=adaptive)
