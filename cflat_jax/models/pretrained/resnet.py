"""ResNet checkpoints, with basic or bottleneck blocks."""

from typing import Any, NamedTuple

import flax.traverse_util
import jax
import jax.numpy as jnp

from cflat_jax.models.pretrained.settings import ResNetSettings
from cflat_jax.models.pretrained.weights_file import WeightsFile
from cflat_jax.models.resnet import ResNet


class Naming(NamedTuple):
    """A library's names for a convolution and for its BatchNorm."""

    stem: tuple[str, str]
    stage: str
    layer: tuple[str, str]
    shortcut: tuple[str, str]
    counts_from: int

    def stage_prefix(self, stage: int) -> str:
        return self.stage.format(stage + self.counts_from)

    def name_of(self, path: tuple[str, ...]) -> str:
        """Returns the checkpoint's name for our layer at `path`, such as ("block1_0", "norm2")."""
        is_norm = "norm" in path[-1]
        if len(path) == 1:
            return self.stem[is_norm]
        stage, index = map(int, path[0].removeprefix("block").split("_"))
        prefix = f"{self.stage_prefix(stage)}{index}."
        if path[1].startswith("shortcut"):
            return prefix + self.shortcut[is_norm]
        return prefix + self.layer[is_norm].format(int(path[1][-1]) - 1 + self.counts_from)


TIMM = Naming(("conv1", "bn1"), "layer{}.", ("conv{}", "bn{}"), ("downsample.0", "downsample.1"), 1)
TRANSFORMERS = Naming(
    stem=("embedder.embedder.convolution", "embedder.embedder.normalization"),
    stage="encoder.stages.{}.layers.",
    layer=("layer.{}.convolution", "layer.{}.normalization"),
    shortcut=("shortcut.convolution", "shortcut.normalization"),
    counts_from=0,
)
_SUFFIXES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


def naming_of(checkpoint: WeightsFile) -> Naming | None:
    for naming in (TIMM, TRANSFORMERS):
        if any(key.startswith(naming.stage_prefix(0)) for key in checkpoint.tensors):
            return naming
    return None


def _architecture(checkpoint: WeightsFile, names: Naming) -> ResNet:
    settings = checkpoint.settings(ResNetSettings)
    stages = checkpoint.count(names.stage.split("{")[0]) - names.counts_from
    depths = tuple(checkpoint.count(names.stage_prefix(stage)) for stage in range(stages))
    bottleneck = names.name_of(("block0_0", "conv3")) + ".weight" in checkpoint.tensors

    def kernel_shape(*path: str) -> tuple[int, ...]:
        return checkpoint.shape(names.name_of(path) + ".weight", 4)

    last = "conv3" if bottleneck else "conv2"
    widths = tuple(kernel_shape(f"block{stage}_0", last)[0] for stage in range(len(depths)))
    has_large_stem = kernel_shape("stem_conv")[-1] == 7
    kind = "bottleneck" if bottleneck else "basic"
    checkpoint.refuse_other(settings, depths=depths, hidden_sizes=widths, layer_type=kind)
    return ResNet(depths, widths, True, "imagenet" if has_large_stem else "cifar", bottleneck)


def load_resnet(checkpoint: WeightsFile, names: Naming) -> tuple[ResNet, dict[str, Any]]:
    resnet = _architecture(checkpoint, names)
    shapes = jax.eval_shape(resnet.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))

    def take(path: tuple[Any, ...], leaf: Any) -> Any:
        name = names.name_of(path[1:-1])
        if path[-1] != "kernel":
            return checkpoint.take(f"{name}.{_SUFFIXES[path[-1]]}", *leaf.shape)
        rows, columns, inputs, outputs = leaf.shape
        kernel = checkpoint.take(f"{name}.weight", outputs, inputs, rows, columns)
        return kernel.transpose(2, 3, 1, 0)

    return resnet, dict(flax.traverse_util.path_aware_map(take, shapes))
