"""C-Flat."""

from typing import Any

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.step import DifferenceState, Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.vector import unit
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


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
        return cflat_step(step, state, rho, probe_radius, lam)

    return transformation(rule, mask, DifferenceState.initial, adaptive=adaptive)


def cflat_step(
    step: Step, state: Any, rho: ScalarOrSchedule, rho_probe: ScalarOrSchedule, lam: float
) -> Outcome:
    step, retaken = step.in_full_precision()
    g_s = step.sam_gradient(rho)
    to_proxy = step.perturbation(rho, unit(g_s - step.g))
    g_0 = step.gradient_at(to_proxy)
    g_f = step.gradient_at(step.perturbation(rho_probe, unit(g_0), after=to_proxy)) - g_0
    return Outcome(g_s + lam * g_f, state, 3 + retaken)
