"""ViT and DINOv2 checkpoints."""

import math
from typing import Any, NamedTuple

import numpy as np

from cflat_jax.models.pretrained.settings import ViTSettings
from cflat_jax.models.pretrained.weights_file import WeightsFile
from cflat_jax.models.vit import VITS, ViT


class Naming(NamedTuple):
    """A library's names for our tensors. Those from `norm1` on are within a block."""

    class_token: str
    positions: str
    projection: str
    norm: str
    blocks: str
    norm1: str
    qkv: tuple[str, ...]
    out: str
    norm2: str
    fc1: str
    fc2: str
    scale: str
    epsilon: float
    """The library's default, for a checkpoint without config.json."""


TIMM = Naming(
    class_token="cls_token",
    positions="pos_embed",
    projection="patch_embed.proj",
    norm="norm",
    blocks="blocks.",
    norm1="norm1",
    qkv=("attn.qkv",),
    out="attn.proj",
    norm2="norm2",
    fc1="mlp.fc1",
    fc2="mlp.fc2",
    scale="ls{}.gamma",
    epsilon=1e-6,
)
TRANSFORMERS = Naming(
    class_token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    projection="embeddings.patch_embeddings.projection",
    norm="layernorm",
    blocks="encoder.layer.",
    norm1="layernorm_before",
    qkv=tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
    out="attention.output.dense",
    norm2="layernorm_after",
    fc1="intermediate.dense",
    fc2="output.dense",
    scale="layer_scale{}.lambda1",
    epsilon=1e-12,
)
DINOV2 = TRANSFORMERS._replace(
    norm1="norm1", norm2="norm2", fc1="mlp.fc1", fc2="mlp.fc2", epsilon=1e-6
)


def naming_of(checkpoint: WeightsFile) -> Naming | None:
    for naming in (TIMM, TRANSFORMERS, DINOV2):
        keys = (key for key in checkpoint.tensors if key.startswith(naming.blocks))
        if any(f".{naming.norm1}." in key for key in keys):
            return naming
    return None


def _architecture(checkpoint: WeightsFile, names: Naming) -> ViT:
    settings = checkpoint.settings(ViTSettings)
    width, _, patch_size, _ = checkpoint.shape(f"{names.projection}.weight", 4)
    depth = checkpoint.count(names.blocks)
    mlp_size = checkpoint.shape(f"{names.blocks}0.{names.fc1}.weight", 2)[0]
    checkpoint.refuse_other(
        settings, hidden_size=width, patch_size=patch_size, num_hidden_layers=depth
    )
    if settings.model_type != "dinov2":  # Whose configs may hold one that is not read.
        checkpoint.refuse_other(settings, intermediate_size=mlp_size)
    # Two by eight positions would otherwise pass for four by four.
    if isinstance(settings.image_size, tuple) and len(set(settings.image_size)) > 1:
        height, breadth = settings.image_size
        raise checkpoint.error(f"it is for images of {height} by {breadth}, and we take squares")
    # No tensor's shape reveals the number of heads.
    heads = settings.num_attention_heads or {v.width: v.heads for v in VITS.values()}.get(width)
    if not heads or width % heads:
        raise checkpoint.error(
            f"state num_attention_heads, a divisor of the width {width}, in a config.json beside it"
        )
    has_scales = any(key.endswith(names.scale.format(1)) for key in checkpoint.tensors)
    return ViT(
        width=width,
        depth=depth,
        heads=heads,
        mlp_size=mlp_size,
        patch_size=patch_size,
        epsilon=settings.layer_norm_eps or names.epsilon,
        gelu="erf" if settings.hidden_act == "gelu" else "tanh",
        layer_scale=has_scales or settings.model_type == "dinov2",
    )


def load_vit(checkpoint: WeightsFile, names: Naming) -> tuple[ViT, dict[str, Any]]:
    vit = _architecture(checkpoint, names)
    take = checkpoint.take
    width = vit.width
    side = vit.patch_size

    def dense(keys: list[str], inputs: int, outputs: int) -> dict[str, np.ndarray]:
        rows = outputs // len(keys)
        return {
            "kernel": np.concatenate([take(f"{key}.weight", rows, inputs) for key in keys]).T,
            "bias": np.concatenate([take(f"{key}.bias", rows) for key in keys]),
        }

    def block(prefix: str) -> dict[str, Any]:
        scales = (1, 2) if vit.layer_scale else ()
        return {
            "norm1": checkpoint.take_norm(prefix + names.norm1, width),
            "qkv": dense([prefix + key for key in names.qkv], width, 3 * width),
            "out": dense([prefix + names.out], width, width),
            "norm2": checkpoint.take_norm(prefix + names.norm2, width),
            "fc1": dense([prefix + names.fc1], width, vit.mlp_size),
            "fc2": dense([prefix + names.fc2], vit.mlp_size, width),
        } | {f"scale{n}": take(prefix + names.scale.format(n), width) for n in scales}

    grid = max(1, math.isqrt(checkpoint.shape(names.positions, 3)[1] - 1))
    projection = take(f"{names.projection}.weight", width, 3, side, side)
    embedding = {
        "class_token": take(names.class_token, 1, 1, width)[0],
        "positions": take(names.positions, 1, 1 + grid * grid, width)[0],
        "projection": {
            "kernel": projection.transpose(2, 3, 1, 0).reshape(-1, width),
            "bias": take(f"{names.projection}.bias", width),
        },
    }
    params = {f"blocks_{index}": block(f"{names.blocks}{index}.") for index in range(vit.depth)}
    params |= {"embedding": embedding, "norm": checkpoint.take_norm(names.norm, width)}
    return vit, {"params": params}


def resize_positions(positions: np.ndarray, grid: int) -> np.ndarray:
    """Interpolates the patches' position embeddings to another grid, as transformers does."""
    old = math.isqrt(len(positions) - 1)
    weights = _bicubic_weights(old, grid)
    patches = positions[1:].reshape(old, old, -1)
    resized = np.einsum("ya,xb,abd->yxd", weights, weights, patches, optimize=True)
    return np.concatenate([positions[:1], resized.reshape(grid * grid, -1)], dtype=np.float32)


def _bicubic_weights(old: int, new: int) -> np.ndarray:
    """Returns the weights as (new, old).

    PyTorch's kernel has a = −0.75, where JAX's and Pillow's have −0.5.
    """
    a = -0.75
    weights = np.zeros((new, old))
    for row, centre in enumerate((np.arange(new) + 0.5) * old / new - 0.5):
        for tap in range(math.floor(centre) - 1, math.floor(centre) + 3):
            t = abs(tap - centre)
            weight = (
                ((a + 2) * t - (a + 3)) * t * t + 1 if t <= 1 else a * (((t - 5) * t + 8) * t - 4)
            )
            weights[row, min(max(tap, 0), old - 1)] += weight
    return weights
