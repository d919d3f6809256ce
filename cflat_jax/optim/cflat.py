"""C-Flat."""

import optax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.geometry import Vector, add_scaled, subtract, unit
from cflat_jax.optim.core.step import CounterState, Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.trained import Mask
from cflat_jax.optim.core.transformation import transformation


def cflat(
    rho: ScalarOrSchedule = 0.05,
    lam: float = 0.2,
    *,
    rho_probe: ScalarOrSchedule | None = None,
    adaptive: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """C-Flat: penalises both the highest loss and the steepest slope nearby, at four gradients.

    It goes first in a chain, and `update` takes the same arguments as that of `cflat_turbo`.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task.
        lam: Weight of the flatness term. With 0, the update is that of `sam`.
        rho_probe: Radius of the flatness probe; `rho` if None. A smaller one weakens that term.
        adaptive: Scale each weight's perturbation by its size, as for `sam`.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Example:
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

    def rule(step: Step, state: CounterState) -> Outcome:
        return step.finish(cflat_direction(step, rho, probe_radius, lam), 3)

    return transformation(rule, mask, adaptive=adaptive)


def cflat_direction(
    step: Step, rho: ScalarOrSchedule, rho_probe: ScalarOrSchedule, lam: float
) -> Vector:
    """g_s + λ·g_f, at three further gradients."""
    sharp = step.probe(step.origin, rho)
    proxy = step.anchor(unit(subtract(sharp, step.origin.gradient)), rho)
    return add_scaled(sharp, lam, subtract(step.probe(proxy, rho_probe), proxy.gradient))
