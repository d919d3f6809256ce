"""C-Flat Turbo. `_turbo_step` follows Algorithm 1 of the paper, whose equation numbers it cites."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core import precision, validation
from cflat_jax.optim.core.branching import Flag, select, when
from cflat_jax.optim.core.cache import Beta, Cache, Refresh, Term
from cflat_jax.optim.core.geometry import (
    Vector,
    add_scaled,
    norm,
    subtract,
    working_dtype,
)
from cflat_jax.optim.core.masks import Mask
from cflat_jax.optim.core.step import Anchor, Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.transformation import Optimizer, transformation
from cflat_jax.optim.core.trigger import Moments, Spread, Trigger

PAPER_BETA = 0.8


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


def cflat_turbo(
    rho: ScalarOrSchedule = 0.05,
    lam: float = 0.2,
    beta: Beta | None = None,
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
) -> Optimizer:
    """C-Flat Turbo: seeks flat minima like `cflat`, with one to four gradients a step.

    It turns the gradient g into g_s + lam·g_f. Each of the two terms is added only when its
    trigger fires, and is rebuilt from a cached direction between refreshes. Gradients that are not
    needed are not executed. The defaults are the paper's algorithm.

    Give it to `cflat_jax.value_and_grad`, or put it first in an Optax chain. There, `update` needs
    `params` and the keyword `grad_fn`: a pure function from parameters to gradients, with the batch
    and dropout key that gave g. Both take `task`, an integer from 0; when that changes, the step
    count, caches and triggers restart.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task.
        lam: Weight of the flatness term.
        beta: Length of a reused direction, relative to the gradient's. "auto" fits it to
            how well the cache has predicted its refreshes, and takes no gradient for reuse.
            None is the paper's 0.8 with the paper's trigger or a wider margin. With any other
            trigger it is "auto", because frequent reuse at 0.8 ruins training.
        k: Steps between refreshes of a cache, in task 0.
        k_growth: Task t refreshes every k + floor(k_growth·t / num_tasks) steps. The
            interval stops growing at the last task.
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
            same `rho`. `cflat_jax.steady` is the setting that it is meant for.
        adaptive: Scale each weight's perturbation by its size, as for `sam`.
        mask: A tree of booleans (True = trained) that is a prefix of the parameters, or a function
            returning one, or an NNX filter on paths. Other leaves are not perturbed, measured or
            cached, and their gradient is zero.

    Returns:
        A transformation whose state is a `TurboState`.

    Examples:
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
    settings = _Settings(
        rho=rho,
        rho_probe=rho if rho_probe is None else rho_probe,
        lam=lam,
        beta=beta,
        k=k,
        k_growth=k_growth,
        num_tasks=num_tasks,
        trigger=Trigger(trigger, trigger_decay, spread),
        refresh=refresh,
        cache_decay=cache_decay,
        compensate=compensate,
    )

    def initial_state(trained: TrainedLeaves) -> TurboState:
        dtype = working_dtype(trained.dtypes)
        record_dtypes = (bool, bool, bool, bool, jnp.int32, dtype, dtype)
        return TurboState(
            *zero_counters(),
            sharpness_moments=settings.trigger.initial(dtype),
            flatness_moments=settings.trigger.initial(dtype),
            sharpness_cache=Cache.empty(trained),
            flatness_cache=Cache.empty(trained),
            last_step=TurboRecord(*(jnp.zeros((), kind) for kind in record_dtypes)),
        )

    def rule(step: Step, state: TurboState) -> Outcome:
        return _turbo_step(settings, step, state)

    return transformation(
        rule, mask, initial_state, needs_task=num_tasks is not None, adaptive=adaptive
    )


