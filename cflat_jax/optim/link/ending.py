"""Ends a step: advances the counters, and keeps the state from gradients that are not finite."""

from typing import Any

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import select
from cflat_jax.optim.core.cache import Cache
from cflat_jax.optim.core.step import Outcome, Step
from cflat_jax.optim.core.vector import Vector, total

_MOST = 2**31 - 1


def ended(step: Step, before: Any, outcome: Outcome) -> tuple[Vector, Any]:
    """If any gradient was not finite, neither is the result, for `optax.apply_if_finite` to see."""
    finite = jnp.isfinite(total(outcome.direction)) if outcome.finite is None else outcome.finite
    finite = step.holds_on_all_shards(finite & jnp.isfinite(step.g_norm))
    # The clock has to go on for the caches, so it falls back by half rather than stopping.
    index = jnp.where(step.index < _MOST - 1, step.index + 1, _MOST // 2)
    advanced = outcome.state._replace(task_step=index, last_task=step.task)
    taken = 1 + _as_whole_gradients(step, jnp.int32(outcome.further_gradients))
    grad_evals = jnp.minimum(before.grad_evals, _MOST - taken) + taken
    state = select(finite, advanced, _with_caches_of(advanced, before))
    return jnp.where(finite, 1, jnp.nan) * outcome.direction, state._replace(grad_evals=grad_evals)


def _with_caches_of(after: Any, before: Any) -> Any:
    """A rule refreshes a cache only if all was finite, so only its emptying is left to undo."""
    caches = {
        name: getattr(after, name)._replace(filled_at=old.filled_at)
        for name, old in before._asdict().items()
        if isinstance(old, Cache)
    }
    return before._replace(**caches)


def _as_whole_gradients(step: Step, count: jax.Array) -> jax.Array:
    """Rounds count·share up on some steps and down on others, so that the total is right."""
    numerator, period = step.share.as_integer_ratio()
    # The turn shifts with each period, so that it does not keep step with a cache's refreshes.
    turn = (step.index % period + step.index // period) % period
    return (count * numerator + turn) // period
