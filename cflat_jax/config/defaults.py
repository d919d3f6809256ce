"""Fills in the options that were not given, from the method, the backbone and the data.

Defaults come in layers. Each layer sees the values above it, and fills in only what they lack.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, get_args

from cflat_jax.config import protocols
from cflat_jax.config.checking import check_group, fields_for
from cflat_jax.config.schema import Config, MethodChoice, Values, value_of
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.images.pipeline import CIFAR_MEAN, CIFAR_STD, SMALL_IMAGE, Kernel
from cflat_jax.data.inputs import inputs_of, refuse_other_kind
from cflat_jax.data.order import SORTED
from cflat_jax.data.sources import DIGITS, SourceOptions
from cflat_jax.data.stream import StreamOptions, TaskStream, default_increment
from cflat_jax.errors import ExperimentError
from cflat_jax.methods import Method, method_type
from cflat_jax.methods.core.abilities import Trains, is_swayed, its
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.methods.core.unread import refuse_unread
from cflat_jax.models.backbones import BackboneOptions, BackboneSource, open_backbone
from cflat_jax.models.pretrained.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.options import pick
from cflat_jax.training.optimizers import optimizer_options
from cflat_jax.training.probes import DiagnosticOptions
from cflat_jax.training.recipe import Recipe

_EXEMPLARS_PER_CLASS = 20
_RATES = ("base_optimizer", "lr", "backbone_lr_scale")


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What the defaults depend on, besides other options."""

    method: type[Method]
    backbone: BackboneSource
    is_digits: bool
    is_published: bool
    native_size: int
    """The shorter side of a typical image."""
    num_classes: int
    first_task_images: int


def task_defaults(values: Values, dataset: Dataset) -> dict[str, Any]:
    """Returns the defaults of the options that divide the data into tasks."""
    order = values.get("class_order")
    named = dataset.class_names if order in (None, SORTED) else order
    classes = values.get("max_classes") or len(named)
    if classes < 2:
        if len(dataset.class_names) == 1:
            cause = f"The data has a single class, {dataset.class_names[0]!r}"
        elif values.get("max_classes"):
            cause = "--max-classes 1 leaves at most a single class"
        else:
            cause = "--class-order leaves at most a single class"
        raise ExperimentError(f"{cause}, so there is nothing to tell apart. Use two or more.")
    return {
        "increment": default_increment(classes, values.get("base_classes", 0)),
        "setting": "dil" if dataset.domains else "cil",
        "keep_copies": dataset.is_published,
    }


def resolve(
    values: Values,
    dataset: Dataset,
    stream: TaskStream,
    opener: Callable[[object], BackboneSource] = open_backbone,
) -> tuple[Config, BackboneSource]:
    """Completes checked options, and opens the backbone that they name."""
    source = pick(SourceOptions, values)
    choice = pick(MethodChoice, values).method
    method = method_type(choice)
    refuse_unread(method)
    is_digits = source.data == DIGITS
    native_size = dataset.typical_size()
    if dataset.vector_size:
        values = {"vector_size": dataset.vector_size, "backbone": "identity", **values}
    if dataset.train:
        refuse_other_kind(values.get("vector_size"), dataset.vector_size)
    values = {"backbone": _backbone(values, method, is_digits, native_size), **values}
    facts = _Facts(
        method,
        backbone=opener(values["backbone"]),
        is_digits=is_digits,
        is_published=dataset.is_published,
        native_size=native_size,
        num_classes=stream.tasks[-1].stop,
        first_task_images=len(stream.train.between(0, stream.tasks[0].stop)),
    )
    for layer in _LAYERS:
        values = {**layer(values, facts), **values}
    values = {**values, **_fitted_to_the_rest(values, facts)}
    fields_for(values)  # A user's method may have an option that the chosen optimizer has too.
    protocols.refuse_conflicts(values, method)

    config = Config(
        source=source,
        stream=pick(StreamOptions, values),
        pipeline=inputs_of(values),
        feeding=pick(FeedOptions, values),
        method=choice,
        predict_by=pick(MethodChoice, values).predict_by,
        method_options=check_group(method.options_type, values),
        backbone=pick(BackboneOptions, values),
        recipe=pick(Recipe, values),
        optimizer=optimizer_options(values),
        diagnostics=pick(DiagnosticOptions, values),
        was_split=dataset.was_split,
    )
    return config, facts.backbone


