"""The operations of our backbones that a platform may compute in its own way."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from cflat_jax.optim.core.precision import with_precision

CompilerOptions: TypeAlias = tuple[tuple[str, Any], ...]
Precision = Literal["pytorch", "float32", "tf32", "bfloat16"]
_FULL = jax.lax.Precision.HIGHEST
_TF32 = jax.lax.Precision.HIGH
NORM_MOMENTUM = 0.9
NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class Layers:
    """JAX's and Flax's own. A subclass has the same variables, and values up to rounding."""

    precision: Precision = "float32"

    @property
    def of_products(self) -> jax.lax.Precision:
        return _TF32 if self.precision == "tf32" else _FULL

    @property
    def of_convolutions(self) -> jax.lax.Precision:
        return _TF32 if self.precision in ("pytorch", "tf32") else _FULL

    def precisely(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Gives those precisions to the float32 operations of `function`, which has arrays as its
        arguments. An optimizer within it does not raise them."""
        precise = with_precision(function, self.of_products, self.of_convolutions)
        return lambda *arguments: jax.default_matmul_precision("default")(precise)(*arguments)

    @property
    def compiler_options(self) -> CompilerOptions:
        """For a program that has these layers."""
        return ()

    def convolve(self, *arguments: Any, **options: Any) -> jax.Array:
        """Serves `nn.Conv`, without dilation or groups, and padded by half the kernel."""
        options |= {"precision": self.of_convolutions}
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
        """Each is (B, tokens, heads, head size).

        JAX's own function asks for a product of bfloat16 that cards before the A100 lack.
        """
        wide = jnp.promote_types(query.dtype, jnp.float32)
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=wide)
        weights = jax.nn.softmax(logits / math.sqrt(query.shape[-1])).astype(value.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)

    def once(self, x: Any) -> Any:
        """Marks a value that is better stored than computed again, and returns it."""
        return x
