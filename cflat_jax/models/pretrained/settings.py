"""What a checkpoint's config says of its architecture, in transformers' words for timm's too.

Only known architectures are accepted: others share their tensors' names and shapes, and compute
something else.
"""

import re
from typing import Any, Literal

import pydantic

from cflat_jax.options import Count, Positive

_TIMM_VIT = re.compile(
    r"(?:vit|deit)_(tiny|small|base|large|huge)_patch(\d+)_(?:\d+(?:_in21k|_dino|_sam)?|dinov2)"
)
_TIMM_VIT_SIZES = {  # Width, depth and heads.
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_TIMM_RESNET = re.compile(r"(?:tv_|ssl_|swsl_|gluon_)?resnet(18|26|34|50|101|152|200)(?:_v1b)?")
_TIMM_RESNET_DEPTHS = {
    **dict.fromkeys(("18", "26"), (2, 2, 2, 2)),
    **dict.fromkeys(("34", "50"), (3, 4, 6, 3)),
    **{"101": (3, 4, 23, 3), "152": (3, 8, 36, 3), "200": (3, 24, 36, 3)},
}
_FROM_TIMM = {
    "embed_dim": "hidden_size",
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "act_layer": "hidden_act",
    "layers": "depths",
    "img_size": "image_size",
    **{name: name for name in ("patch_size", "global_pool")},
}
# Arguments of timm's that change only training, the classifier, or tensors' names and shapes.
_HARMLESS = re.compile(
    r".*drop.*|dynamic_img_size|num_classes|init_values|weight_init|zero_init_last|in_chans"
    r"|qkv_bias|class_token|channels|mlp_ratio"
)


class ViTSettings(pydantic.BaseModel):
    model_type: Literal["vit", "vit_msn", "dinov2"] | None = None
    hidden_size: Count | None = None
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None
    intermediate_size: Count | None = None
    patch_size: Count | None = None
    image_size: Count | tuple[Count, Count] | None = None
    layer_norm_eps: Positive | None = None
    hidden_act: Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_tanh"] = "gelu"
    global_pool: Literal["token"] = "token"
    auto_map: None = None
    """It would name code of the checkpoint's own."""


class ResNetSettings(pydantic.BaseModel):
    model_type: Literal["resnet"] | None = None
    depths: tuple[Count, ...] | None = None
    hidden_sizes: tuple[Count, ...] | None = None
    layer_type: Literal["basic", "bottleneck"] | None = None
    downsample_in_first_stage: Literal[False] = False
    downsample_in_bottleneck: Literal[False] = False
    hidden_act: Literal["relu"] = "relu"
    global_pool: Literal["avg"] = "avg"
    auto_map: None = None


def in_transformers_words(config: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for an architecture or an argument of timm's that we do not know."""
    arguments = config.get("model_args", {})
    if not isinstance(arguments, dict):
        raise ValueError("its model_args are no JSON object")
    for name in arguments:
        if name not in _FROM_TIMM and not _HARMLESS.fullmatch(name):
            raise ValueError(f"its model_args set {name}, which is not supported")
    stated = {_FROM_TIMM.get(name, name): value for name, value in (config | arguments).items()}
    return _named(str(config["architecture"])) | stated if "architecture" in config else stated


def _named(architecture: str) -> dict[str, Any]:
    if match := _TIMM_VIT.fullmatch(architecture):
        width, depth, heads = _TIMM_VIT_SIZES[match[1]]
        kind = "dinov2" if architecture.endswith("dinov2") else "vit"
        sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads}
        return sizes | {"model_type": kind, "patch_size": int(match[2])}
    if match := _TIMM_RESNET.fullmatch(architecture):
        kind = "basic" if match[1] in ("18", "34") else "bottleneck"
        return {"model_type": "resnet", "depths": _TIMM_RESNET_DEPTHS[match[1]], "layer_type": kind}
    raise ValueError(f"timm's {architecture} is none of the plain ViTs and ResNets that we know")
