"""C-Flat Turbo's rule, with the line and equation numbers of the paper's Algorithm 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core import precision
from cflat_jax.optim.core.branching import Flag, one_after, when
from cflat_jax.optim.core.cache import Cache, Refresh
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.trigger import Moments, Trigger
from cflat_jax.optim.core.vector import Vector, is_finite, norm, unit


class TurboRecord(NamedTuple):
    """What the last step did, for logging. A term that fired and was not refreshed was reused."""

    sharpness_fired: jax.Array
    """Whether the sharpness term was added."""
    sharpness_refreshed: jax.Array
    """Whether it was measured, rather than reused."""
    flatness_fired: jax.Array
    """Whether the flatness term was added."""
    flatness_refreshed: jax.Array
    """Whether it was measured, rather than reused."""
    reuse_interval: jax.Array
    """The number of steps between refreshes in this task."""
    gradient_norm: jax.Array
    """The norm of the gradient g."""
    proxy_gradient_norm: jax.Array
    """The norm of g_0, the gradient at the proxy point."""


@precision.takes_differences
class TurboState(NamedTuple):
    """The state of `cflat_turbo`."""

    grad_evals: jax.Array
    """The number of gradients since `init`, yours included."""
    task_step: jax.Array
    """The number of steps taken in the current task."""
    last_task: jax.Array
    """The task of the last step."""
    sharpness_moments: Moments
    """The `moving_mean` and `moving_deviation` of ‖g‖²."""
    flatness_moments: Moments
    """The same for ‖g_0‖²."""
    sharpness_cache: Cache
    """Its `cached_component` is v_s, the part of g_s that is orthogonal to g. That is a tree like
    the parameters, with None for frozen leaves. `filled_at` is the step that filled it, or −1."""
    flatness_cache: Cache
    """The same for v_f, the part of g_f that is orthogonal to g_0."""
    last_step: TurboRecord
    """What the last step did."""


class Symbols(NamedTuple):
    """The algorithm's settings at one step."""

    rho: ScalarOrSchedule
    rho_probe: ScalarOrSchedule
    lam: float
    beta_s: jax.Array
    beta_f: jax.Array
    k: jax.Array
    trigger: Trigger
    refresh: Refresh
    cache_decay: float
    reuses_g_0: Flag = True
    """Whether a reused g_f includes g_0, as it does in the paper."""
    most_beta: float = jnp.inf


class Found(NamedTuple):
    """What the gradients of a step add to the state."""

    v_s: Cache
    v_f: Cache
    g_0_norm: jax.Array


class Decision(NamedTuple):
    """What becomes of one term."""

    adds: jax.Array
    refreshes: jax.Array
    moments: Moments


def turbo_step(step: Step, state: TurboState, p: Symbols) -> Outcome:
    """Most steps add neither term. Deciding that first spares them all further work."""
    sharp, flat = decide(step, state, p, g_0_norm=step.g_norm)
    outcome = when(
        sharp.adds | flat.adds,
        lambda: algorithm_1(step, state, p, sharp, flat),
        lambda: without_gradients(step, state, step.g),
    )
    return recorded(step, state, p, outcome)


