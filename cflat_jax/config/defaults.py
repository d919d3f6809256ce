"""Fills in the options that were not given, from the method, the backbone and the data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cflat_jax.data.dataset import Dataset
from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.order import ordered_labels
from cflat_jax.data.images.pipeline import CIFAR_MEAN, CIFAR_STD, IMAGENET_MEAN, IMAGENET_STD, Pipeline
from cflat_jax.data.sources import DIGITS, SourceOptions
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream, default_increment
from cflat_jax.errors import ExperimentError
from cflat_jax.config.schema import Config, MethodChoice, check_group, pick
from cflat_jax.methods import method_type
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.models.backbones import BackboneOptions, BackboneSource, open_backbone
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.options import Options
from cflat_jax.training.optimizers import (
    OptimizerOptions,
    OptimizerSettings,
    default_beta,
    optimizer_defaults,
    options_type,
)
from cflat_jax.training.probes import DiagnosticOptions
from cflat_jax.training.recipe import Recipe

# Up to this side, images are treated like CIFAR's; beyond it, like photographs.
_SMALL_IMAGE = 64
_EXEMPLARS_PER_CLASS = 20
_RATES = ("base_optimizer", "lr", "backbone_lr_scale")


def first_stream(values: dict[str, Any], dataset: Dataset) -> TaskStream:
    """The tasks of a run that continues no other. It fills in their options."""
    named = ordered_labels(dataset.class_names, values.get("class_order"), seed=0)
    if (classes := values.get("max_classes") or len(named)) < 2:
        only = f"The data has a single class, {dataset.class_names[0]!r}"
        limit = "--max-classes 1" if values.get("max_classes") else "--class-order"
        cause = f"{limit} leaves at most a single class" if dataset.class_names[1:] else only
        raise ExperimentError(f"{cause}, so there is nothing to tell apart. Use two or more.")
    values.setdefault("increment", default_increment(classes, values.get("base_classes", 0)))
    values.setdefault("setting", "dil" if dataset.domains else "cil")
    return build_stream(dataset, pick(StreamOptions, values))


def resolve(
    given: Mapping[str, Any],
    dataset: Dataset,
    stream: TaskStream,
    opener: Callable[[Any], BackboneSource] = open_backbone,
) -> tuple[Config, BackboneSource]:
    """Completes checked options. Each default sees the values settled before it."""
    values = dict(given)
    source, method_name = pick(SourceOptions, values), pick(MethodChoice, values).method
    method, is_digits = method_type(method_name), source.data == DIGITS

    native_size = dataset.typical_size()
    if method.wants_pretrained:
        values.setdefault("backbone", "vit-micro" if is_digits else "google/vit-base-patch16-224")
    is_small = values.get("image_size", native_size) <= _SMALL_IMAGE
    values.setdefault(
        "backbone", "resnet8" if is_digits else "resnet32" if is_small else "resnet18"
    )
    backbone = opener(values["backbone"])
    _image_defaults(values, backbone, native_size, is_digits)

    _schedule_defaults(values)
    if not isinstance(values.get("base_optimizer", "sgd"), str):
        values.setdefault("weight_decay", 0)  # A user's own optimizer brings its own.
    elif values.get("base_optimizer") == "adamw":
        values.setdefault("weight_decay", 0.01)  # PyTorch's. Decoupled decay needs to be larger.
    if backbone.pretrained and values.get("defaults", "gentle") == "gentle":
        values = _gentle(method.gentle_recipe, values) | values
    if method.recipe or backbone.pretrained:
        values = (method.recipe or method.pretrained_recipe) | values
    elif isinstance(backbone.module, ViT):
        values.setdefault("base_optimizer", "adam")  # SGD is poor at a ViT from scratch.
    _recipe_defaults(values, stream, is_digits)
    if issubclass(method.options_type, MemoryOptions):
        _memory_defaults(values, stream.tasks[-1].stop, native_size)

    method_options = check_group(method.options_type, values)
    config = Config(
        source=source,
        stream=pick(StreamOptions, values),
        pipeline=pick(Pipeline, values),
        feeding=_feed_options(values, stream, method_options),
        method=method_name,
        method_options=method_options,
        backbone=pick(BackboneOptions, values),
        recipe=pick(Recipe, values),
        optimizer=_optimizer_options(values),
        diagnostics=pick(DiagnosticOptions, values),
        was_split=dataset.was_split,
    )
    return config, backbone


def _gentle(recipe: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A rate means something only with its optimizer, so whoever gives either gets neither."""
    if "base_optimizer" in recipe and given.keys() & {"lr", "base_optimizer"}:
        return {name: value for name, value in recipe.items() if name not in _RATES}
    return recipe


