"""C-Flat Turbo."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import Flag, when
from cflat_jax.optim.core.cache import Cache, Gradient, Refresh
from cflat_jax.optim.core.geometry import add_scaled, working_dtype
from cflat_jax.optim.core.probing import probe
from cflat_jax.optim.core.step import (
    Outcome,
    ScalarOrSchedule,
    Step,
    zero_counters,
)
from cflat_jax.optim.core.terms import Beta, CachedTerms
from cflat_jax.optim.core.trained import Mask, TrainedLeaves
from cflat_jax.optim.core.transformation import transformation
from cflat_jax.optim.core.trigger import Moments, Spread, Trigger


class TurboRecord(NamedTuple):
    """What the last step did, for logging. A term that fired and was not refreshed was reused."""

    sharpness_fired: jax.Array
    sharpness_refreshed: jax.Array
    flatness_fired: jax.Array
    flatness_refreshed: jax.Array
    reuse_interval: jax.Array
    """k_t."""
    gradient_norm: jax.Array
    """‖g‖."""
    proxy_gradient_norm: jax.Array
    """‖g_0‖."""


class TurboState(NamedTuple):
    """The state of `cflat_turbo`."""

    grad_evals: jax.Array
    """Gradient evaluations since `init`, the caller's own included."""
    task_step: jax.Array
    """Steps taken in the current task."""
    last_task: jax.Array
    """The task of the last step."""
    sharpness_moments: Moments
    """Moving mean and deviation of ‖g‖²."""
    flatness_moments: Moments
    """Moving mean and deviation of ‖g_0‖²."""
    sharpness_cache: Cache
    """v_s, the part of g_s that is orthogonal to g."""
    flatness_cache: Cache
    """v_f, the part of g_f that is orthogonal to g_0."""
    last_step: TurboRecord
    """What the last step did."""