@dataclasses.dataclass(frozen=True)
class _Settings:
    rho: ScalarOrSchedule
    rho_probe: ScalarOrSchedule
    lam: float
    beta: Beta | None
    k: int
    k_growth: float
    num_tasks: int | None
    trigger: Trigger
    refresh: Refresh
    cache_decay: float
    compensate: bool

    def __post_init__(self) -> None:
        validation.radius(rho=self.rho, rho_probe=self.rho_probe)
        validation.non_negative(lam=self.lam, k_growth=self.k_growth)
        validation.positive_integer(k=self.k)
        validation.decay(cache_decay=self.cache_decay)
        validation.one_of("refresh", self.refresh, ("age", "step"))
        validation.one_of("compensate", self.compensate, (False, True))
        if self.beta is not None:
            validation.beta(self.beta)
        if self.num_tasks is not None:
            validation.positive_integer(num_tasks=self.num_tasks)

    def interval(self, task: jax.Array) -> jax.Array:
        """Returns k_t."""
        if self.num_tasks is None:
            return jnp.asarray(self.k).astype(jnp.int32)
        growth = self.k_growth * jnp.minimum(task, self.num_tasks - 1) // self.num_tasks
        return (self.k + growth).astype(jnp.int32)

    def fits_beta(self, step: Step) -> jax.Array:
        if self.beta is None:
            return jnp.logical_not(self.trigger.is_rare(step.index))
        return jnp.asarray(isinstance(self.beta, str))

    def beta_for(self, step: Step, cache: Cache) -> jax.Array:
        fixed = PAPER_BETA if self.beta is None or isinstance(self.beta, str) else self.beta
        return jnp.where(self.fits_beta(step), cache.fit.fitted_beta, step.value_of(fixed))

    def radius(self, step: Step, setting: ScalarOrSchedule) -> jax.Array:
        if not self.compensate:
            return step.value_of(setting)
        # Steps' terms are nearly orthogonal, so k of them add up to √k times one.
        return jnp.sqrt(step.value_of(self.interval(step.task))) * step.value_of(setting)

    @property
    def most_beta(self) -> float:
        """Near a loss of 0, a compensated term can be hundreds of times its gradient. Fitted to
        that, the reuse on the next ordinary batch would throw the weights away."""
        return 1 if self.compensate else math.inf


