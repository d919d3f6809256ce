"""The model that a run has saved, ready for new images."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.backends import choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.config.checking import check_group
from cflat_jax.data.batches import Batch
from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.images import views
from cflat_jax.data.loose import OnError, as_list, test_views
from cflat_jax.data.sources import SourceOptions
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import METHODS, Method
from cflat_jax.models.own import OwnBackbone
from cflat_jax.progress import Progress
from cflat_jax.storage.results import By, checked_by


class Model:
    """What `load` returns. Each image competes among all classes learned, whatever its batch.

    `images` are paths, Pillow images or arrays of pixels, of any size. They are scaled as in
    training, unless `pixel_range` gives their black and white.

    Attributes:
        class_names: In the order of the scores' columns.
        image_size: The side of the squares that `apply` takes.
        params: The arrays that `apply` takes.
    """

    def __init__(self, run: SavedRun, progress: Progress) -> None:
        manifest = run.manifest
        names = manifest.label_names[: run.seen[-1].stop]
        self.class_names = list(dict.fromkeys(names))
        self.image_size = manifest.pipeline.image_size
        self.params = run.method.for_prediction(run.state)
        self._run = dataclasses.replace(run, state=None)  # Only `params` need stay in memory.
        self._progress = progress
        self._pipeline = manifest.pipeline
        self._classes = np.array([self.class_names.index(name) for name in names])
        self._backend = choose_backend(Devices(), manifest.config["precision"])
        self._batch_size = check_group(FeedOptions, manifest.config).eval_batch_size
        self._programs: dict[tuple[str, int], Callable[..., Any]] = {}

    def predict(
        self, images: Iterable[Any], *, by: By = "classifier", pixel_range: Any = None
    ) -> list[str]:
        """Returns each image's class."""
        best = self.scores(images, by=by, pixel_range=pixel_range).argmax(1)
        return [self.class_names[index] for index in best]

    def scores(
        self,
        images: Iterable[Any],
        *,
        by: By = "classifier",
        pixel_range: Any = None,
        on_error: OnError | None = None,
    ) -> np.ndarray:
        """Returns (images, classes). They are logits or similarities, and the highest wins.

        With `on_error(index, error)`, an unreadable image gets a row of NaN instead of raising.
        """
        return self._rows(checked_by(by), self._views(images, pixel_range, on_error))

    def features(self, images: Iterable[Any], *, pixel_range: Any = None) -> np.ndarray:
        """Returns what the classifier reads, as (images, features)."""
        return self._rows("features", self._views(images, pixel_range, None))

    def preprocess(self, images: Iterable[Any], *, pixel_range: Any = None) -> np.ndarray:
        """Resizes the images and cuts out their centres, as uint8 (images, side, side, 3)."""
        squares = list(self._views(images, pixel_range, None))
        return np.array(squares, np.uint8).reshape(-1, self.image_size, self.image_size, 3)

    def apply(self, params: Any, squares: Any, by: By = "classifier") -> jax.Array:
        """Gives `scores` as a pure function of what `preprocess` gives, for any platform."""
        with self._backend.precise():
            return self._forward(self._run.method, checked_by(by), params, squares)

    def _forward(self, method: Method, output: str, params: Any, squares: Any) -> jax.Array:
        images = views.normalised(jnp.asarray(squares), self._pipeline.scaling)
        rows = images.shape[:1]
        batch = Batch(images, jnp.zeros(rows, jnp.int32), jnp.ones(rows, bool))
        if output == "features":
            return method.represent(params, batch)
        scores = method.predict(params, batch, self._run.seen[-1])
        chosen = scores.classifier if output == "classifier" else scores.nearest_mean
        if chosen is None:
            name = self._run.manifest.config["method"]
            raise ExperimentError(f"{name} keeps no exemplars, so it has no nearest mean.")
        chosen = jnp.asarray(chosen)[:, : len(self._classes)]
        if len(self.class_names) == len(self._classes):
            return chosen
        # With domains, a class has a label in each, and scores as its best.
        return jax.ops.segment_max(chosen.T, self._classes, len(self.class_names)).T

    def _views(self, images: Any, pixel_range: Any, on_error: OnError | None) -> Iterator[Any]:
        stated = check_group(SourceOptions, {"pixel_range": pixel_range or None}).pixel_range
        scale = self._run.manifest.scale
        items = as_list(images)
        with self._progress.bar("classifying", len(items)) as advance:
            for square in test_views(items, self._pipeline, scale, stated, on_error):
                yield square
                advance()

    def _rows(self, output: str, squares: Iterator[np.ndarray | None]) -> np.ndarray:
        parts = []
        side = self.image_size
        while group := list(itertools.islice(squares, self._batch_size)):
            # Few sizes, so that few programs are compiled.
            size = min(1 << (len(group) - 1).bit_length(), self._batch_size)
            batch = np.zeros((size, side, side, 3), np.uint8)
            for row, square in enumerate(group):
                batch[row] = 0 if square is None else square
            if (output, size) not in self._programs:
                self._programs[output, size] = self._compiled(output, batch)
            rows = np.array(self._programs[output, size](self.params, batch))[: len(group)]
            rows[[square is None for square in group]] = np.nan
            parts.append(rows)
        columns = 0 if output == "features" else len(self.class_names)
        return np.concatenate(parts) if parts else np.zeros((0, columns), np.float32)

    def _compiled(self, output: str, batch: np.ndarray) -> Callable[..., Any]:
        method = self._run.method
        backend = self._backend
        if not isinstance(method.backbone, OwnBackbone):
            method = dataclasses.replace(
                method, backbone=method.backbone.clone(layers=backend.layers)
            )
        forward = functools.partial(self._forward, method, output)
        if type(method) not in METHODS.values():  # A user's own may predict in NumPy or Python.
            return lambda *arguments: backend.active()(forward)(*arguments)
        with backend.active():
            return backend.compile(jax.jit(forward).lower(self.params, batch))


def load(
    run: str | os.PathLike[str],
    *,
    method: type[Method] | None = None,
    backbone: Any = None,
    progress: bool = False,
) -> Model:
    """Opens a run's model. It needs neither the training data nor the pretrained weights.

    Args:
        run: The run's folder. An unfinished run is as after its last finished task.
        method: The method's class, if it was your own.
        backbone: The backbone's module, if it was your own.
        progress: Whether to show progress on standard error.
    """
    display = Progress(progress)
    saved = SavedRun.open(run, method, backbone, display)
    done = len(saved.seen)
    if done < len(saved.method.tasks):
        display.warn(
            f"{saved.folder} has learned only {done} of its {len(saved.method.tasks)} tasks."
        )
    return Model(saved, display)


def predict(
    run: str | os.PathLike[str],
    images: Iterable[Any],
    *,
    method: type[Method] | None = None,
    backbone: Any = None,
    pixel_range: Any = None,
    progress: bool = False,
) -> list[str]:
    """Returns the class of each image: `load(run).predict(images)`."""
    model = load(run, method=method, backbone=backbone, progress=progress)
    return model.predict(images, pixel_range=pixel_range)