def _backbone(values: Values, method: type[Method], is_digits: bool, native_size: int) -> str:
    if its(method, Trains).wants_pretrained:
        return "vit-micro" if is_digits else "google/vit-base-patch16-224"
    if is_digits:
        return "resnet8"
    return "resnet32" if values.get("image_size", native_size) <= SMALL_IMAGE else "resnet18"


def _checkpoints_geometry(values: Values, facts: _Facts) -> Values:
    """The literature cuts the same square for every checkpoint, so benchmarks keep to that."""
    pretrained = facts.backbone.pretrained
    if not pretrained or facts.is_published or value_of("defaults", values) != "gentle":
        return {}
    geometry = pretrained.preprocessing.geometry
    kernel = {**geometry, **values}.get("interpolation", "bicubic")
    if kernel not in get_args(Kernel):
        raise ExperimentError(
            f"{values['backbone']} resizes images by {kernel}, which is not supported. Choose "
            "--interpolation bicubic or bilinear, whose features differ a little."
        )
    return geometry


def _image_size(values: Values, facts: _Facts) -> Values:
    module = facts.backbone.module
    if isinstance(module, ViT) and values["backbone"] == "vit-micro":
        size = 32
    elif isinstance(module, ViT):
        size = 224 // module.patch_size * module.patch_size
    elif facts.native_size <= SMALL_IMAGE and not facts.backbone.pretrained:
        size = max(4, facts.native_size)
    elif values["backbone"] in ("resnet8", "resnet20", "resnet32"):
        size = 32
    else:
        size = 224
    return {"image_size": size}


def _is_like_cifar(values: Values, facts: _Facts) -> bool:
    return values["image_size"] <= SMALL_IMAGE and not facts.backbone.pretrained


