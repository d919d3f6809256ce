"""Writes a model as a program that needs only JAX."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp

from cflat_jax.data.images.pixels import Depth, Range
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.experiment.trained.model import By, Model
from cflat_jax.paths import user_path
from cflat_jax.storage.records import Saved
from cflat_jax.storage import folder

PROGRAM_NAME = "model.jaxexport"
_PLATFORMS = ("cpu", "cuda", "tpu")


class Exported(Saved):
    """How to feed the program, and how to read its scores."""

    file_name = "model.json"

    class_names: list[str]
    by: str
    pixel_ranges: dict[Depth, Range]
    """Stored values that become 0 and 255."""
    shorter_side: int
    """To which an upright RGB image is resized, with the longer rounded down."""
    interpolation: str
    image_size: int
    """Of the central square. The program takes uint8 (batch, side, side, 3), and normalises it."""


def export(model: Model, out: str | os.PathLike[str], *, by: By = "classifier") -> Path:
    """Writes `model.jaxexport`, with the weights inside, and `model.json`. Returns the first.

    `jax.export.deserialize(content).call(squares)` then gives what `Model.apply` does, on a CPU, a
    CUDA GPU or a TPU, for any batch size.
    """
    pipeline, side = model._manifest.pipeline, model.image_size
    squares = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {side}, {side}, 3"), jnp.uint8)
    program = jax.jit(lambda squares: model.apply(model.params, squares, by))
    try:
        content = jax.export.export(program, platforms=_PLATFORMS)(squares).serialize()
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise ExperimentError(
            f"The model cannot be traced for any batch size ({reason_for(error)}). In a method or "
            "backbone of your own, use jax.numpy, and `x.shape[0]` for `len(x)`."
        ) from error
    (target := user_path(out)).mkdir(parents=True, exist_ok=True)
    folder.write(target / PROGRAM_NAME, bytes(content))
    description = Exported(
        class_names=model.class_names,
        by=by,
        pixel_ranges=model._manifest.pixel_ranges,
        shorter_side=pipeline.shorter_side,
        interpolation=pipeline.interpolation,
        image_size=side,
    )
    folder.save(target, description)
    return target / PROGRAM_NAME
