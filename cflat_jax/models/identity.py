"""The backbone for data that is features already."""

import flax.linen as nn
import jax

from cflat_jax.backends.layers import Layers


class Identity(nn.Module):
    feature_size: int = 0
    layers: Layers = Layers()
    """It has no use for them, but every built-in backbone takes them."""

    def __call__(
        self, x: jax.Array, *, train: bool = False, valid: jax.Array | None = None
    ) -> jax.Array:
        return x.reshape(x.shape[0], self.feature_size)