def algorithm_1(
    step: Step, state: TurboState, p: Symbols, sharp: Decision, flat_at_theta: Decision
) -> Outcome:
    v_s, v_f = state.sharpness_cache, state.flatness_cache
    takes_g_0 = sharp.adds & is_g_0_of_use(step, state, p)
    exact, taken = step.in_full_precision(sharp.refreshes | (flat_at_theta.refreshes & ~takes_g_0))
    g, g_norm = exact.g, exact.g_norm

    # Lines 5 to 13: SAM's gradient g_s (Eq. 4), or its simulation from the cache.
    heading = when(
        sharp.refreshes,
        lambda: exact.sam_gradient(p.rho) - g,
        lambda: unit(v_s.vector(step)),
        makes_new_arrays=True,
    )
    beta_s = p.beta_s * sharp.adds * v_s.has_term(step, p.rho)
    g_s = g + jnp.where(sharp.refreshes, 1, beta_s * g_norm) * heading

    # Lines 14 and 15: g_0 at the proxy point θ + ε_1 (Eq. 5), which is θ without a sharpness term.
    # Each branch works ε_1 out for itself, which spares keeping it.
    def epsilon_1() -> Vector:
        return step.perturbation(takes_g_0 * step.value_of(p.rho), unit(heading))

    g_0 = when(takes_g_0, lambda: step.gradient_at(epsilon_1()), lambda: g, makes_new_arrays=True)
    g_0_norm = norm(g_0)

    # Lines 16 to 23: the flatness gradient g_1 − g_0, or its simulation from the cache.
    watched_norm = jnp.where(takes_g_0, g_0_norm, step.g_norm)
    _, flat = decide(step, state, p, watched_norm)
    adds_g_f = flat.adds & v_f.has_term(step, p.rho_probe)

    def g_1() -> Vector:
        return step.gradient_at(step.perturbation(p.rho_probe, unit(g_0, g_0_norm), epsilon_1()))

    g_f = when(
        flat.refreshes,
        lambda: g_1() - g_0,
        lambda: adds_g_f * (p.reuses_g_0 * g_0 + p.beta_f * g_0_norm * unit(v_f.vector(step))),
        makes_new_arrays=True,
    )

    # Lines 8 and 20 come last, so that a gradient which is not finite leaves the caches alone.
    finite = jnp.isfinite(step.g_norm + g_0_norm) & is_finite(heading) & is_finite(g_f)
    finite = step.holds_on_all_shards(finite)
    storing = p.cache_decay, p.most_beta
    v_s = v_s.refreshed_if(finite & sharp.refreshes, step, heading, g, g_norm, *storing)
    v_f = v_f.refreshed_if(finite & flat.refreshes, step, g_f, g_0, g_0_norm, *storing)
    taken = taken + sharp.refreshes + takes_g_0 + flat.refreshes
    return Outcome(one_after(v_s.filled_at + v_f.filled_at) * (g_s + p.lam * g_f), Found(v_s, v_f, watched_norm), taken, finite)


def decide(
    step: Step, state: TurboState, p: Symbols, g_0_norm: jax.Array
) -> tuple[Decision, Decision]:
    """Line 4, and the tests of lines 5 and 6 for sharpness, and of 16 and 17 for flatness."""

    def of_term(moments: Moments, cache: Cache, gradient_norm: jax.Array) -> Decision:
        fires, moments = p.trigger.observe(step, moments, gradient_norm)
        is_due = cache.is_due(step, p.k, p.refresh)
        # An empty cache has nothing to simulate a term from.
        return Decision(fires & (is_due | cache.is_filled), fires & is_due, moments)

    return (
        of_term(state.sharpness_moments, state.sharpness_cache, step.g_norm),
        of_term(state.flatness_moments, state.flatness_cache, g_0_norm),
    )


def is_g_0_of_use(step: Step, state: TurboState, p: Symbols) -> jax.Array:
    """Where a reused g_f has no g_0 in it, only a refresh is worth that gradient."""
    return p.reuses_g_0 | state.flatness_cache.is_due(step, p.k, p.refresh)


def without_gradients(step: Step, state: TurboState, direction: Vector) -> Outcome:
    found = Found(state.sharpness_cache, state.flatness_cache, step.g_norm)
    return Outcome(direction, found, finite=True)


def recorded(step: Step, state: TurboState, p: Symbols, outcome: Outcome) -> Outcome:
    """Makes the new state. On a GPU, each number that left a branch would cost a kernel more."""
    v_s, v_f, g_0_norm = outcome.state
    sharp, flat = decide(step, state, p, g_0_norm)
    flags = sharp.adds, sharp.refreshes, flat.adds, flat.refreshes
    after = state._replace(
        sharpness_moments=sharp.moments,
        flatness_moments=flat.moments,
        sharpness_cache=v_s,
        flatness_cache=v_f,
        last_step=TurboRecord(*flags, p.k, step.g_norm, g_0_norm),
    )
    return outcome._replace(state=after)
