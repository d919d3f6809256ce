"""Test views of examples that belong to no data set: paths, Pillow images or arrays."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from PIL import Image

from cflat_jax.data.images.files import decode, values_of
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.images.pixels import Extent, Range, Scale, settle
from cflat_jax.data.images.views import centre_on_host
from cflat_jax.data.inputs import Inputs, Vectors, refuse_other_kind
from cflat_jax.data.reading import each_image
from cflat_jax.data.sources.arrays import as_rows, image_array, vector_array
from cflat_jax.errors import ExperimentError
from cflat_jax.paths import user_path

OnError = Callable[[int, ExperimentError], None]
_GROUP = 1024
_IMAGE_OBJECTS = str | os.PathLike | Image.Image


def as_list(examples: Any, inputs: Inputs) -> list[Any]:
    """One path, Pillow image, array of pixels or vector stands for a list of it."""
    if isinstance(examples, _IMAGE_OBJECTS):
        return [examples]
    if isinstance(inputs, Vectors):
        examples = examples.toarray() if scipy.sparse.issparse(examples) else examples
        rows = list(as_rows(np.asarray(examples)) if hasattr(examples, "shape") else examples)
        return [rows] if rows and isinstance(rows[0], int | float | np.number) else rows
    shape: Sequence[int] = getattr(examples, "shape", ())
    is_one = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] != shape[2])
    return [examples] if is_one else list(examples)


def test_views(
    examples: Sequence[Any],
    inputs: Inputs,
    scale: Scale,
    stated: Range | None,
    on_error: OnError | None,
) -> Iterator[np.ndarray | None]:
    """`scale` is that of training, and `stated` a --pixel-range. None stands for a failure."""
    views: Iterator[Any]
    if isinstance(inputs, Vectors):
        views = (_vector(example, index, inputs) for index, example in enumerate(examples))
    else:
        views = _squares(examples, inputs, scale, stated)
    for index, view in enumerate(views):
        if isinstance(view, ExperimentError):
            if on_error is None:
                raise view
            on_error(index, view)
        yield view if isinstance(view, np.ndarray) else None


def _vector(example: Any, index: int, inputs: Vectors) -> np.ndarray | ExperimentError:
    try:
        is_image = isinstance(example, _IMAGE_OBJECTS) or np.ndim(example) != 1
        refuse_other_kind(inputs.vector_size, None if is_image else len(example))
        return vector_array([example], f"Vector {index}")[0]
    except ExperimentError as error:
        return error


def _values(image: Any, name: str) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return decode(user_path(image))
    return values_of(image) if isinstance(image, Image.Image) else image_array([image], name)[0]


def _squares(
    images: Sequence[Any], pipeline: Pipeline, scale: Scale, stated: Range | None
) -> Iterator[Any]:
    """Yields each image's test view, or its error."""
    settled = scale.unsettled() if stated else scale

    def view(index: int, is_last_try: bool) -> np.ndarray | Extent | ExperimentError:
        """Returns only its extent, if the scale of its depth has to be settled with the other
        images.
        """
        image = images[index]
        try:
            values = _values(image, f"Image {index}")
            extent = Extent.of(values)
            if not (is_last_try or extent.depth in settled.ranges):
                return extent
            scale_of_image = settle([extent], None, settled)
            return centre_on_host(scale_of_image.rgb(values), pipeline)
        except ExperimentError as error:
            return error

    for start in range(0, len(images), _GROUP):
        group = range(start, min(start + _GROUP, len(images)))
        found = list(each_image(lambda at: view(group[at], False), len(group)))  # noqa: B023
        if extents := [item for item in found if isinstance(item, Extent)]:
            try:
                settled = settle(extents, stated, settled)
            except ExperimentError as error:
                found = [error if isinstance(item, Extent) else item for item in found]
        again = [at for at, item in enumerate(found) if isinstance(item, Extent)]
        retried = each_image(lambda at: view(group[again[at]], True), len(again))  # noqa: B023
        for item in found:
            yield next(retried) if isinstance(item, Extent) else item
