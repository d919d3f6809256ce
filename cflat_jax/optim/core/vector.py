"""All trained weights taken together as one vector, with ordinary arithmetic."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    pieces: tuple[jax.Array, ...]
    """Arrays of any shapes. `TrainedLeaves` says which leaves they hold."""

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

    def reduced(self, reduce: Callable[[jax.Array], jax.Array], combine: Any) -> jax.Array:
        zero = jnp.zeros((), working_dtype(self.pieces))
        return functools.reduce(combine, map(reduce, self.pieces), zero)


def working_dtype(leaves: Iterable[Any]) -> jnp.dtype:
    """Returns the type in which to compute with `leaves`: their widest, and at least float32."""
    wide = any(jnp.result_type(leaf) == jnp.float64 for leaf in leaves)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def dot(a: Vector, b: Vector) -> jax.Array:
    # jnp.vdot flattens its arguments, which explicitly sharded arrays do not allow.
    return (a * b).reduced(jnp.sum, operator.add)


def norm(a: Vector) -> jax.Array:
    """Returns ‖a‖, also where the squares of the entries would underflow or overflow."""
    peak = abs(a).reduced(functools.partial(jnp.max, initial=0), jnp.maximum)
    peak = jax.lax.stop_gradient(peak)
    scaled = unit(a, peak)
    return peak * jnp.sqrt(jnp.where(peak == 0, 1, dot(scaled, scaled)))


def unit(a: Vector, length: jax.Array | None = None) -> Vector:
    """Returns a / ‖a‖, with unit(0) = 0. Pass `length` when ‖a‖ is already known."""
    length = norm(a) if length is None else length
    divisor = jnp.where(length > 0, length, 1)
    return jax.tree.map(lambda x: x / divisor.astype(x.dtype), a)


def orthogonal(a: Vector, b: Vector) -> Vector:
    """Returns a without its part along b."""
    heading = unit(b)
    return a - dot(a, heading) * heading


def is_finite(a: Vector) -> jax.Array:
    """Any entry that is infinite or NaN shows in the sum, which is quicker to test."""
    return jnp.isfinite(a.reduced(jnp.sum, operator.add))
