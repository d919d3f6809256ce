"""Test views of images that belong to no data set: paths, Pillow images or arrays."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from cflat_jax.data.images.files import decode, values_of
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.images.pixels import Extent, Range, Scale, settle
from cflat_jax.data.images.views import centre_on_host
from cflat_jax.data.reading import each_image
from cflat_jax.data.sources.arrays import image_array
from cflat_jax.errors import ExperimentError
from cflat_jax.paths import user_path

OnError = Callable[[int, ExperimentError], None]
_GROUP = 1024


def as_list(images: Any) -> list[Any]:
    """One path or Pillow image stands for a list of it. An array is always several images."""
    return [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)


def _values(image: Any, name: str) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return decode(user_path(image))
    return values_of(image) if isinstance(image, Image.Image) else image_array([image], name)[0]


def test_views(
    images: Sequence[Any],
    pipeline: Pipeline,
    scale: Scale,
    stated: Range | None,
    on_error: OnError | None,
) -> Iterator[np.ndarray | None]:
    """`scale` is that of training, and `stated` a --pixel-range. None stands for a failure."""
    settled = Scale() if stated else scale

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
        for index, item in zip(group, found, strict=True):
            item = next(retried) if isinstance(item, Extent) else item
            if isinstance(item, ExperimentError):
                if on_error is None:
                    raise item
                on_error(index, item)
            yield item if isinstance(item, np.ndarray) else None
