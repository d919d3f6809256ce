"""C-Flat Turbo's rule, with the line and equation numbers of the paper's Algorithm 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import one_after, when
from cflat_jax.optim.core.cache import Cache, Refresh
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step
from cflat_jax.optim.core.trigger import Moments, Trigger
from cflat_jax.optim.core.vector import Polar, Vector, norm, unit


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
    g_0_weight: float | jax.Array = 1.0
    """How much of g_0 a reused g_f includes. In the paper, it is all of it."""
    most_beta: float = jnp.inf


class Decision(NamedTuple):
    """What becomes of one term."""

    adds: jax.Array
    refreshes: jax.Array
    reuses: jax.Array
    moments: Moments


def turbo_step(step: Step, state: TurboState, p: Symbols) -> Outcome:
    """Most steps add neither term. Deciding that first spares them all further work."""
    sharp, flat = decide(step, state, p, step.g_norm)
    return only_if(sharp.adds | flat.adds, step, state, p)


def algorithm_1(step: Step, state: TurboState, p: Symbols) -> Outcome:
    """Its outcome has the two caches and ‖g_0‖ in the place of a state."""
    v_s, v_f = state.sharpness_cache, state.flatness_cache
    sharp, flat_at_theta = decide(step, state, p, step.g_norm)
    takes_g_0 = sharp.adds & (reach(step, state, p) > 0)
    subtracts = sharp.refreshes | (flat_at_theta.refreshes & ~takes_g_0)
    exact, taken = step.prepared(subtracts | takes_g_0, subtracts)
    g, g_norm = exact.g, exact.g_norm

    # Lines 5 to 13: g_s − g, from SAM's gradient (Eq. 4) or simulated from the cache.
    increment = when(
        sharp.refreshes,
        lambda: Polar.of(exact.sam_gradient(p.rho) - g),
        lambda: Polar(sharp.reuses * p.beta_s * g_norm, unit(v_s.vector(step))),
        makes_new_arrays=True,
    )
    g_s = g + increment.length * increment.heading

    # Lines 14 and 15: g_0 at the proxy point θ + ε_1 (Eq. 5), which is θ without a sharpness term.
    def epsilon_1() -> Vector:
        distance = takes_g_0 * reach(step, state, p) * step.value_of(p.rho)
        return step.perturbation(distance, increment.heading)

    g_0 = when(takes_g_0, lambda: exact.gradient_at(epsilon_1()), lambda: g, makes_new_arrays=True)
    g_0_norm = norm(g_0)
    watched_norm = jnp.where(takes_g_0, g_0_norm, step.g_norm)

    # Lines 16 to 23: the flatness gradient g_f, measured or simulated from the cache.
    _, flat = decide(step, state, p, watched_norm)

    def measured() -> Polar:
        g_1 = exact.gradient_at(step.perturbation(p.rho_probe, unit(g_0, g_0_norm), epsilon_1()))
        return Polar.of(g_1 - g_0)

    def simulated() -> Polar:
        heading = p.g_0_weight * unit(g_0, g_0_norm) + p.beta_f * unit(v_f.vector(step))
        return Polar(flat.reuses * g_0_norm, heading)

    g_f = when(flat.refreshes, measured, simulated, makes_new_arrays=True)

    # Lines 8 and 20 come late, so that a gradient which is not finite leaves the caches alone.
    lengths = step.g_norm + increment.length + g_0_norm + g_f.length
    finite = step.holds_on_all_shards(jnp.isfinite(lengths))
    storing = p.cache_decay, p.most_beta
    v_s = v_s.refreshed_if(finite & sharp.refreshes, step, increment, g, g_norm, *storing)
    v_f = v_f.refreshed_if(finite & flat.refreshes, step, g_f, g_0, g_0_norm, *storing)

    # Line 24.
    direction = one_after(v_s.filled_at + v_f.filled_at) * (g_s + p.lam * g_f.length * g_f.heading)
    taken = taken + sharp.refreshes + takes_g_0 + flat.refreshes
    return Outcome(direction, (v_s, v_f, watched_norm), taken, finite)


def decide(step: Step, state: TurboState, p: Symbols, g_0_norm: jax.Array) -> list[Decision]:
    """Line 4, and the tests of lines 5 and 6 for sharpness, and of 16 and 17 for flatness."""
    decisions = []
    for moments, cache, gradient_norm, radius in (
        (state.sharpness_moments, state.sharpness_cache, step.g_norm, p.rho),
        (state.flatness_moments, state.flatness_cache, g_0_norm, p.rho_probe),
    ):
        fires, moments = p.trigger.observe(step, moments, gradient_norm)
        is_due = cache.is_due(step, p.k, p.refresh)
        adds = fires & (is_due | cache.is_filled)  # An empty cache has nothing to simulate.
        decisions.append(
            Decision(adds, fires & is_due, adds & cache.has_term(step, radius), moments)
        )
    return decisions


def reach(step: Step, state: TurboState, p: Symbols) -> jax.Array:
    """Returns how far towards the proxy point g_0 is taken, which is 1 in the paper.

    Where a reused g_f has no g_0 in it, only a refresh is worth that gradient.
    """
    return jnp.where(state.flatness_cache.is_due(step, p.k, p.refresh), 1, p.g_0_weight)


def only_if(flag: jax.Array, step: Step, state: TurboState, p: Symbols) -> Outcome:
    """Runs the algorithm behind one conditional, and makes the new state.

    The state's numbers are worked out afterwards, since each costs a GPU a copy to leave a branch.
    """
    unchanged = state.sharpness_cache, state.flatness_cache, step.g_norm
    outcome = when(
        flag,
        lambda: algorithm_1(step, state, p),
        lambda: Outcome(step.g, unchanged, finite=True),
    )
    v_s, v_f, g_0_norm = outcome.state
    sharp, flat = decide(step, state, p, g_0_norm)
    flags = sharp.adds, sharp.refreshes, flat.adds, flat.refreshes
    record = TurboRecord(*flags, p.k, step.g_norm, g_0_norm)
    after = state._replace(sharpness_moments=sharp.moments, flatness_moments=flat.moments)
    return outcome._replace(
        state=after._replace(sharpness_cache=v_s, flatness_cache=v_f, last_step=record)
    )
