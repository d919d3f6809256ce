"""Classifier heads.

A head has a row for every class from the start, so that the training step keeps its shapes and
compiles once. Rows are drawn when their task begins, since weight decay shrinks them until then.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnames=("features", "gain"))
def _grown(
    weight: jax.Array, key: jax.Array, start: int, stop: int, features: int, gain: float
) -> jax.Array:
    """Draws the rows up to `stop`, then puts back the old block: the rows before `start`."""
    shape = len(weight), weight.shape[1] + features
    bound = (gain / shape[1]) ** 0.5
    drawn = jax.random.uniform(key, shape, weight.dtype, -bound, bound)
    rows, columns = jnp.ogrid[: shape[0], : shape[1]]
    is_old = (rows < start) & (columns < weight.shape[1])
    return jnp.where(is_old, jnp.pad(weight, ((0, 0), (0, features))), drawn * (rows < stop))


def normalise(x: jax.Array) -> jax.Array:
    """Scales each row to unit length. The floor keeps a row of zeros, and its gradient, finite."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def cosines(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the cosine between each row of `a` and each row of `b`."""
    return normalise(a) @ normalise(b).T


class LinearHead(NamedTuple):
    """A linear classifier, whose `weight` has a row for each class."""

    weight: jax.Array
    """(classes, features)."""
    bias: jax.Array

    @classmethod
    def zeros(cls, classes: int, features: int) -> Self:
        return cls(jnp.zeros((classes, features), jnp.float32), jnp.zeros(classes, jnp.float32))

    @classmethod
    def uniform(cls, key: jax.Array, classes: int, features: int) -> Self:
        """Draws all rows at once, as PyTorch draws a linear layer."""
        bound = features**-0.5
        drawn = jax.random.uniform(key, (classes, features + 1), jnp.float32, -bound, bound)
        return cls(drawn[:, 1:], drawn[:, 0])

    def grow(self, key: jax.Array, start: int, stop: int, features: int = 0) -> Self:
        """Adds the classes [start, stop), and columns for `features` more features."""
        weight = _grown(self.weight, key, start, stop, features, gain=3)
        bias = jnp.where(jnp.arange(len(self.bias)) < start, self.bias, 0)
        return self._replace(weight=weight, bias=bias)

    def logits(self, features: jax.Array) -> jax.Array:
        return features @ self.weight.T + self.bias

    def aligned(self, start: int, stop: int) -> Self:
        """Scales the rows [start, stop) to the mean norm of the older ones."""
        if not 0 < start < stop:
            return self
        norms = jnp.linalg.norm(self.weight, axis=1)
        factor = norms[:start].mean() / norms[start:stop].mean()
        return self._replace(weight=self.weight.at[start:stop].multiply(factor))


class CosineHead(NamedTuple):
    """A classifier whose logits are cosines with the rows of `weight`, times a trained `scale`."""

    weight: jax.Array
    """(classes, features)."""
    scale: jax.Array
    """σ, which is trained."""

    @classmethod
    def zeros(cls, classes: int, features: int) -> Self:
        return cls(jnp.zeros((classes, features), jnp.float32), jnp.ones((), jnp.float32))

    def grow(self, key: jax.Array, start: int, stop: int) -> Self:
        """Adds the classes [start, stop), and returns σ to 1."""
        weight = _grown(self.weight, key, start, stop, features=0, gain=1)
        return self._replace(weight=weight, scale=jnp.ones_like(self.scale))

    def logits(self, features: jax.Array) -> jax.Array:
        return self.scale * cosines(features, self.weight)
