"""What a network takes: squares that are cut from images, or vectors as they are."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.images.views import centre_on_host
from cflat_jax.errors import ExperimentError
from cflat_jax.options import Count, Options, Trait, pick


class Vectors(Options):
    vector_size: Annotated[Count, Trait.OF_THE_MODEL]
    """For data that is vectors rather than images, their length. Default: the data's."""

    dtype: ClassVar = np.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.vector_size,)

    @property
    def scaling(self) -> np.ndarray:
        return np.array([0, 1], np.float32)


Inputs: TypeAlias = Pipeline | Vectors


def inputs_of(values: Mapping[str, Any]) -> Inputs:
    return pick(Vectors, values) if "vector_size" in values else pick(Pipeline, values)


def test_view(example: np.ndarray, inputs: Inputs) -> np.ndarray:
    return example if isinstance(inputs, Vectors) else centre_on_host(example, inputs)


def refuse_other_kind(wanted: int | None, found: int | None) -> None:
    """Each argument is the length of vectors, or None for images."""
    if wanted != found:
        kinds = [f"vectors of {size:,} numbers" if size else "images" for size in (wanted, found)]
        raise ExperimentError(f"The model takes {kinds[0]}, but the data is {kinds[1]}.")
