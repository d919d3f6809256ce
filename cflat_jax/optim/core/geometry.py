"""Arithmetic on all trained leaves taken together as one vector.

The leaves are never concatenated, so each keeps its sharding.
"""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Vector: TypeAlias = list[jax.Array]


def working_dtype(leaves: Iterable[Any]) -> jnp.dtype:
    """Returns the type in which to compute with `leaves`: their widest, and at least float32."""
    wide = any(jnp.result_type(leaf) == jnp.float64 for leaf in leaves)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def _total(terms: Iterable[jax.Array], dtype: jnp.dtype) -> jax.Array:
    return sum((term.astype(dtype) for term in terms), start=jnp.zeros((), dtype))


def inner(a: Vector, b: Vector) -> jax.Array:
    """Returns ⟨a, b⟩."""
    # jnp.vdot flattens its arguments, which explicitly sharded arrays do not allow.
    return _total((jnp.sum(x * y) for x, y in zip(a, b, strict=True)), working_dtype(a))


def _divide(a: Vector, divisor: jax.Array) -> Vector:
    """Returns a / divisor, for a divisor that is zero only when `a` is."""
    divisor = jnp.where(divisor > 0, divisor, 1)
    return [x / divisor.astype(x.dtype) for x in a]


def norm(a: Vector) -> jax.Array:
    """Returns ‖a‖, also where the squares of the entries would underflow or overflow."""
    peaks = (jnp.max(jnp.abs(x), initial=0).astype(working_dtype(a)) for x in a)
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, peaks, jnp.zeros((), jnp.float32)))
    scaled = _divide(a, peak)
    return peak * jnp.sqrt(jnp.where(peak == 0, 1, inner(scaled, scaled)))


def unit(a: Vector, length: jax.Array | None = None) -> Vector:
    """Returns a / ‖a‖, with unit(0) = 0. Pass `length` when ‖a‖ is already known."""
    return _divide(a, norm(a) if length is None else length)


def scale(factor: ArrayLike, a: Vector) -> Vector:
    """Returns factor·a."""
    return [jnp.asarray(factor, x.dtype) * x for x in a]


def add_scaled(a: Vector, factor: ArrayLike, b: Vector) -> Vector:
    """Returns a + factor·b."""
    return [x + y for x, y in zip(a, scale(factor, b), strict=True)]


def subtract(a: Vector, b: Vector) -> Vector:
    """Returns a − b."""
    return [x - y for x, y in zip(a, b, strict=True)]


def multiply(a: Vector, b: Vector) -> Vector:
    """Multiplies entry by entry."""
    return [x * y for x, y in zip(a, b, strict=True)]


def orthogonal(a: Vector, b: Vector) -> Vector:
    """Returns a without its part along b."""
    heading = unit(b)
    return add_scaled(a, -inner(a, heading), heading)


def all_finite(a: Vector) -> jax.Array:
    """Says whether no entry is infinite or NaN.

    Any such entry shows in the sum, which is quicker.
    """
    return jnp.isfinite(_total(map(jnp.sum, a), working_dtype(a)))


def sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `x`, in a way that makes the compiler shard it as the finite array `like` is.

    With automatic mesh axes a sharding cannot be asked for by name while tracing. It spreads along
    operations entry by entry, and the compiler does not drop a product with zero.
    """
    return x + 0 * like if jnp.ndim(like) else x
