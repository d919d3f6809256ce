"""LookSAM."""

from typing import NamedTuple

import jax
import optax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.cache import Cache, Gradient
from cflat_jax.optim.core.geometry import add_scaled
from cflat_jax.optim.core.step import Outcome, ScalarOrSchedule, Step, zero_counters
from cflat_jax.optim.core.terms import Beta, CachedTerms
from cflat_jax.optim.core.trained import Mask, TrainedLeaves
from cflat_jax.optim.core.transformation import transformation


class LookSAMState(NamedTuple):
    """The counters of `CounterState`, and the part of g_s that is orthogonal to g."""

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array
    sharpness_cache: Cache


def looksam(
    rho: ScalarOrSchedule = 0.05, beta: Beta = 0.7, k: int = 5, *, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """LookSAM: `sam` at every k-th step and its cached direction between, at 1 + 1/k gradients.

    It goes first in a chain, and `update` takes the same arguments as that of `cflat_turbo`.

    Args:
        rho: Radius of the perturbation. Schedules get the step within the task.
        beta: Length of the reused direction, relative to the gradient's. "auto" fits it to
            how well the cache has predicted its refreshes, at no further gradient.
        k: Steps between refreshes of the cache.
        mask: Which leaves are trained, as for `cflat_turbo`.

    Example:
        >>> import cflat_jax, jax, jax.numpy as jnp
        >>> tx, params = cflat_jax.looksam(k=5), jnp.array([1.0, 2.0])
        >>> grad_fn, state = jax.grad(lambda w: jnp.sum(w**4)), tx.init(params)
        >>> for _ in range(10):
        ...     _, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        >>> int(state.grad_evals)
        12

    References:
        Liu et al., "Towards Efficient and Scalable Sharpness-Aware Minimization", CVPR 2022.
    """
    validation.positive_integer(k=k)
    terms = CachedTerms(rho, rho, beta)

    def initial_state(trained: TrainedLeaves) -> LookSAMState:
        return LookSAMState(*zero_counters(), Cache.empty(trained))

    def rule(step: Step, state: LookSAMState) -> Outcome:
        cache = state.sharpness_cache.current(step)
        refresh = cache.is_due(step, k)
        origin = step.origin
        gradient = Gradient(origin.gradient, origin.gradient_norm)
        term, cache = terms.term(step, cache, gradient, lambda: step.probe(origin, rho), refresh)
        return step.finish(add_scaled(origin.gradient, 1, term), refresh, sharpness_cache=cache)

    return transformation(rule, mask, initial_state)
