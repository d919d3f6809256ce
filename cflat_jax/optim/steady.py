"""What `steady` changes in Turbo's rule: a fitted β, and a compensated radius."""

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.vector import unit
from cflat_jax.optim.turbo import Symbols, TurboState, decide, only_if, reach


def compensated(p: Symbols, step: Step) -> Symbols:
    """Steps' terms are nearly orthogonal, so k of them add up to √k times one."""
    stretch = jnp.sqrt(step.value_of(p.k))

    def widened(radius: ScalarOrSchedule) -> ScalarOrSchedule:
        return lambda index: stretch * (radius(index) if callable(radius) else radius)

    # Near a loss of 0, such a term can be hundreds of times its gradient. Fitted to that, the reuse
    # on the next ordinary batch would throw the weights away.
    return p._replace(rho=widened(p.rho), rho_probe=widened(p.rho_probe), most_beta=1)


def fitted(p: Symbols, state: TurboState, kept: float | jax.Array = 0.0) -> Symbols:
    """Takes each cache's own β. The exact g_f holds no g_0, so a fitted one leaves it out.

    The paper's way of reuse is mixed in with the weight `kept`.
    """
    return p._replace(
        beta_s=kept * p.beta_s + (1 - kept) * state.sharpness_cache.fit.fitted_beta,
        beta_f=kept * p.beta_f + (1 - kept) * state.flatness_cache.fit.fitted_beta,
        g_0_weight=kept,
    )


def fitted_step(step: Step, state: TurboState, p: Symbols) -> Outcome:
    """A fitted reuse takes no gradient, so most steps need only one sum of g and the caches."""
    p = fitted(p, state)
    sharp, flat = decide(step, state, p, step.g_norm)
    takes_g_0 = sharp.adds & (reach(step, state, p) > 0)
    measures = sharp.refreshes | takes_g_0 | flat.refreshes
    outcome = only_if(measures, step, state, p)

    # Read inside the conditional, the caches would be copied on their way through it.
    v_s, v_f = outcome.state.sharpness_cache, outcome.state.flatness_cache
    sharpness = sharp.reuses * p.beta_s * unit(v_s.vector(step))
    flatness = flat.reuses * p.beta_f * unit(v_f.vector(step))
    reused = ~measures * step.g_norm * (sharpness + p.lam * flatness)
    return outcome._replace(direction=outcome.direction + reused)
