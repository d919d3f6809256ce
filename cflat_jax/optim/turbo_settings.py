"""`cflat_turbo` and `steady`, which check Turbo's settings and hand them to its rule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.cache import Beta, Cache, Refresh
from cflat_jax.optim.core.steering import Radius, first_radius, with_radius
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.trigger import Spread, Trigger
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation
from cflat_jax.optim.steady import compensated, fitted, fitted_step
from cflat_jax.optim.turbo import Symbols, TurboRecord, TurboState, turbo_step

PAPER_BETA = 0.8
STEADY: dict[str, Any] = {
    "beta": "auto",
    "k": 9,
    "k_growth": 0,
    "trigger": None,
    "refresh": "age",
    "compensate": True,
}
_FIELDS = [*TurboState.__annotations__.items(), ("steered_radius", jax.Array)]
SteeredTurboState = NamedTuple("SteeredTurboState", _FIELDS)  # type: ignore[misc]


def cflat_turbo(
    rho: Radius = 0.05,
    lam: float = 0.2,
    beta: Beta | None = None,
    k: int = 5,
    *,
    rho_strength: float | None = None,
    k_growth: float = 10,
    num_tasks: int | None = None,
    trigger: ScalarOrSchedule | None = 1.0,
    trigger_decay: float = 0.9,
    spread: Spread = "std",
    refresh: Refresh = "step",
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
        rho: Radius of the perturbations. Schedules get the step within the task. "auto" steers
            it by the loss, as in `sam`.
        lam: Weight of the flatness term.
        beta: Length of a reused direction, relative to the gradient's. "auto" fits it to
            how well the cache has predicted its refreshes, and takes no gradient for reuse.
            None is the paper's 0.8 with the paper's trigger or a wider margin. It passes gradually
            into "auto" for other triggers, because frequent reuse at 0.8 ruins training. With
            `rho="auto"`, None is "auto" too.
        k: Steps between refreshes of a cache, in task 0.
        rho_strength: That of `rho="auto"`, as in `sam`.
        k_growth: Task t refreshes every k + floor(k_growth·t / num_tasks) steps. The
            interval stops growing at the last task.
        num_tasks: Number of tasks; if given, `update` requires `task`. None keeps k fixed.
        trigger: A term fires when its squared gradient norm is this many spreads above its moving
            mean. None fires at every step.
        trigger_decay: Decay of the moving mean and spread.
        spread: "std" for the moving deviation; "variance" for its square, which makes the trigger
            depend on the scale of the loss.
        refresh: "step" refreshes a cache if its trigger fires at a multiple of k, counted from 1.
            Until then, an empty cache adds nothing. "age" refreshes a cache at the first firing,
            and again once it is k steps old.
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
        A transformation whose state is a `TurboState`, or has its fields and `steered_radius`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp, optax
        >>> tx = optax.chain(cflat_jax.cflat_turbo(num_tasks=10), optax.sgd(0.001))
        >>> grad_fn = jax.grad(lambda w: jnp.sum(jnp.array([1.0, 3.0]) * w**2))
        >>> params = jnp.ones(2)
        >>> state = tx.init(params)
        >>> for _ in range(10):
        ...     updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn, task=0)
        ...     params = optax.apply_updates(params, updates)
        >>> int(optax.tree.get(state, "grad_evals"))  # C-Flat would have taken 42.
        16

    References:
        "A Faster Path to Continual Learning", CVPR 2026, arXiv 2604.11064, Algorithm 1.
    """
    tasks = 1 if num_tasks is None else num_tasks
    if rho_probe is not None:
        validation.radius(rho_probe=rho_probe)
    validation.non_negative(lam=lam, k_growth=k_growth)
    validation.positive_integer(k=k, num_tasks=tasks)
    validation.decay(cache_decay=cache_decay)
    validation.one_of("refresh", refresh, ("age", "step"))
    validation.one_of("compensate", compensate, (False, True))
    gate = Trigger(trigger, trigger_decay, spread)
    beta = default_beta(gate, rho) if beta is None else beta
    if beta is not None:
        validation.beta(beta)
    fixed_beta = PAPER_BETA if beta is None or isinstance(beta, str) else beta
    take_step = fitted_step if isinstance(beta, str) else turbo_step

    def rule(step: Step, state: TurboState, radius: ScalarOrSchedule) -> Outcome:
        probe_radius = radius if rho_probe is None else rho_probe
        k_t = jnp.int32(k + k_growth * jnp.minimum(step.task, tasks - 1) // tasks)
        b = step.value_of(fixed_beta)
        p = Symbols(radius, probe_radius, lam, b, b, k_t, gate, refresh, cache_decay)
        if compensate:
            p = compensated(p, step)
        if beta is None:
            p = fitted(p, state, kept=step.value_of(_rarity(gate, step.index)))
        state = state._replace(
            sharpness_cache=state.sharpness_cache.current(step),
            flatness_cache=state.flatness_cache.current(step),
        )
        return take_step(step, state, p)

    def initial_state(trained: TrainedLeaves) -> Any:
        dtype = trained.working_dtype
        record_dtypes = (bool, bool, bool, bool, jnp.int32, dtype, dtype)
        state = TurboState(
            *zero_counters(),
            sharpness_moments=gate.initial(dtype),
            flatness_moments=gate.initial(dtype),
            sharpness_cache=Cache.empty(trained),
            flatness_cache=Cache.empty(trained),
            last_step=TurboRecord(*(jnp.zeros((), kind) for kind in record_dtypes)),
        )
        return SteeredTurboState(*state, first_radius(trained)) if isinstance(rho, str) else state  # type: ignore[call-arg]

    needs_task = num_tasks is not None
    steered = with_radius(rule, rho, rho_strength, _lengthening)
    return transformation(
        steered, mask, initial_state, subtracts="at times", needs_task=needs_task, adaptive=adaptive
    )


def steady(
    rho: Radius = 0.05, *, rho_strength: float | None = None, mask: Mask = None
) -> Optimizer:
    """Stands in for `cflat` at the same `rho`, at 1.33 gradients a step.

    Every ninth step is C-Flat's, at three times the radius. The steps between reuse its directions
    as far as those have proved to hold. This is `cflat_turbo` with `beta="auto"`, `k=9`,
    `trigger=None`, `refresh="age"` and `compensate=True`, which is not in the paper.

    Args:
        rho: Radius of the perturbations. Schedules get the step within the task. "auto" steers
            it by the loss, as in `sam`.
        rho_strength: That of `rho="auto"`, as in `sam`.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax.numpy as jnp
        >>> flat, params = cflat_jax.steady(rho=0.05), jnp.array([1.0, 2.0])
        >>> loss_and_grad = cflat_jax.value_and_grad(flat, lambda w: jnp.sum(w**4))
        >>> state = flat.init(params)
        >>> for _ in range(9):
        ...     loss, grads, state = loss_and_grad(state, params)
        >>> int(state.grad_evals)
        12
    """
    return cflat_turbo(rho, rho_strength=rho_strength, mask=mask, **STEADY)


def _lengthening(_: Step, outcome: Outcome) -> jax.Array:
    """Most steps measure nothing, so the last refresh stands for them."""
    cache = outcome.state.sharpness_cache
    return jnp.hypot(1, cache.is_filled * cache.fit.relative_size)


def default_beta(trigger: Trigger, rho: Radius) -> Beta | None:
    """Returns None for a mixture, or if only the step can tell, as for a schedule."""
    if isinstance(rho, str):
        return "auto"  # A fixed β has the same length at any radius, so it could not be steered.
    if callable(trigger.margin) or is_traced((trigger.margin, trigger.decay)):
        return None
    rarity = _rarity(trigger)
    if 0 < rarity < 1:
        return None
    return PAPER_BETA if rarity == 1 else "auto"


def _rarity(trigger: Trigger, index: Any = None) -> Any:
    """Is 1 for the paper's trigger or a wider margin, and falls to 0 away from those."""
    if trigger.margin is None or trigger.spread != "std":
        return 0.0
    margin: Any = trigger.margin(index) if callable(trigger.margin) else trigger.margin
    # Making an optimizer must not start JAX's devices.
    arrays: Any = jnp if is_traced((margin, trigger.decay)) else np
    by_margin = arrays.clip(2 * margin - 1, 0, 1)
    by_decay = arrays.clip(1 - 20 * abs(trigger.decay - 0.9), 0, 1)
    return by_margin * by_decay
