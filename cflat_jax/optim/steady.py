"""What `steady` changes in Turbo's rule: a fitted β, and a compensated radius."""

import jax.numpy as jnp

from cflat_jax.optim import turbo
from cflat_jax.optim.core.branching import Flag, when
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.vector import unit
from cflat_jax.optim.turbo import Symbols, TurboState


def compensated(p: Symbols, step: Step) -> Symbols:
    """Steps' terms are nearly orthogonal, so k of them add up to √k times one."""
    stretch = jnp.sqrt(step.value_of(p.k))

    def widened(radius: ScalarOrSchedule) -> ScalarOrSchedule:
        return lambda index: stretch * (radius(index) if callable(radius) else radius)

    # Near a loss of 0, such a term can be hundreds of times its gradient. Fitted to that, the reuse
    # on the next ordinary batch would throw the weights away.
    return p._replace(rho=widened(p.rho), rho_probe=widened(p.rho_probe), most_beta=1)


def fitted(p: Symbols, state: TurboState, applies: Flag = True) -> Symbols:
    """Takes each cache's own β. The exact g_f holds no g_0, so a fitted one leaves it out."""
    return p._replace(
        beta_s=jnp.where(applies, state.sharpness_cache.fit.fitted_beta, p.beta_s),
        beta_f=jnp.where(applies, state.flatness_cache.fit.fitted_beta, p.beta_f),
        reuses_g_0=jnp.logical_not(applies),
    )


def fitted_step(step: Step, state: TurboState, p: Symbols) -> Outcome:
    """A fitted reuse takes no gradient, so most steps need only one sum of g and the caches."""
    p = fitted(p, state)
    sharp, flat = turbo.decide(step, state, p, g_0_norm=step.g_norm)

    def from_the_caches() -> Outcome:
        v_s, v_f = state.sharpness_cache, state.flatness_cache
        beta_s = p.beta_s * sharp.adds * v_s.has_term(step, p.rho)
        beta_f = p.beta_f * flat.adds * v_f.has_term(step, p.rho_probe)
        g_s = step.g + beta_s * step.g_norm * unit(v_s.vector(step))
        g_f = beta_f * step.g_norm * unit(v_f.vector(step))
        return turbo.without_gradients(step, state, g_s + p.lam * g_f)

    takes_g_0 = sharp.adds & turbo.is_g_0_of_use(step, state, p)
    outcome = when(
        sharp.refreshes | takes_g_0 | flat.refreshes,
        lambda: turbo.algorithm_1(step, state, p, sharp, flat),
        from_the_caches,
    )
    return turbo.recorded(step, state, p, outcome)
