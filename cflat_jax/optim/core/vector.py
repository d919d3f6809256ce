"""All trained weights taken together as one vector, with ordinary arithmetic."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core.branching import is_traced, when

_LEAST_SQUARE = 1e-20
"""Above this, the squares that underflow in float32 add nothing to the sum."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    pieces: tuple[jax.Array, ...]
    """Arrays of any shapes. `TrainedLeaves` says which leaves they hold."""
    axes: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), metadata={"static": True})
    """For the first pieces, the axes of a `shard_map` along which they are split."""

    def __add__(self, other: "Vector") -> "Vector":
        return jax.tree.map(operator.add, self, other)

    def __sub__(self, other: "Vector") -> "Vector":
        return jax.tree.map(operator.sub, self, other)

    def __mul__(self, factor: "Vector | ArrayLike") -> "Vector":
        """Two vectors multiply entry by entry."""
        if isinstance(factor, Vector):
            return jax.tree.map(operator.mul, self, factor)
        return jax.tree.map(lambda x: jnp.asarray(factor, x.dtype) * x, self)

    __rmul__ = __mul__
    __array_ufunc__ = None  # So that a NumPy number leaves its product with a vector to us.

    def __abs__(self) -> "Vector":
        return jax.tree.map(jnp.abs, self)


class Polar(NamedTuple):
    """The vector length·heading."""

    length: jax.Array
    heading: Vector

    @classmethod
    def of(cls, a: Vector) -> "Polar":
        length = norm(a)
        return cls(length, unit(a, length))


def working_dtype(leaves: Iterable[Any]) -> jnp.dtype:
    """Returns the type in which to compute with `leaves`: their widest, and at least float32."""
    wide = any(jnp.result_type(leaf) == jnp.float64 for leaf in leaves)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def _of_each_piece(
    a: Vector, on_device: Callable[[jax.Array], jax.Array], across: Callable[..., jax.Array]
) -> Iterator[jax.Array]:
    for piece, axes in itertools.zip_longest(a.pieces, a.axes):
        yield across(on_device(piece), axes) if axes else on_device(piece)


def total(a: Vector) -> jax.Array:
    """Sums all entries. Any infinity or NaN shows in the result."""
    return sum(_of_each_piece(a, jnp.sum, jax.lax.psum), jnp.zeros((), working_dtype(a.pieces)))


def dot(a: Vector, b: Vector) -> jax.Array:
    # jnp.vdot flattens its arguments, which explicitly sharded arrays do not allow.
    return total(a * b)


def norm(a: Vector) -> jax.Array:
    """Returns ‖a‖, also where the squares of the entries would underflow or overflow."""
    if not is_traced(a):
        return _scaled_norm(a)
    return jax.lax.platform_dependent(a, cpu=_norm_in_one_pass, default=_scaled_norm)


def _norm_in_one_pass(a: Vector) -> jax.Array:
    """On a CPU a second pass takes longer than a conditional. On a GPU it is the reverse."""
    square = dot(a, a)
    is_in_range = (square > _LEAST_SQUARE) & (square < jnp.inf)
    return when(~is_in_range, lambda: _scaled_norm(a), lambda: jnp.sqrt(square))


def _scaled_norm(a: Vector) -> jax.Array:
    sizes = jax.lax.stop_gradient(abs(a))
    peaks = _of_each_piece(sizes, functools.partial(jnp.max, initial=0), jax.lax.pmax)
    peak = functools.reduce(jnp.maximum, peaks, jnp.float32(0))
    scaled = unit(a, peak)
    return peak * jnp.sqrt(jnp.where(peak == 0, 1, dot(scaled, scaled)))


def unit(a: Vector, length: jax.Array | None = None) -> Vector:
    """Returns a / ‖a‖, with unit(0) = 0. Pass `length` when ‖a‖ is already known."""
    length = norm(a) if length is None else length
    # The compiler stores a quotient that is used twice, where it computes a product again.
    return a * (1 / jnp.where(length >= jnp.finfo(length.dtype).tiny, length, 1))


def orthogonal(a: Vector, b: Vector) -> Vector:
    """Returns a without its part along b."""
    heading = unit(b)
    return a - dot(a, heading) * heading