def _turbo_step(settings: _Settings, step: Step, state: TurboState) -> Outcome:
    trigger = settings.trigger
    interval = settings.interval(step.task)
    rho = settings.radius(step, settings.rho)
    rho_probe = settings.radius(step, settings.rho_probe)
    sharp_cache = state.sharpness_cache.current(step)
    flat_cache = state.flatness_cache.current(step)
    sharp_due = sharp_cache.is_due(step, interval, settings.refresh)
    flat_due = flat_cache.is_due(step, interval, settings.refresh)

    # The sharpness trigger looks at ‖g‖ (Eq. 6).
    g_norm = step.origin.gradient_norm
    sharp_fires, sharp_moments = trigger.observe(step, state.sharpness_moments, g_norm)
    sharp_refresh = sharp_fires & sharp_due
    # Without a sharpness term the proxy point is θ itself, and g_0 = g is free. A fitted reuse has
    # no g_0 in it, so there only a refresh is worth that gradient.
    keeps_g_0 = ~settings.fits_beta(step)
    takes_proxy = sharp_fires & (flat_due | keeps_g_0)

    def flatness_trigger(g_0_norm: jax.Array) -> tuple[Flag, dict[str, Any]]:
        """Says whether it fires, and gives the state's small fields, which are then all known."""
        fires, moments = trigger.observe(step, state.flatness_moments, g_0_norm)
        record = TurboRecord(
            sharpness_fired=jnp.asarray(sharp_fires),
            sharpness_refreshed=sharp_refresh,
            flatness_fired=jnp.asarray(fires),
            flatness_refreshed=fires & flat_due,
            reuse_interval=interval,
            gradient_norm=g_norm,
            proxy_gradient_norm=g_0_norm,
        )
        return fires, {
            "sharpness_moments": sharp_moments,
            "flatness_moments": moments,
            "sharpness_cache": sharp_cache,
            "flatness_cache": flat_cache,
            "last_step": record,
        }

    flat_fires_at_theta, fields_at_theta = flatness_trigger(g_norm)
    flat_refresh_at_theta = ~takes_proxy & flat_fires_at_theta & flat_due

    def reused_sharpness() -> Term:
        """Returns g_s − g = β‖g‖·unit(v_s)."""
        has_term = sharp_fires & sharp_cache.has_term(step, settings.rho)
        return sharp_cache.recall(step, settings.beta_for(step, sharp_cache) * g_norm * has_term)

    def reused_flatness(g_0_norm: jax.Array, fires: Flag) -> Term:
        """Returns g_f = g_0 + β‖g_0‖·unit(v_f).

        The exact g_f holds no g_0, so a fitted β leaves it out.
        """
        has_term = fires & flat_cache.has_term(step, settings.rho_probe)
        length = settings.beta_for(step, flat_cache) * g_0_norm * has_term
        return flat_cache.recall(step, length, along=has_term & keeps_g_0)

    def corrected(g: Vector, sharpness: Term, g_0: Vector, flatness: Term) -> Vector:
        """Returns g_s + λ·g_f."""
        g_s = add_scaled(g, 1, sharpness.vector(g))
        return add_scaled(g_s, settings.lam, flatness.vector(g_0))

    def with_further_gradients() -> Outcome:
        exact = step.in_full_precision(sharp_refresh | flat_refresh_at_theta)
        origin = exact.origin

        def measured(cache: Cache, anchor: Anchor, radius: jax.Array) -> Term:
            difference = subtract(exact.probe(anchor, radius), anchor.gradient)
            return cache.measure(exact, anchor, difference, settings.most_beta)

        # Sharpness: g_s = ∇L(θ + ρ·unit(g)) (Eq. 4), or its reuse.
        sharpness = when(
            sharp_refresh,
            lambda: measured(sharp_cache, origin, rho),
            reused_sharpness,
            makes_new_arrays=True,
        )

        # The proxy point θ_p = θ + ρ·unit(g_s − g), and g_0 = ∇L(θ_p) (Eq. 11 and 13). Each branch
        # works the point out for itself, which spares keeping it.
        def theta_p() -> Vector:
            return exact.moved(origin.point, sharpness.direction(origin), takes_proxy * rho)

        g_0 = when(
            takes_proxy,
            lambda: exact.gradient_at(theta_p()),
            lambda: origin.gradient,
            makes_new_arrays=True,
        )
        g_0_norm = jnp.where(takes_proxy, norm(g_0), origin.gradient_norm)

        # Flatness: g_f = ∇L(θ_p + ρ′·unit(g_0)) − g_0 (Eq. 15), or its reuse.
        flat_fires, fields = flatness_trigger(g_0_norm)
        flat_refresh = flat_fires & flat_due
        flatness = when(
            flat_refresh,
            lambda: measured(flat_cache, Anchor(theta_p(), g_0, g_0_norm), rho_probe),
            lambda: reused_flatness(g_0_norm, flat_fires),
            makes_new_arrays=True,
        )

        # The caches change last, so that a gradient which is not finite can leave them as they are.
        new_sharp = sharp_cache.store(exact, sharpness, settings.cache_decay)
        new_flat = flat_cache.store(exact, flatness, settings.cache_decay)
        fields["sharpness_cache"] = select(sharp_refresh, new_sharp, sharp_cache)
        fields["flatness_cache"] = select(flat_refresh, new_flat, flat_cache)
        return exact.finish(
            corrected(origin.gradient, sharpness, g_0, flatness),
            sum(jnp.int32(flag) for flag in (sharp_refresh, takes_proxy, flat_refresh)),
            finite=jnp.isfinite(g_norm + g_0_norm + sharpness.length + flatness.length),
            **fields,
        )

    def from_the_caches() -> Outcome:
        g = step.origin.gradient
        flatness = reused_flatness(g_norm, flat_fires_at_theta)
        return step.pass_on(corrected(g, reused_sharpness(), g, flatness), **fields_at_theta)

    def without_further_gradients() -> Outcome:
        fires = sharp_fires | flat_fires_at_theta
        return when(fires, from_the_caches, lambda: step.skip(**fields_at_theta))

    # Most steps take no further gradient. Deciding that first spares them all the work above.
    # One conditional with three sides would have XLA copy the gradient on every idle step.
    takes_gradients = sharp_refresh | takes_proxy | flat_refresh_at_theta
    return when(takes_gradients, with_further_gradients, without_further_gradients)
