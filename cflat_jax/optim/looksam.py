"""LookSAM."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import when
from cflat_jax.optim.core.cache import Beta, Cache
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.trained import TrainedLeaves
from cflat_jax.optim.core.vector import Polar, unit
from cflat_jax.optim.link.optimizer import Mask, Optimizer, transformation


class LookSAMState(NamedTuple):
    """The counters of `CounterState`, and the part of g_s that is orthogonal to g."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    sharpness_cache: Cache


def looksam(
    rho: ScalarOrSchedule = 0.05, beta: Beta = "auto", k: int = 5, *, mask: Mask = None
) -> Optimizer:
    """LookSAM: `sam` at every k-th step and its cached direction between, at 1 + 1/k gradients.

    Use it as you would `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task.
        beta: Length of the reused direction, relative to the gradient's. "auto" fits it to
            how well the cache has predicted its refreshes, at no further gradient. The paper's
            is 0.7, which ruins training wherever the cache predicts poorly.
        k: Steps between refreshes of the cache.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Examples:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.looksam(k=5), jnp.array([1.0, 2.0])
        >>> grad_fn, state = jax.grad(lambda w: jnp.sum(w**4)), tx.init(params)
        >>> for _ in range(10):
        ...     _, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        >>> int(state.grad_evals)  # Two of them checked the first step.
        14

    References:
        Liu et al., "Towards Efficient and Scalable Sharpness-Aware Minimization", CVPR 2022.
    """
    validation.radius(rho=rho)
    validation.beta(beta)
    validation.positive_integer(k=k)

    def initial_state(trained: TrainedLeaves) -> LookSAMState:
        return LookSAMState(*zero_counters(), Cache.empty(trained))

    def rule(step: Step, state: LookSAMState) -> Outcome:
        cache = state.sharpness_cache.current(step)

        def refresh() -> Outcome:
            exact, taken = step.prepared()
            g_s = exact.sam_gradient(rho)
            term = Polar.of(g_s - exact.g)
            finite = step.holds_on_all_shards(jnp.isfinite(term.length + step.g_norm))
            new = cache.refreshed_if(finite, exact, term, exact.g, exact.g_norm)
            return Outcome(g_s, state._replace(sharpness_cache=new), 1 + taken, finite)

        def reuse() -> Outcome:
            relative = cache.fit.fitted_beta if isinstance(beta, str) else beta
            length = cache.has_term(step, rho) * relative * step.g_norm
            return Outcome(step.g + length * unit(cache.vector(step)), state, finite=True)

        return when(cache.is_due(step, k, "age"), refresh, reuse)

    return transformation(rule, mask, initial_state, subtracts="at times")
