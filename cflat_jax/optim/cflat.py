"""C-Flat."""

from typing import Any, NamedTuple

import jax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.steering import Radius, first_radius, with_radius
from cflat_jax.optim.core.step import (
    CounterState,
    Outcome,
    ScalarOrSchedule,
    Step,
    zero_counters,
)
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.vector import unit
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


class SteeredCFlatState(NamedTuple):
    """The counters of `CounterState`, and the radius for the task's next step."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    steered_radius: jax.Array


def cflat(
    rho: Radius = 0.05,
    lam: float = 0.2,
    *,
    rho_strength: float | None = None,
    rho_probe: ScalarOrSchedule | None = None,
    adaptive: bool = False,
    mask: Mask = None,
) -> Optimizer:
    """C-Flat: penalises both the highest loss and the steepest slope nearby, at four gradients.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task. "auto" steers
            it by the loss, as in `sam`.
        lam: Weight of the flatness term. With 0, the update is that of `sam`.
        rho_strength: That of `rho="auto"`, as in `sam`.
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
    if rho_probe is not None:
        validation.radius(rho_probe=rho_probe)
    validation.non_negative(lam=lam)

    def rule(step: Step, state: Any, radius: ScalarOrSchedule) -> Outcome:
        return cflat_step(step, state, radius, radius if rho_probe is None else rho_probe, lam)

    def initial_state(trained: TrainedLeaves) -> CounterState | SteeredCFlatState:
        if isinstance(rho, str):
            return SteeredCFlatState(*zero_counters(), first_radius(trained))
        return zero_counters()

    steered = with_radius(rule, rho, rho_strength)
    return transformation(steered, mask, initial_state, subtracts="always", adaptive=adaptive)


def cflat_step(
    step: Step, state: Any, rho: ScalarOrSchedule, rho_probe: ScalarOrSchedule, lam: float
) -> Outcome:
    step, taken = step.prepared()
    g_s = step.sam_gradient(rho)
    to_proxy = step.perturbation(rho, unit(g_s - step.g))
    g_0 = step.gradient_at(to_proxy)
    g_f = step.gradient_at(step.perturbation(rho_probe, unit(g_0), after=to_proxy)) - g_0
    return Outcome(g_s + lam * g_f, state, 3 + taken)
