"""Classifies new images with the model that a run has saved."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from cflat_jax.backends import Backend, choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.data.arrays import image_array
from cflat_jax.data.dataset import Split
from cflat_jax.data.feeds import FeedOptions, HostFeed
from cflat_jax.data.image_files import decode, values_of
from cflat_jax.data.pipeline import Pipeline
from cflat_jax.data.pixels import settle
from cflat_jax.data.reading import read_through
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.config import MethodChoice, check_group
from cflat_jax.experiment.metrics import best_labels
from cflat_jax.methods import Method, method_type
from cflat_jax.models.backbones import initial_variables, rebuild_backbone
from cflat_jax.options import OWN_PREFIX
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage.checkpoints import Checkpoint
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.storage.run_journal import STATE
from cflat_jax.training.inference import Reader


@dataclasses.dataclass(frozen=True)
class _AnyImages:
    images: Sequence[Any]

    def __getitem__(self, index: int) -> np.ndarray:
        image = self.images[index]
        if isinstance(image, str | os.PathLike):
            return decode(user_path(image))
        if isinstance(image, Image.Image):
            return values_of(image)
        return image_array([image], f"Image {index}")[0]


def predict(
    run: str | os.PathLike[str],
    images: Iterable[Any],
    *,
    method: type[Method] | None = None,
    backbone: Any = None,
    pixel_range: Any = None,
    progress: bool = False,
) -> list[str]:
    """The class of each image, by its name in the training data.

    It needs neither that data nor the pretrained weights. Every image competes among all classes
    learned, and chooses its own prompts.

    Args:
        run: The run's folder. An unfinished run predicts as after its last finished task.
        images: Paths of image files, Pillow images, or arrays of pixels.
        method: The method's class, if it was your own.
        backbone: The backbone's module, if it was your own.
        pixel_range: The images' black and white, where they differ from the training data's.
        progress: Whether to show progress on standard error.
    """
    out, display = user_path(run), Progress(progress)
    if (out / Request.file_name).exists():
        raise ExperimentError(f"{out} is a comparison. Choose one of its runs, OPTIMIZER/seed-N.")
    if not (out / Manifest.file_name).exists():
        raise ExperimentError(f"{out} has no {Manifest.file_name}. Give the --out folder of a run.")
    manifest = Manifest.load(out)
    backend = choose_backend(Devices(), manifest.config["precision"])
    model = _method(manifest, method, backbone, backend)
    pipeline = check_group(Pipeline, manifest.config)

    checkpoint = Checkpoint.newest(out, display)
    if checkpoint is None or not (done := len(checkpoint.history.stages)):
        raise ExperimentError(f"{out} has no checkpoint of a finished task. Let the run go on.")
    if done < len(model.tasks):
        display.warn(f"{out} has learned only {done} of its {len(model.tasks)} tasks.")
    key = jax.random.key(0)
    shapes = initial_variables.eval_shape(model.backbone, key, pipeline.image_size)
    first_state = model.init(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), key)
    state = checkpoint.restore(STATE, model.layout(first_state, done))

    items = [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)
    if not items:
        return []
    stated = {"pixel_range": pixel_range or manifest.config.get("pixel_range")}
    source = check_group(SourceOptions, stated)
    scale_for = functools.partial(settle, given=source.pixel_range, known=manifest.pixel_ranges)
    split = Split.of(_AnyImages(items), np.zeros(len(items)))
    (split,) = read_through([split], scale_for, source.image_cache * 2**20, display).splits
    batch_size = min(check_group(FeedOptions, manifest.config).eval_batch_size, len(items))
    reader = Reader(HostFeed(split, pipeline, backend.devices), batch_size, display)
    seen = model.tasks[:done]
    with backend.active():
        score = functools.partial(model.predict, state, task=seen[-1])
        batches = reader.each(score, np.arange(len(items)))
        labels = (label for _, scores in batches for label in best_labels(scores.classifier, seen))
        return [manifest.label_names[label] for label in labels]


def _method(
    manifest: Manifest, own_method: type[Method] | None, own_backbone: Any, backend: Backend
) -> Method:
    config: dict[str, Any] = manifest.config | {"prompt_choice": "image"}
    for name, own in (("method", own_method), ("backbone", own_backbone)):
        if config[name].startswith(OWN_PREFIX) and own is None:
            raise ExperimentError(
                f"This run has a {name} of your own, {config[name].removeprefix(OWN_PREFIX)}. "
                f"From Python, pass it as `predict(run, images, {name}=...)`."
            )
    kind = own_method or method_type(check_group(MethodChoice, config).method)
    module = rebuild_backbone(manifest.architecture, own_backbone, config["image_size"], backend)
    tasks = tuple(Task(*task) for task in manifest.tasks)
    return kind(module, tasks, check_group(kind.options_type, config))
