"""Counts the gradients of a step, whichever links of the chain take them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cflat_jax.errors import ExperimentError


def gradients_between(before: Any, after: Any) -> Any:
    """Counts the gradients that were taken between two states.

    Each counter in them includes the caller's gradient.
    """
    return 1 + sum(b - a - 1 for a, b in zip(_counters(before), _counters(after), strict=True))


def _counters(state: Any) -> list[jax.Array]:
    return [count for _, count in optax.tree.get_all_with_path(state, "grad_evals")]


class _Counted(NamedTuple):
    grad_evals: jax.Array
    inner: Any


def counting(link: Any) -> optax.GradientTransformationExtraArgs:
    """Unless `link` counts for itself, each call of `grad_fn` in its code counts as taken."""
    if not isinstance(link, optax.GradientTransformation):
        raise ExperimentError(f"An optimizer must be an Optax transformation, not {link!r:.80}.")
    link = optax.with_extra_args_support(link)

    def update(updates: Any, state: _Counted, params: Any = None, **extra: Any) -> Any:
        points: list[None] = []

        def grad_fn(point: Any) -> Any:
            points.append(None)
            return extra["grad_fn"](point)

        updates, inner = link.update(updates, state.inner, params, **extra | {"grad_fn": grad_fn})
        taken = 1 if _counters(inner) else 1 + len(points)
        return updates, _Counted(state.grad_evals + taken, inner)

    return optax.GradientTransformationExtraArgs(
        lambda params: _Counted(jnp.zeros((), jnp.int32), link.init(params)), update
    )
