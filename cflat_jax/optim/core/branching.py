"""A conditional that skips its expensive side under `vmap` too."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

Flag: TypeAlias = bool | jax.Array
T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _poll(flag: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether any member of a `vmap` has the flag set; and, if so, whether this one has.

    Without `vmap` the second answer is a constant, so the compiler drops what selects on it.
    """
    return flag, jnp.ones_like(flag)


@_poll.def_vmap
def _poll_members(axis_size: int, in_batched: list[bool], flags: jax.Array) -> Any:
    # Polling again reduces over any enclosing vmap as well.
    return (_poll(jnp.any(flags))[0], flags), (False, True)


def select(flag: Flag, if_true: T, if_false: T) -> T:
    """`jnp.where` over two trees. A leaf that both share costs nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), if_true, if_false)


def repeat(count: int, body: Callable[[Any, T], T], first: T) -> T:
    """`jax.lax.fori_loop`. Outside `jit`, that would be compiled anew at every step."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(first)):
        return jax.lax.fori_loop(0, count, body, first)
    return functools.reduce(lambda carry, turn: body(turn, carry), range(count), first)


def when(flag: Flag, expensive: Callable[[], T], cheap: Callable[[], T]) -> T:
    """`jax.lax.cond(flag, expensive, cheap)`.

    `vmap` turns a `cond` on a batched flag into running both sides. So this branches on whether
    any member needs the expensive side, and picks each member's result inside that branch.
    """
    if not isinstance(flag, jax.core.Tracer):
        # Outside `jit`, a `cond` would be compiled anew at every step.
        return expensive() if flag else cheap()
    return jax.lax.cond(_poll(flag)[0], lambda: select(_poll(flag)[1], expensive(), cheap()), cheap)
