"""Steady: Turbo on a fixed budget."""

from typing import Any

from cflat_jax.optim.core.masks import Mask
from cflat_jax.optim.core.step import ScalarOrSchedule
from cflat_jax.optim.core.transformation import Optimizer
from cflat_jax.optim.turbo import cflat_turbo

STEADY: dict[str, Any] = {
    "beta": "auto",
    "k": 9,
    "k_growth": 0,
    "trigger": None,
    "compensate": True,
}


def steady(rho: ScalarOrSchedule = 0.05, *, mask: Mask = None) -> Optimizer:
    """Stands in for `cflat` at the same `rho`, at 1.33 gradients a step.

    Every ninth step is C-Flat's, at three times the radius. The steps between reuse its directions
    as far as those have proved to hold. This is `cflat_turbo` with `beta="auto"`, `k=9`,
    `trigger=None` and `compensate=True`, which is not in the paper.

    Unless you are replacing C-Flat, try `sam` on a quarter of the batch first. It costs less, and
    at a tuned radius it has gained as much or more.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax.numpy as jnp
        >>> flat, params = cflat_jax.steady(rho=0.05), jnp.array([1.0, 2.0])
        >>> loss_and_grad = cflat_jax.value_and_grad(flat, lambda w: jnp.sum(w**4))
        >>> state = flat.init(params)
        >>> for _ in range(9):
        ...     loss, grads, state = loss_and_grad(state, params)
        >>> int(state.grad_evals)
        12
    """
    return cflat_turbo(rho, mask=mask, **STEADY)
