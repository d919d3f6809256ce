"""Chooses for someone who brings their own images and names no method.

docs/photos.md has the measurements behind these choices.
"""

from typing import Any

from cflat_jax.config.schema import SECTIONS, Values
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.images.pipeline import SMALL_IMAGE
from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.own import is_own

_METHOD = "probe"
_TRAINING_METHOD = "icarl"
_BACKBONE = "facebook/dinov2-small"
_PATCH_SIZE = 14
_BACKBONE_OF_ANY_SIZE = "timm/resnet18.a1_in1k"
_ABOUT_TRAINING = {
    name
    for section in ("method", "training", "optimizer")
    for group in SECTIONS[section]
    for name in group.model_fields
} - {"method", "predict_by", "seed", "defaults", "batch_size"}


def choices(values: Values, dataset: Dataset) -> dict[str, Any]:
    """Returns options that `values` lack. A benchmark gets none, nor does another method."""
    if dataset.is_published or values.get("method", _METHOD) != _METHOD:
        return {}
    chosen: dict[str, Any] = {"predict_by": "best"}
    if backbone := _backbone(values, dataset):
        chosen["backbone"] = backbone
    chosen["method"] = values.get("method") or _method({**chosen, **values})
    if chosen["method"] == _METHOD:
        chosen["test_fraction"] = 0
    if not (values.get("base_classes") or values.get("setting") == "til"):
        chosen["increment"] = "all"
    return {name: value for name, value in chosen.items() if name not in values}


def _backbone(values: Values, dataset: Dataset) -> str | None:
    """Returns None where the options ask for a small network, which is trained from scratch."""
    if dataset.vector_size:
        return "identity"
    size = values.get("image_size")
    if values.get("stem") or (size and size <= SMALL_IMAGE):
        return None
    return _BACKBONE_OF_ANY_SIZE if size and size % _PATCH_SIZE else _BACKBONE


def _method(values: Values) -> str:
    """A frozen backbone is of use only if it is pretrained, and nobody has asked for training."""
    backbone = values.get("backbone")
    is_random = backbone is None or is_own(backbone) or backbone in BUILT_IN.keys() - {"identity"}
    asks_for_training = bool(_ABOUT_TRAINING & values.keys())
    return _TRAINING_METHOD if is_random or asks_for_training else _METHOD
