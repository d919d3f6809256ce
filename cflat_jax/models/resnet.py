"""One ResNet, for every depth."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from cflat_jax.backends.layers import Layers
from cflat_jax.models.vit import Part

Stem = Literal["cifar", "imagenet"]
Start = Literal["normal", "uniform"]
_KERNELS = {
    "normal": nn.initializers.variance_scaling(2.0, "fan_out", "normal"),
    "uniform": nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
}


@dataclasses.dataclass(frozen=True)
class Pass:
    """What all layers of one pass share."""

    layers: Layers
    dtype: str
    train: bool
    valid: jax.Array | None
    start: Start = "normal"

    def conv_norm(
        self, x: jax.Array, features: int, size: int, stride: int, name: str
    ) -> jax.Array:
        """`name` has a place for the layer's kind."""
        x = nn.Conv(
            features,
            (size, size),
            strides=stride,
            padding=size // 2,  # Symmetric, as in PyTorch. "SAME" is not, at stride 2.
            use_bias=False,
            kernel_init=_KERNELS[self.start],
            dtype=jnp.dtype(self.dtype),
            conv_general_dilated=self.layers.convolve,
            name=name.format("conv"),
        )(x)
        return self.layers.batch_norm(x, self.train, self.valid, name.format("norm"))


class Block(nn.Module):
    width: int
    stride: int
    projection: bool
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, shared: Pass) -> jax.Array:
        shapes = [(self.width, 3, self.stride), (self.width, 3, 1)]  # Features, size, stride.
        if self.bottleneck:
            narrow = self.width // 4
            shapes = [(narrow, 1, 1), (narrow, 3, self.stride), (self.width, 1, 1)]
        y = x
        for number, shape in enumerate(shapes, 1):
            y = shared.conv_norm(y, *shape, f"{{}}{number}")
            y = shared.layers.relu(y) if number < len(shapes) else y
        changes_shape = self.stride > 1 or x.shape[-1] != self.width
        if changes_shape and self.projection:
            x = shared.conv_norm(x, self.width, 1, self.stride, "shortcut_{}")
        elif changes_shape:
            x = x[:, :: self.stride, :: self.stride]
            x = jnp.pad(x, [(0, 0)] * 3 + [(0, self.width - x.shape[-1])])
        return shared.layers.relu(x + y)


class ResNet(nn.Module):
    """Maps images (B, H, W, 3) to pooled features (B, `feature_size`)."""

    depths: tuple[int, ...]
    """Blocks in each stage."""
    widths: tuple[int, ...]
    projection: bool
    """Whether a downsampling shortcut is a 1×1 convolution, or subsamples and appends zeros."""
    stem: Stem = "cifar"
    bottleneck: bool = False
    start: Start = "normal"
    """How the kernels start: as in torchvision's ResNets, or as a bare PyTorch layer's do. The
    latter have a sixth of the variance, so before a BatchNorm they learn six times as fast."""
    dtype: str = "float32"
    """Of the activations. Weights and batch statistics are float32."""
    layers: Layers = Layers()

    @property
    def feature_size(self) -> int:
        return self.widths[-1]

    def in_branch(self, name: str) -> bool:
        """Says whether a top-level variable belongs to the last stage."""
        return name.startswith(f"block{len(self.depths) - 1}_")

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        *,
        train: bool = False,
        valid: jax.Array | None = None,
        part: Part = "all",
    ) -> jax.Array:
        """`valid` (B,) marks real examples; padding stays out of the batch statistics.

        The trunk ends before the last stage, and the branch starts from the trunk's output.
        """
        shared = Pass(self.layers, self.dtype, train, valid, self.start)
        if part != "branch":
            size, stride = (7, 2) if self.stem == "imagenet" else (3, 1)
            width = self.widths[0] // (4 if self.bottleneck else 1)
            x = self.layers.relu(shared.conv_norm(x, width, size, stride, "stem_{}"))
            if self.stem == "imagenet":
                x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        stages = range(len(self.depths))
        for stage in {"all": stages, "trunk": stages[:-1], "branch": stages[-1:]}[part]:
            for index in range(self.depths[stage]):
                stride = 2 if stage > 0 and index == 0 else 1
                settings = self.widths[stage], stride, self.projection, self.bottleneck
                x = Block(*settings, name=f"block{stage}_{index}")(x, shared)
        return x if part == "trunk" else x.mean((1, 2), jnp.promote_types(x.dtype, jnp.float32))


RESNETS = {
    "resnet8": ResNet((1, 1, 1), (16, 32, 64), projection=False),
    "resnet20": ResNet((3, 3, 3), (16, 32, 64), projection=False),
    "resnet32": ResNet((5, 5, 5), (16, 32, 64), projection=False),
    "resnet18": ResNet((2, 2, 2, 2), (64, 128, 256, 512), projection=True),
    "resnet18-narrow": ResNet((2, 2, 2, 2), (20, 40, 80, 160), projection=True, start="uniform"),
    "resnet34": ResNet((3, 4, 6, 3), (64, 128, 256, 512), projection=True),
}
