"""Bottleneck adapters, one beside each MLP of a ViT."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

_SCALE = 0.1
_DROPOUT = 0.1


class Adapters(NamedTuple):
    """Small layers beside the blocks of a ViT. Every array has a leading axis for the blocks."""

    down: jax.Array
    down_bias: jax.Array
    up: jax.Array
    up_bias: jax.Array

    @classmethod
    def draw(cls, key: jax.Array, depth: int, width: int, size: int) -> Self:
        """Returns new adapters, which at first change nothing."""
        bound = width**-0.5
        down = jax.random.uniform(key, (depth, width, size), jnp.float32, -bound, bound)
        shapes = (depth, size), (depth, size, width), (depth, width)
        return cls(down, *(jnp.zeros(shape, jnp.float32) for shape in shapes))

    @classmethod
    def placeholder(cls) -> Self:
        """Stands in where only the tree's structure matters."""
        return cls(*jnp.zeros(len(cls._fields)))

    def output(self, block: int, x: jax.Array, dropout_key: jax.Array | None) -> jax.Array:
        """Returns what a block adds, given its stream after attention, without LayerNorm."""
        hidden = jax.nn.relu(x @ self.down[block] + self.down_bias[block])
        if dropout_key is not None:
            key = jax.random.fold_in(dropout_key, block)
            hidden *= jax.random.bernoulli(key, 1 - _DROPOUT, hidden.shape) / (1 - _DROPOUT)
        return _SCALE * (hidden @ self.up[block] + self.up_bias[block])
