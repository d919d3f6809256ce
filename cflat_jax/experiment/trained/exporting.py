"""Writes a model as a program that needs only JAX."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from cflat_jax.data.images.pixels import Depth, Range
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.experiment.trained.model import By, Model
from cflat_jax.paths import user_path
from cflat_jax.storage import products
from cflat_jax.storage.records import Saved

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
    """An upright RGB image is resized to this, with its longer side rounded down."""
    interpolation: str
    image_size: int
    """The central square's side. The program takes uint8 (batch, side, side, 3)."""


def export(model: Model, out: str | os.PathLike[str], *, by: By = "classifier") -> Path:
    """Writes `model.jaxexport`, with the weights inside, and `model.json`. Returns the first.

    `jax.export.deserialize(content).call(squares)` then gives what `Model.apply` does, on a CPU, a
    CUDA GPU or a TPU, for any batch size.
    """
    manifest = model._run.manifest
    pipeline = manifest.pipeline
    side = model.image_size
    squares = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {side}, {side}, 3"), jnp.uint8)
    program = jax.jit(lambda squares: model.apply(model.params, squares, by))
    try:
        with _without_source_paths():
            content = jax.export.export(program, platforms=_PLATFORMS)(squares).serialize()
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise ExperimentError(
            f"The model cannot be traced for any batch size ({reason_for(error)}). In a method or "
            "backbone of your own, use jax.numpy, and `x.shape[0]` for `len(x)`."
        ) from error
    description = Exported(
        class_names=model.class_names,
        by=by,
        pixel_ranges=manifest.pixel_ranges,
        shorter_side=pipeline.shorter_side,
        interpolation=pipeline.interpolation,
        image_size=side,
    )
    target = user_path(out)
    files = {PROGRAM_NAME: bytes(content), Exported.file_name: description.to_json()}
    products.write(target, "export", files)
    return target / PROGRAM_NAME


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would note with each operation the files of this installation that it came from."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)
