"""cuDNN's fused attention, which never stores the tokens × tokens weights."""

import concurrent.futures
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.backends.layers import Layers

# Relative to the largest value. bfloat16 alone rounds by 0.4%.
_TOLERANCE = 0.05


class FusedAttention(Layers):
    """The kernel exists only for half precision, and for some cards, libraries and shapes."""

    def attention(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        _, queries, heads, head_size = query.shape
        applies = query.dtype == jnp.bfloat16 and queries > 1 and head_size % 8 == 0
        if applies and _works(queries, key.shape[1], heads, head_size):
            return _fused(query, key, value)
        return super().attention(query, key, value)


def _fused(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """For gradients cuDNN takes only even numbers of tokens, and a ViT has 197 or 257."""
    batch, queries = query.shape[:2]
    keys = key.shape[1]
    if queries % 2 == 0 and keys % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    mixed = jax.nn.dot_product_attention(
        *map(_with_even_tokens, (query, key, value)),
        query_seq_lengths=jnp.full(batch, queries, jnp.int32),
        key_value_seq_lengths=jnp.full(batch, keys, jnp.int32),
        implementation="cudnn",
    )
    return mixed[:, :queries]


def _with_even_tokens(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)))


@functools.cache
def _works(*sizes: int) -> bool:
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as outside_the_trace:
            outside_the_trace.submit(_try_out, *sizes).result()
    except Exception as error:  # JAX, XLA and cuDNN each refuse in their own way.
        reason = " ".join(str(error).split())[:200]
        warnings.warn(f"Attention is not fused, so it is slower: {reason}", stacklevel=2)
        return False
    return True


def _try_out(queries: int, keys: int, heads: int, head_size: int) -> None:
    """Raises unless the kernel runs here, with the plain values and gradients."""
    rng = np.random.default_rng(0)
    shapes = [(2, tokens, heads, head_size) for tokens in (queries, keys, keys)]
    inputs = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(attend: Any, *inputs: jax.Array) -> list[jax.Array]:
        output, backward = jax.vjp(attend, *inputs)
        return [x.astype(jnp.float32) for x in (output, *backward(inputs[0]))]

    found, expected = (with_gradients(f, *inputs) for f in (_fused, Layers().attention))
    for ours, plain in zip(found, expected, strict=True):
        if not jnp.abs(ours - plain).max() <= _TOLERANCE * jnp.abs(plain).max():
            raise ValueError("cuDNN's result differs from the plain one.")
