"""The operations of our backbones that a platform may compute in its own way."""

import dataclasses
from typing import Any, TypeAlias

import flax.linen as nn
import jax

CompilerOptions: TypeAlias = tuple[tuple[str, Any], ...]
NORM_MOMENTUM = 0.9
NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Layers:
    """JAX's and Flax's own. A subclass has the same variables, and values up to rounding."""

    @property
    def compiler_options(self) -> CompilerOptions:
        """For a program that has these layers."""
        return ()

    def convolve(self, *arguments: Any, **options: Any) -> jax.Array:
        """Serves `nn.Conv`, without dilation or groups, and padded by half the kernel."""
        return jax.lax.conv_general_dilated(*arguments, **options)

    def batch_norm(
        self, x: jax.Array, train: bool, valid: jax.Array | None, name: str
    ) -> jax.Array:
        norm = nn.BatchNorm(not train, -1, NORM_MOMENTUM, NORM_EPSILON, x.dtype, name=name)
        return norm(x, mask=None if valid is None else valid[:, None, None, None])

    def relu(self, x: jax.Array) -> jax.Array:
        return nn.relu(x)

    def gelu(self, x: jax.Array) -> jax.Array:
        return nn.gelu(x, approximate=False)

    def attention(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """Each is (B, tokens, heads, head size)."""
        return jax.nn.dot_product_attention(query, key, value)

    def once(self, x: Any) -> Any:
        """Marks a value that is better stored than computed again, and returns it."""
        return x