def _feed_options(values: Mapping[str, Any], stream: TaskStream, own: Options) -> FeedOptions:
    size = values["batch_size"]
    if getattr(own, "prompt_choice", None) != "batch":  # PILOT's test batches vote at that size.
        # The padding of a task's last batch is computed too, so small tasks get small batches.
        images = len(stream.train.between(0, stream.tasks[0].stop))
        size = max(size, min(256 if values["image_size"] <= _SMALL_IMAGE else 64, images // 4))
    return pick(FeedOptions, {"eval_batch_size": size} | dict(values))


def _optimizer_options(given: Mapping[str, Any]) -> OptimizerOptions:
    values = method_type(pick(MethodChoice, given).method).recipe | dict(given)
    name = values.get("optimizer", OptimizerOptions().optimizer)
    own = {key: values.get(key, default) for key, default in optimizer_defaults(name).items()}
    if isinstance(name, str) and own.get("beta", 0) is None:  # The results are to state it.
        own["beta"] = default_beta(name, own)
    options = options_type(name)(optimizer=name, **own)
    OptimizerSettings.of(options, 1, np.zeros(2, np.uint32)).check()
    return options


def _default_size(name: str, backbone: BackboneSource, native_size: int) -> int:
    if isinstance(backbone.module, ViT):
        patch = backbone.module.patch_size
        return 32 if name == "vit-micro" else 224 // patch * patch
    if native_size <= _SMALL_IMAGE and not backbone.pretrained:
        return max(4, native_size)
    return 32 if name in ("resnet8", "resnet20", "resnet32") else 224


def _image_defaults(
    values: dict[str, Any], backbone: BackboneSource, native_size: int, is_digits: bool
) -> None:
    module, pretrained = backbone.module, backbone.pretrained
    size = values.setdefault("image_size", _default_size(values["backbone"], backbone, native_size))
    if isinstance(module, ViT) and size % module.patch_size:
        raise ExperimentError(
            f"--image-size must be a multiple of {module.patch_size} for this ViT."
        )
    is_small = size <= _SMALL_IMAGE and not pretrained
    has_stem = isinstance(module, ResNet) and not pretrained
    values["stem"] = (
        (values.get("stem") or ("cifar" if is_small else "imagenet")) if has_stem else None
    )
    # A mirrored digit is no digit.
    values.setdefault("augment", "shift" if is_digits else "cifar" if is_small else "resized-crop")
    values.setdefault(
        "mean", CIFAR_MEAN if is_small else (pretrained and pretrained.mean) or IMAGENET_MEAN
    )
    values.setdefault(
        "std", CIFAR_STD if is_small else (pretrained and pretrained.std) or IMAGENET_STD
    )


def _schedule_defaults(values: dict[str, Any]) -> None:
    first_milestones = values.setdefault("first_milestones", values.get("milestones", ()))
    if first_milestones or values.get("milestones"):
        if (schedule := values.setdefault("schedule", "step")) != "step":
            raise ExperimentError(
                f"--milestones have no use with --schedule {schedule}. Choose step."
            )
    elif values.get("schedule") == "step":
        raise ExperimentError("--schedule step needs --milestones, such as 80,120.")


def _recipe_defaults(values: dict[str, Any], stream: TaskStream, is_digits: bool) -> None:
    values.setdefault("first_epochs", values.setdefault("epochs", 5 if is_digits else 30))
    # Small tasks need small batches, or BatchNorm's running statistics never settle.
    images = len(stream.train.between(0, stream.tasks[0].stop))
    batch_size = values.setdefault(
        "batch_size", 128 if images >= 4096 else 64 if images >= 2048 else 32
    )
    sgd_rate = 0.1 if batch_size >= 128 else 0.05
    values.setdefault("lr", sgd_rate if values.get("base_optimizer", "sgd") == "sgd" else 1e-3)
    values.setdefault("first_weight_decay", values.get("weight_decay", 5e-4))
    values.setdefault("weight_decay", 2e-4)
    values.setdefault("schedule", "cosine")


def _memory_defaults(values: dict[str, Any], classes: int, native_size: int) -> None:
    total, per_class = values.get("memory"), values.get("memory_per_class")
    if total and per_class:
        raise ExperimentError("Give either --memory or --memory-per-class, not both.")
    if total and total < classes:
        raise ExperimentError(
            f"--memory {total} leaves no exemplar for some of the {classes} classes. "
            f"Choose {classes} or more."
        )
    if not (total or per_class):
        if native_size <= _SMALL_IMAGE:
            values["memory"] = _EXEMPLARS_PER_CLASS * classes  # 2,000 on CIFAR-100.
        else:
            values["memory_per_class"] = _EXEMPLARS_PER_CLASS
