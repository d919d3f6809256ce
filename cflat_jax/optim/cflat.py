"""C-Flat."""

from typing import Any

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.geometry import add_scaled, subtract, unit
from cflat_jax.optim.core.masks import Mask
from cflat_jax.optim.core.step import (
    DifferenceState,
    Outcome,
    ScalarOrSchedule,
    Step,
    difference_state,
)
from cflat_jax.optim.core.transformation import Optimizer, transformation


def cflat(
    rho: ScalarOrSchedule = 0.05,
    lam: float = 0.2,
    *,
    rho_probe: ScalarOrSchedule | None = None,
    adaptive: bool = False,
    mask: Mask = None,
) -> Optimizer:
    """C-Flat: penalises both the highest loss and the steepest slope nearby, at four gradients.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task.
        lam: Weight of the flatness term. With 0, the update is that of `sam`.
        rho_probe: Radius of the flatness probe; `rho` if None. A smaller one weakens that term.
        adaptive: Scale each weight's perturbation by its size, as for `sam`.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.cflat(rho=0.5, lam=0.25), jnp.array(1.0)
        >>> grad_fn = jax.grad(lambda w: w**2)
        >>> updates, _ = tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)
        >>> float(updates)  # g_s = 2·1.5, and g_f = 2·2 − 2·1.5.
        3.25

    References:
        Bian et al., "Make Continual Learning Stronger via C-Flat", NeurIPS 2024.
    """
    probe_radius = rho if rho_probe is None else rho_probe
    validation.radius(rho=rho, rho_probe=probe_radius)
    validation.non_negative(lam=lam)

    def rule(step: Step, state: DifferenceState) -> Outcome:
        return cflat_step(step, rho, probe_radius, lam)

    return transformation(rule, mask, difference_state, adaptive=adaptive)


def cflat_step(
    step: Step, rho: ScalarOrSchedule, rho_probe: ScalarOrSchedule, lam: float, **fields: Any
) -> Outcome:
    """Ends the step with g_s + λ·g_f, at three further gradients."""
    step = step.in_full_precision()
    sharp = step.probe(step.origin, rho)
    proxy = step.anchor(unit(subtract(sharp, step.origin.gradient)), rho)
    flatness = subtract(step.probe(proxy, rho_probe), proxy.gradient)
    return step.finish(add_scaled(sharp, lam, flatness), 3, **fields)