def _preprocessing(values: Values, facts: _Facts) -> Values:
    pretrained = facts.backbone.pretrained
    defaults: dict[str, Any]
    if _is_like_cifar(values, facts):
        defaults = {"augment": "cifar", "mean": CIFAR_MEAN, "std": CIFAR_STD}
    else:
        defaults = {"augment": "resized-crop", "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    if pretrained:
        defaults |= pretrained.preprocessing.scaling
    if facts.is_digits:
        defaults["augment"] = "shift"  # A mirrored digit is no digit.
    return defaults


def _milestones(values: Values, facts: _Facts) -> Values:
    milestones = values.get("milestones", ())
    has_any = milestones or values.get("first_milestones")
    if has_any and values["schedule"] != "step":
        raise ExperimentError(
            f"--milestones have no use with --schedule {values['schedule']}. Choose step."
        )
    if not has_any and values.get("schedule") == "step":
        raise ExperimentError("--schedule step needs --milestones, such as 80,120.")
    return {"first_milestones": milestones}


def _online(values: Values, facts: _Facts) -> Values:
    return protocols.training_defaults(values, facts.backbone)


def _base_optimizers_decay(values: Values, facts: _Facts) -> Values:
    base = value_of("base_optimizer", values)
    if not isinstance(base, str):
        return {"weight_decay": 0}  # A user's own optimizer brings its own.
    if base == "adamw":
        return {"weight_decay": 0.01}  # PyTorch's. Decoupled decay needs to be larger.
    return {}


def _gentle_recipe(values: Values, facts: _Facts) -> Values:
    if not facts.backbone.pretrained or value_of("defaults", values) != "gentle":
        return {}
    recipe = its(facts.method, Trains).gentle_recipe
    # A rate means something only with its optimizer, so whoever gives either gets neither.
    if "base_optimizer" in recipe and values.keys() & {"lr", "base_optimizer"}:
        return {name: value for name, value in recipe.items() if name not in _RATES}
    return recipe


def _methods_recipe(values: Values, facts: _Facts) -> Values:
    training = its(facts.method, Trains)
    if training.recipe:
        return training.recipe
    if facts.backbone.pretrained:
        return training.pretrained_recipe
    if isinstance(facts.backbone.module, ViT):
        return {"base_optimizer": "adam"}  # SGD is poor at a ViT from scratch.
    return {}


def _length(values: Values, facts: _Facts) -> Values:
    # Small tasks need small batches, or BatchNorm's running statistics never settle.
    if facts.first_task_images >= 4096:
        batch_size = 128
    elif facts.first_task_images >= 2048:
        batch_size = 64
    else:
        batch_size = 32
    return {"epochs": 5 if facts.is_digits else 30, "batch_size": batch_size}


def _rates(values: Values, facts: _Facts) -> Values:
    if value_of("base_optimizer", values) != "sgd":
        lr = 1e-3
    else:
        lr = 0.1 if values["batch_size"] >= 128 else 0.05
    return {
        "lr": lr,
        "schedule": "cosine",
        "weight_decay": 2e-4,
        "first_weight_decay": values.get("weight_decay", 5e-4),
        "first_epochs": values["epochs"],
    }


def _test_batches(values: Values, facts: _Facts) -> Values:
    size = values["batch_size"]  # PILOT's, which a vote among test images has to keep.
    if not is_swayed(facts.method, values):
        most = 256 if values["image_size"] <= SMALL_IMAGE else 64
        # The padding of a task's last batch is computed too, so small tasks get small batches.
        size = max(size, min(most, facts.first_task_images // 4))
    return {"eval_batch_size": size}


_LAYERS: tuple[Callable[[Values, _Facts], Values], ...] = (
    _checkpoints_geometry,
    _image_size,
    _preprocessing,
    _milestones,
    _online,
    _base_optimizers_decay,
    _gentle_recipe,
    _methods_recipe,
    _length,
    _rates,
    _test_batches,
)
"""An earlier layer wins over a later one."""


def _fitted_to_the_rest(values: Values, facts: _Facts) -> Values:
    """Settles the options for which None asks for a default, and refuses those that do not fit."""
    module = facts.backbone.module
    if "vector_size" in values and isinstance(module, ResNet | ViT):
        raise ExperimentError(
            f"{values['backbone']} takes images, but the data is vectors. Leave out --backbone."
        )
    if isinstance(module, ViT) and values["image_size"] % module.patch_size:
        raise ExperimentError(
            f"--image-size must be a multiple of {module.patch_size} for this ViT."
        )
    stem = None
    if isinstance(module, ResNet) and not facts.backbone.pretrained:
        stem = values.get("stem") or ("cifar" if _is_like_cifar(values, facts) else "imagenet")
    return {"stem": stem, **_memory(values, facts)}


def _memory(values: Values, facts: _Facts) -> Values:
    if not issubclass(facts.method.options_type, MemoryOptions):
        return {}
    total = values.get("memory")
    per_class = values.get("memory_per_class")
    if total and per_class:
        raise ExperimentError("Give either --memory or --memory-per-class, not both.")
    if total and total < facts.num_classes:
        raise ExperimentError(
            f"--memory {total} leaves no exemplar for some of the {facts.num_classes} classes. "
            f"Choose {facts.num_classes} or more."
        )
    if total or per_class:
        return {}
    if facts.native_size <= SMALL_IMAGE:
        return {"memory": _EXEMPLARS_PER_CLASS * facts.num_classes}  # 2,000 on CIFAR-100.
    return {"memory_per_class": _EXEMPLARS_PER_CLASS}
