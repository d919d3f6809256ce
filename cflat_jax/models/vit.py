"""One Vision Transformer, for every size and every method.

Prompts, attention prefixes and adapters are arguments, so the ViT's own weights never change shape.
"""

from collections.abc import Mapping
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from cflat_jax.backends.layers import Layers
from cflat_jax.models.adapters import Adapters

Part = Literal["all", "trunk", "branch"]
recomputing = jax.make_user_context(False)
"""Within `recomputing(True)`, a gradient keeps only each block's input, and runs the block again.
It is no field of the ViT, since only the compiled step tells whether memory is short."""


def _dense(features: int, name: str, dtype: str = "float32") -> nn.Dense:
    init = nn.initializers.xavier_uniform()
    return nn.Dense(features, dtype=jnp.dtype(dtype), kernel_init=init, name=name)


def _layer_norm(epsilon: float, name: str | None = None) -> nn.LayerNorm:
    # Pretrained ViTs have a few huge activations, on which E[x²] − E[x]² loses precision.
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)


class Embedding(nn.Module):
    width: int
    patch_size: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        batch, size, _, _ = images.shape
        side = self.patch_size
        grid = size // self.patch_size
        patches = images.reshape(batch, grid, side, grid, side, 3).swapaxes(2, 3)
        patches = _dense(self.width, "projection")(patches.reshape(batch, grid * grid, -1))
        small = nn.initializers.normal(0.02)
        class_token = self.param("class_token", small, (1, self.width))
        positions = self.param("positions", small, (1 + grid * grid, self.width))
        first = jnp.broadcast_to(class_token + positions[0], (batch, 1, self.width))
        return jnp.concatenate([first, patches + positions[1:]], 1)


class Block(nn.Module):
    heads: int
    mlp_size: int
    epsilon: float
    gelu: str
    layer_scale: bool
    dtype: str
    layers: Layers

    @nn.compact
    def __call__(
        self, x: jax.Array, prefix: jax.Array | None, keep: int | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the residual stream after attention, and after the MLP, for the first `keep`
        tokens.
        """
        batch, length, width = x.shape
        once = self.layers.once

        def dense(x: jax.Array, features: int, name: str) -> jax.Array:
            return once(_dense(features, name, self.dtype)(once(x)))

        x = once(x)
        qkv = dense(_layer_norm(self.epsilon, "norm1")(x), 3 * width, "qkv")
        query, key, value = jnp.unstack(qkv.reshape(batch, length, 3, self.heads, -1), axis=2)
        if prefix is not None:
            prefix = prefix.astype(key.dtype)
            key = jnp.concatenate([prefix[:, 0], key], 1)
            value = jnp.concatenate([prefix[:, 1], value], 1)
        x = x[:, :keep]
        query = query[:, :keep]
        mixed = self.layers.attention(query, key, value).reshape(x.shape)
        x = once(x + self._scaled(dense(mixed, width, "out"), "scale1"))

        hidden = dense(_layer_norm(self.epsilon, "norm2")(x), self.mlp_size, "fc1")
        hidden = self.layers.gelu(hidden) if self.gelu == "erf" else nn.gelu(hidden)
        return x, x + self._scaled(dense(hidden, width, "fc2"), "scale2")

    def _scaled(self, x: jax.Array, name: str) -> jax.Array:
        return x * self.param(name, nn.initializers.ones, x.shape[-1:]) if self.layer_scale else x


class ViT(nn.Module):
    """Maps images (B, S, S, 3) to the class token's features (B, `width`)."""

    width: int
    depth: int
    heads: int
    mlp_size: int
    patch_size: int = 16
    epsilon: float = 1e-6
    gelu: Literal["erf", "tanh"] = "erf"
    layer_scale: bool = False
    dtype: str = "float32"
    """Of the blocks' matrix products. Weights and the residual stream are float32."""
    layers: Layers = Layers()

    @property
    def feature_size(self) -> int:
        return self.width

    def in_branch(self, name: str) -> bool:
        """Says whether a top-level variable belongs to the last block or what follows it."""
        return name in (f"blocks_{self.depth - 1}", "norm")

    def setup(self) -> None:
        self.embedding = Embedding(self.width, self.patch_size)
        settings = self.heads, self.mlp_size, self.epsilon, self.gelu, self.layer_scale
        block = nn.remat(Block, static_argnums=(3,)) if recomputing.value else Block
        self.blocks = [block(*settings, self.dtype, self.layers) for _ in range(self.depth)]
        self.norm = _layer_norm(self.epsilon)

    def embed(self, images: jax.Array) -> jax.Array:
        """Returns the class token, then the patches in row-major order: (B, T, width)."""
        return self.embedding(images)

    def first_block(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first adapter's input, and the stream that the adapter adds to."""
        return self.blocks[0](self.embed(images), None, None)

    def encode(
        self,
        tokens: jax.Array,
        start: int = 0,
        stop: int | None = None,
        *,
        keep: int | None = None,
        prompts: jax.Array | None = None,
        prefixes: Mapping[int, jax.Array] | None = None,
        adapters: Adapters | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """Runs blocks [start, stop). Without `stop`, it runs to the end and the final LayerNorm.

        Args:
            tokens: (B, T, width).
            start: The first block to run.
            stop: The block before which to stop.
            keep: How many of the first tokens are read. The last block computes only those.
            prompts: (B, P, width), inserted after the class token, at that token's position.
            prefixes: For some blocks, further keys and values (B, 2, P, heads, width / heads).
            adapters: Added to every block that runs.
            dropout_key: Turns on the adapters' dropout.
        """
        if prompts is not None:
            position = self.variables["params"]["embedding"]["positions"][0]
            tokens = jnp.concatenate([tokens[:, :1], prompts + position, tokens[:, 1:]], 1)
        indices = range(self.depth)[start:stop]
        for index in indices:
            prefix = (prefixes or {}).get(index)
            is_last = index == indices[-1]
            attended, tokens = self.blocks[index](tokens, prefix, keep if is_last else None)
            if adapters is not None:
                tokens += adapters.output(index, attended, dropout_key)
        return self.norm(tokens) if stop is None else tokens

    def __call__(
        self,
        x: jax.Array,
        *,
        train: bool = False,
        valid: jax.Array | None = None,
        part: Part = "all",
    ) -> jax.Array:
        """The trunk ends before the last block, and the branch starts from the trunk's output."""
        del train, valid  # A ViT has no batch statistics.
        if part == "trunk":
            return self.encode(self.embed(x), stop=self.depth - 1)
        if part == "branch":
            return self.encode(x, start=self.depth - 1, keep=1)[:, 0]
        return self.encode(self.embed(x), keep=1)[:, 0]


VITS = {
    # As deep as DualPrompt needs, and no more.
    "vit-micro": ViT(width=48, depth=5, heads=2, mlp_size=96, patch_size=8),
    "vit-tiny": ViT(width=192, depth=12, heads=3, mlp_size=768),
    "vit-small": ViT(width=384, depth=12, heads=6, mlp_size=1536),
    "vit-base": ViT(width=768, depth=12, heads=12, mlp_size=3072),
    "vit-large": ViT(width=1024, depth=24, heads=16, mlp_size=4096),
}
