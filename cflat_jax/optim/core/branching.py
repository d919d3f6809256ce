"""A conditional that skips its expensive side under `vmap` too."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

Flag: TypeAlias = bool | jax.Array
T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _poll(flag: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Says whether any member of a `vmap` has the flag set; and, if so, whether this one has.

    Without `vmap` the second answer is a constant, so the compiler drops what selects on it.
    """
    return flag, jnp.ones_like(flag)


@_poll.def_vmap
def _poll_members(axis_size: int, in_batched: list[bool], flags: jax.Array) -> Any:
    # Polling again reduces over any enclosing vmap as well.
    return (_poll(jnp.any(flags))[0], flags), (False, True)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def select(flag: Flag, if_true: T, if_false: T) -> T:
    """Applies `jnp.where` to two trees. A leaf that both share costs nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), if_true, if_false)


def when(
    flag: Flag,
    expensive: Callable[[], T],
    cheap: Callable[[], T],
    *,
    makes_new_arrays: bool = False,
) -> T:
    """Does what `jax.lax.cond(flag, expensive, cheap)` does.

    `vmap` turns a `cond` on a batched flag into running both sides. So this branches on whether
    any member needs the expensive side, and picks each member's result inside that branch.

    The order of the branches matters to XLA. With the cheap side first, it updates arrays in
    place. With the expensive side first, that side can work in the memory of its own results,
    which is better for a conditional that `makes_new_arrays`.
    """
    if not is_traced(flag):
        # Outside `jit`, a `cond` would be compiled anew at every step.
        return expensive() if flag else cheap()

    def for_those_in_need() -> T:
        return select(_poll(flag)[1], expensive(), cheap())

    is_needed = _poll(flag)[0]
    if makes_new_arrays:
        return jax.lax.cond(~is_needed, cheap, for_those_in_need)
    return jax.lax.cond(is_needed, for_those_in_need, cheap)


def one_after(number: jax.Array) -> jax.Array:
    """Returns 1, but only once `number` is known, which has to be -2 or more.

    Multiplying by it orders the work, so that XLA may overwrite what the earlier work has read.
    """
    return jnp.where(number < -2, 0, 1)
