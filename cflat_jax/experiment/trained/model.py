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
from jax.typing import ArrayLike

from cflat_jax.backends import choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.config.checking import check_group
from cflat_jax.data.batches import Batch
from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.images import views
from cflat_jax.data.images.pixels import Range
from cflat_jax.data.inputs import Vectors
from cflat_jax.data.loose import OnError, as_list, test_views
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.sources.columns import in_order
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.calibration import lengths_of
from cflat_jax.experiment.trained.decisions import Decider, Predictions, TaskChoice, strictness_of
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import METHODS, Method
from cflat_jax.methods.core.abilities import HasParts, its
from cflat_jax.models.own import OwnBackbone
from cflat_jax.progress import Progress
from cflat_jax.storage.results import By


class Model:
    """What `load` returns. An image's answer never depends on the other images of its batch.

    `images` are paths, Pillow images or arrays of pixels, of any size; or vectors, if the run
    learned from those. They are scaled as in training, unless `pixel_range` gives their black and
    white. `by` is "classifier" or "nearest-mean". After a run with `setting="til"`, `task` is the
    number of the images' task from 1, or "all".

    Attributes:
        class_names: In the order of the scores' columns.
        by: How it predicts, unless it is told otherwise.
        image_size: The side of the squares that `apply` takes, or the length of the vectors.
        params: The arrays that `apply` takes.
    """

    def __init__(self, run: SavedRun, progress: Progress) -> None:
        manifest = run.manifest
        self._decider = Decider.of(run)
        self._inputs = manifest.pipeline
        self.class_names = self._decider.class_names
        self.by = self._decider.by
        self.image_size = self._inputs.shape[0]
        self.params = its(run.method, HasParts).for_prediction(run.state)
        self._run = dataclasses.replace(run, state=None)  # Only `params` need stay in memory.
        self._progress = progress
        self._backend = choose_backend(Devices(), manifest.config["precision"])
        most = check_group(FeedOptions, manifest.config).eval_batch_size
        self._batch_size = self._backend.reading_size(most, self._inputs.shape)
        self._programs: dict[tuple[str, int], Callable[..., Any]] = {}

    def predict(
        self,
        images: Iterable[object],
        *,
        by: By | None = None,
        task: TaskChoice = None,
        reject: bool | float = False,
        pixel_range: Range | str | None = None,
    ) -> list[str | None]:
        """Returns each image's class. With `reject`, an image of none of the classes gets None.

        `reject` may be a strictness from 0.001 to 0.5: the share of each class's own images that
        may get None as well. True stands for 0.05.
        """
        if reject:
            self._decider.require_threshold(self._decider.way(by), strictness_of(reject))
        found = self.classify(images, by=by, task=task, reject=reject, pixel_range=pixel_range)
        names: list[str | None] = [self.class_names[index] for index in found.scores.argmax(1)]
        if reject and found.is_known is not None:
            return [
                name if is_known else None
                for name, is_known in zip(names, found.is_known, strict=True)
            ]
        return names

    def probabilities(
        self,
        images: Iterable[object],
        *,
        by: By | None = None,
        task: TaskChoice = None,
        pixel_range: Range | str | None = None,
    ) -> np.ndarray:
        """Returns (images, classes), given that each image is of one of the classes, and that all
        classes are equally common."""
        self._decider.require_probabilities(self._decider.way(by))
        found = self.classify(images, by=by, task=task, pixel_range=pixel_range)
        assert found.probabilities is not None
        return found.probabilities

    def classify(
        self,
        images: Iterable[object],
        *,
        by: By | None = None,
        task: TaskChoice = None,
        reject: bool | float = True,
        pixel_range: Range | str | None = None,
        on_error: OnError | None = None,
    ) -> Predictions:
        """Returns scores, probabilities and which images are known, from one pass."""
        allowed = self._decider.allowed(task)
        views = self._views(images, pixel_range, on_error)
        return self._decided(views, self._decider.way(by), allowed, strictness_of(reject))

    def _decided(
        self, views: Iterator[np.ndarray | None], way: str, allowed: np.ndarray, strictness: float
    ) -> Predictions:
        lengths = np.zeros(0)
        if isinstance(self._inputs, Vectors):
            vectors = list(views)
            rows = [np.zeros(self._inputs.shape) if row is None else row for row in vectors]
            lengths = lengths_of(np.reshape(rows, (-1, *self._inputs.shape)))
            views = iter(vectors)
        return self._decider.decided(self._rows(way, views), way, allowed, strictness, lengths)

    def scores(
        self,
        images: Iterable[object],
        *,
        by: By | None = None,
        pixel_range: Range | str | None = None,
        on_error: OnError | None = None,
    ) -> np.ndarray:
        """Returns (images, classes). They are logits or similarities, and the highest wins.

        With `on_error(index, error)`, an unreadable image gets a row of NaN instead of raising.
        """
        return self._rows(self._decider.way(by), self._views(images, pixel_range, on_error))

    def features(
        self, images: Iterable[object], *, pixel_range: Range | str | None = None
    ) -> np.ndarray:
        """Returns what the classifier reads, as (images, features)."""
        return self._rows("features", self._views(images, pixel_range, None))

    def preprocess(
        self, images: Iterable[object], *, pixel_range: Range | str | None = None
    ) -> np.ndarray:
        """Resizes the images and cuts out their centres, as uint8 (images, side, side, 3)."""
        squares = list(self._views(images, pixel_range, None))
        return np.array(squares, self._inputs.dtype).reshape(-1, *self._inputs.shape)

    def apply(self, params: object, squares: ArrayLike, by: By | None = None) -> jax.Array:
        """Gives `scores` as a pure function of what `preprocess` gives, for any platform."""
        with self._backend.precise():
            return self._forward(self._run.method, self._decider.way(by), params, squares)

    def _forward(
        self, method: Method, output: str, params: object, squares: ArrayLike
    ) -> jax.Array:
        images = views.normalised(jnp.asarray(squares), self._inputs.scaling)
        rows = images.shape[:1]
        batch = Batch(images, jnp.zeros(rows, jnp.int32), jnp.ones(rows, bool))
        if output == "features":
            return its(method, HasParts).represent(params, batch)
        scores = method.predict(params, batch, self._run.seen[-1])
        chosen = scores.classifier if output == "classifier" else scores.nearest_mean
        if chosen is None:
            name = self._run.manifest.config["method"]
            raise ExperimentError(f"{name} keeps no exemplars, so it has no nearest mean.")
        return _by_class(jnp.asarray(chosen), self._decider.classes)

    def _listed(self, images: Any) -> list[Any]:
        return as_list(in_order(images, self._run.manifest.columns), self._inputs)

    def _views(
        self, images: Any, pixel_range: Range | str | None, on_error: OnError | None
    ) -> Iterator[np.ndarray | None]:
        stated = check_group(SourceOptions, {"pixel_range": pixel_range or None}).pixel_range
        scale = self._run.manifest.scale
        items = self._listed(images)
        with self._progress.bar("classifying", len(items)) as advance:
            for square in test_views(items, self._inputs, scale, stated, on_error):
                yield square
                advance()

    def _rows(self, output: str, squares: Iterator[np.ndarray | None]) -> np.ndarray:
        parts = []
        while group := list(itertools.islice(squares, self._batch_size)):
            # Few sizes, so that few programs are compiled.
            size = min(1 << (len(group) - 1).bit_length(), self._batch_size)
            batch = np.zeros((size, *self._inputs.shape), self._inputs.dtype)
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


def _by_class(scores: jax.Array, classes: np.ndarray) -> jax.Array:
    """With domains, a class has a label in each, and scores as its best."""
    labels = [np.flatnonzero(classes == column) for column in range(classes.max() + 1)]
    most = max(map(len, labels))
    return scores[:, np.array([np.resize(of_class, most) for of_class in labels])].max(2)


def load(
    run: str | os.PathLike[str],
    *,
    method: type[Method] | None = None,
    backbone: object = None,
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
    images: Iterable[object],
    *,
    method: type[Method] | None = None,
    backbone: object = None,
    progress: bool = False,
    **options: Any,
) -> list[str | None]:
    """Returns the class of each image: `load(run).predict(images, **options)`."""
    model = load(run, method=method, backbone=backbone, progress=progress)
    return model.predict(images, **options)
