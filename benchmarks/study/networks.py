"""The small networks that the study trains from scratch."""

import flax.linen as nn
import jax


class Perceptron(nn.Module):
    """Two hidden layers, for grey images."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images[..., 0].reshape(len(images), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return x


class SmallConvolutions(nn.Module):
    """Three convolutions with GroupNorm, for images of 16 px."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width, stride in (24, 1), (48, 2), (64, 2):
            x = nn.Conv(width, (3, 3), stride, 1, use_bias=False)(x)
            x = nn.relu(nn.GroupNorm(8)(x))
        quadrants = x.reshape(len(x), 2, 2, 2, 2, -1).mean((2, 4))
        return quadrants.reshape(len(x), -1)
