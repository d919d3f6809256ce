"""Turbo's three further gradients, as the turns of one loop.

The program then holds one copy of their backward pass, and the turns share their buffers. As
branches of their own, each would get a copy of both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import Flag, repeat, select, when
from cflat_jax.optim.core.geometry import Vector, norm, subtract, unit
from cflat_jax.optim.core.step import Step

_SHARPNESS, _PROXY, _FLATNESS = range(3)


class Probed(NamedTuple):
    """g stands in for a gradient that was not taken."""

    sharp: Vector
    """g_s (Eq. 4)."""
    proxy: Vector
    """g_0 (Eq. 11 and 13)."""
    proxy_norm: jax.Array
    last: Vector
    """The point of the turn under way. After the flatness probe, the gradient there (Eq. 15)."""


def probe(
    step: Step,
    wanted: Callable[[jax.Array], list[Flag]],
    radii: list[jax.Array],
    cached: Vector,
) -> Probed:
    """`wanted(‖g_0‖)` says which turns to take. Without the first, `cached` leads to the proxy."""
    origin = step.origin

    def move(turn: Any, found: Probed) -> Probed:
        is_measured = wanted(origin.gradient_norm)[_SHARPNESS]
        change = select(is_measured, subtract(found.sharp, origin.gradient), cached)
        heading = unit(select(turn == _PROXY, change, found.proxy))
        start = select(turn == _FLATNESS, found.last, origin.point)
        return found._replace(last=step.moved(start, heading, jnp.stack(radii)[turn]))

    def evaluate(turn: Any, found: Probed) -> Probed:
        gradient = step.gradient_at(found.last)
        sharp, proxy, last = (
            select(turn == own, gradient, kept)
            for own, kept in enumerate((found.sharp, found.proxy, found.last))
        )
        return Probed(sharp, proxy, norm(proxy), last)

    def take(turn: Any, found: Probed) -> Probed:
        # Two branches, so that the point is written into `last` rather than beside it.
        is_wanted = jnp.array(wanted(found.proxy_norm))[turn]
        moved = when(is_wanted, lambda: move(turn, found), lambda: found)
        return when(is_wanted, lambda: evaluate(turn, moved), lambda: moved)

    first = Probed(origin.gradient, origin.gradient, origin.gradient_norm, origin.point)
    return repeat(3, take, first)
