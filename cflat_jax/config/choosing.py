"""Chooses for someone who brings their own images and names no method.

docs/measurements/photos.md has the measurements behind these choices.
"""

from typing import Any

from cflat_jax.config.protocols import is_online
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
    """Returns options that `values` lack.

    A benchmark gets none. Nor does an experiment that names another method, a protocol, or a
    network to train from scratch.
    """
    is_experiment = values["method"] != _METHOD if "method" in values else _is_from_scratch(values)
    has_protocol = is_online(values) or values.get("shots")
    if dataset.is_published or is_experiment or has_protocol:
        return {}
    trains = "method" not in values and bool(_ABOUT_TRAINING & values.keys())
    chosen: dict[str, Any] = {
        "method": _TRAINING_METHOD if trains else _METHOD,
        "backbone": "identity" if dataset.vector_size else backbone_for(values),
        "predict_by": "best",
    }
    if not trains:
        chosen["test_fraction"] = 0
    if not (values.get("base_classes") or values.get("setting") == "til"):
        chosen["increment"] = "all"
    return {name: value for name, value in chosen.items() if name not in values}


def _is_from_scratch(values: Values) -> bool:
    backbone = values.get("backbone")
    if backbone is None:
        return bool(values.get("stem")) or 0 < values.get("image_size", 0) <= SMALL_IMAGE
    return is_own(backbone) or backbone in BUILT_IN.keys() - {"identity"}


def backbone_for(values: Values) -> str:
    return _BACKBONE_OF_ANY_SIZE if values.get("image_size", 0) % _PATCH_SIZE else _BACKBONE