def cflat_turbo(
    rho: ScalarOrSchedule = 0.05,
    lam: float = 0.2,
    beta: Beta = 0.8,
    k: int = 5,
    *,
    k_growth: float = 10,
    num_tasks: int | None = None,
    trigger: ScalarOrSchedule | None = 1.0,
    trigger_decay: float = 0.9,
    spread: Spread = "std",
    refresh: Refresh = "age",
    cache_decay: float = 0.0,
    rho_probe: ScalarOrSchedule | None = None,
    compensate: bool = False,
    adaptive: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """C-Flat Turbo: seeks flat minima like `cflat`, with one to four gradients a step.

    It turns the gradient g into g_s + lam·g_f, so it goes first in a chain. Each of the two terms
    is added only when its trigger fires, and is rebuilt from a cached direction between refreshes.
    Gradients that are not needed are not executed.

    `update` needs `params` and the keyword `grad_fn`: a pure function from parameters to
    gradients, with the batch and dropout key that gave g. It also takes `task`, an integer from 0;
    when that changes, the step count, caches and triggers restart.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task.
        lam: Weight of the flatness term.
        beta: Length of a reused direction, relative to the gradient's. "auto" fits it to
            how well the cache has predicted its refreshes, and takes no gradient for reuse.
        k: Steps between refreshes of a cache, in task 0.
        k_growth: Task t refreshes every k + floor(k_growth·t / num_tasks) steps.
        num_tasks: Number of tasks; if given, `update` requires `task`. None keeps k fixed.
        trigger: A term fires when its squared gradient norm is this many spreads above its moving
            mean. None fires at every step.
        trigger_decay: Decay of the moving mean and spread.
        spread: "std" for the moving deviation; "variance" for its square, which makes the trigger
            depend on the scale of the loss.
        refresh: "age" refreshes a cache once it is k steps old; "step" only at multiples of k.
        cache_decay: Weight of the old direction at a refresh.
        rho_probe: Radius of the flatness probe; `rho` if None. A smaller one weakens that term.
        compensate: Multiply the radii of a refresh by the root of the interval, so that it stands
            in for the steps between. Without this, Turbo regularises far less than `cflat` at the
            same `rho`. It is meant for `beta="auto", trigger=None, k=9`.
        adaptive: Scale each weight's perturbation by its size, as for `sam`.
        mask: A tree of booleans (True = trained) that is a prefix of the parameters, or a function
            returning one, or an NNX filter on paths. Other leaves are not perturbed, measured or
            cached, and their gradients pass through.

    Returns:
        A transformation whose state is a `TurboState`.

    Example:
        >>> import cflat_jax, jax, jax.numpy as jnp, optax
        >>> tx = optax.chain(cflat_jax.cflat_turbo(num_tasks=10), optax.sgd(0.1))
        >>> grad_fn = jax.grad(lambda w: jnp.sum(jnp.array([1.0, 3.0]) * w**2))
        >>> params = jnp.ones(2)
        >>> state = tx.init(params)
        >>> for _ in range(10):
        ...     updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn, task=0)
        ...     params = optax.apply_updates(params, updates)
        >>> int(optax.tree.get(state, "grad_evals"))  # C-Flat would have taken 40.
        13

    References:
        "A Faster Path to Continual Learning", CVPR 2026, arXiv 2604.11064, Algorithm 1.
    """
    validation.non_negative(lam=lam, k_growth=k_growth)
    validation.positive_integer(k=k, num_tasks=1 if num_tasks is None else num_tasks)
    validation.one_of("refresh", refresh, ("age", "step"))
    gate = Trigger(trigger, trigger_decay, spread)
    validation.one_of("compensate", compensate, (False, True))
    plain_terms = CachedTerms(rho, rho if rho_probe is None else rho_probe, beta, cache_decay)

    def initial_state(trained: TrainedLeaves) -> TurboState:
        dtype = working_dtype(trained.dtypes)
        record_dtypes = (bool, bool, bool, bool, jnp.int32, dtype, dtype)
        return TurboState(
            *zero_counters(),
            sharpness_moments=gate.initial(dtype),
            flatness_moments=gate.initial(dtype),
            sharpness_cache=Cache.empty(trained),
            flatness_cache=Cache.empty(trained),
            last_step=TurboRecord(*(jnp.zeros((), kind) for kind in record_dtypes)),
        )

    def rule(step: Step, state: TurboState) -> Outcome:
        origin = step.origin
        growth = 0 if num_tasks is None else k_growth * step.task // num_tasks
        interval = jnp.asarray(k + growth).astype(jnp.int32)
        terms = plain_terms
        if compensate:  # Steps' terms are nearly orthogonal, so k of them add up to √k times one.
            terms = dataclasses.replace(terms, boost=jnp.sqrt(step.value_of(interval)), most_beta=1)
        sharp_cache = state.sharpness_cache.current(step)
        flat_cache = state.flatness_cache.current(step)

        sharp_fired, sharp_moments = gate.observe(
            step, state.sharpness_moments, origin.gradient_norm
        )
        sharp_refresh = sharp_fired & sharp_cache.is_due(step, interval, refresh)
        # A fitted reuse has no g_0 in it, so only a refresh is worth that gradient.
        wants_proxy = flat_cache.is_due(step, interval, refresh) if isinstance(beta, str) else True

        def flatness_trigger(proxy_norm: jax.Array) -> tuple[Flag, jax.Array, dict[str, Any]]:
            """Whether flatness fires and refreshes; the state's small fields, now all known."""
            fired, moments = gate.observe(step, state.flatness_moments, proxy_norm)
            refreshed = fired & flat_cache.is_due(step, interval, refresh)
            record = TurboRecord(
                sharpness_fired=jnp.asarray(sharp_fired),
                sharpness_refreshed=sharp_refresh,
                flatness_fired=jnp.asarray(fired),
                flatness_refreshed=refreshed,
                reuse_interval=interval,
                gradient_norm=origin.gradient_norm,
                proxy_gradient_norm=proxy_norm,
            )
            fields = {"sharpness_moments": sharp_moments, "flatness_moments": moments}
            return fired, refreshed, fields | {"last_step": record}

        def wanted(proxy_norm: jax.Array) -> list[Flag]:
            # Without the sharpness term, the proxy point is θ itself and g_0 = g is free.
            return [sharp_refresh, sharp_fired & wants_proxy, flatness_trigger(proxy_norm)[1]]

        def regularise() -> Outcome:
            radii = [terms.boosted(step, radius) for radius in (rho, rho, terms.rho_probe)]
            found = probe(step, wanted, radii, jax.tree.leaves(sharp_cache.cached_component))
            flat_fired, flat_refresh, fields = flatness_trigger(found.proxy_norm)
            plain = Gradient(origin.gradient, origin.gradient_norm)
            sharp, new_sharp_cache = terms.term(
                step, sharp_cache, plain, lambda: found.sharp, sharp_refresh, sharp_fired
            )
            proxy = Gradient(found.proxy, found.proxy_norm)
            flat, new_flat_cache = terms.term(
                step, flat_cache, proxy, lambda: found.last, flat_refresh, flat_fired, True
            )
            return step.finish(
                add_scaled(add_scaled(origin.gradient, 1, sharp), lam, flat),
                sum(jnp.int32(flag) for flag in wanted(found.proxy_norm)),
                finite=jnp.isfinite(origin.gradient_norm) & jnp.isfinite(found.proxy_norm),
                sharpness_cache=new_sharp_cache,
                flatness_cache=new_flat_cache,
                **fields,
            )

        # On most steps neither trigger fires. Deciding that first keeps them clear of all
        # arithmetic on the caches.
        flat_fires_alone, _, idle_fields = flatness_trigger(origin.gradient_norm)
        return when(
            sharp_fired | flat_fires_alone,
            regularise,
            lambda: step.skip(
                sharpness_cache=sharp_cache, flatness_cache=flat_cache, **idle_fields
            ),
        )

    return transformation(
        rule, mask, initial_state, needs_task=num_tasks is not None, adaptive=adaptive
    )
