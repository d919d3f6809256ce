"""Writes a model as a program that needs only JAX, or only a runtime for ONNX."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from cflat_jax.config.checking import convert
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.images.pixels import Depth, Range, Scale
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.experiment.trained.decisions import strictness_of
from cflat_jax.experiment.trained.model import Model
from cflat_jax.paths import user_path
from cflat_jax.storage import products
from cflat_jax.storage.records import Saved
from cflat_jax.storage.results import By
from cflat_jax.training.sampling import bytes_of
from cflat_jax.wording import extra

Format = Literal["jax", "onnx"]
PROGRAM_NAMES = dict(zip(get_args(Format), ("model.jaxexport", "model.onnx"), strict=True))
_PLATFORMS = ("cpu", "cuda", "tpu")
_MOST_BYTES = 2**31
_CHECKED_ROWS = 5
_Scores: TypeAlias = Callable[[Any], Any]
_EXAMPLE = Path(__file__).with_name("example.py")
_DECISIONS = {
    "class_tasks": "Look only at the scores of those classes that class_tasks puts in the task.",
    "scores": "There is a score for each of the class_names, and the highest wins.",
    "temperature": "softmax(scores / temperature) are the probabilities, if the input is of one of "
    "the classes, and if all classes are equally common.",
    "thresholds": "An input is unknown if each class's score is below its entry in thresholds. "
    "Of each class's own inputs, that happens to about the share that strictness gives, or fewer.",
    "lengths": "A vector is also unknown unless its Euclidean length is between the two lengths.",
}
"""Each sentence goes with the field that it explains."""


class Exported(Saved):
    """How to feed the program, and how to read its scores."""

    file_name = "model.json"

    class_names: list[str]
    by: str
    input_shape: tuple[int, ...] = ()
    """Of each row of a batch: uint8 (side, side, 3), or float32 (features,)."""
    preprocessing: list[str] = []  # noqa: RUF012  Pydantic copies it.
    """The steps that make such a row, in words. The next five fields have their numbers."""
    pixel_ranges: dict[Depth, Range]
    shorter_side: int | None = None
    stretch: bool = False
    interpolation: str | None = None
    image_size: int | None = None
    columns: tuple[str, ...] = ()
    """The order of a table's columns, if they have names."""
    decisions: list[str] = []  # noqa: RUF012
    """How to read the scores, in words. The next five fields have their numbers."""
    temperature: float | None = None
    strictness: float | None = None
    thresholds: list[float] | None = None
    threshold: float | None = None
    """The lowest of them. An image whose highest score is below it is unknown to every class."""
    lengths: tuple[float, float] | None = None
    class_tasks: list[int] | None = None
    """Each class's task, if an image is to compete only within its own."""
    jax_version: str | None = None


def export(
    model: Model,
    out: str | os.PathLike[str],
    *,
    by: By | None = None,
    format: Format = "jax",
    reject: bool | float = True,
) -> Path:
    """Writes the program, with the weights inside, `model.json` and `example.py`.

    Returns the program's path. For any batch size, the program gives what `Model.apply` does. That
    is checked on a few inputs before anything is written.

    Args:
        model: What `load` returns.
        out: The folder. The files replace those of an earlier export there.
        by: The classifier or the nearest mean. By default, the model's own way.
        format: "jax" for `jax.export.deserialize`, on a CPU, a CUDA GPU or a TPU. Or "onnx", which
            lasts longer and needs no JAX.
        reject: The strictness of the thresholds for unknown images, as for `Model.predict`.
    """
    writer = _as_onnx if convert("format", format, Format) == "onnx" else _as_jax
    way: Any = model._decider.way(by)
    strictness = strictness_of(reject)
    if not isinstance(reject, bool):
        model._decider.require_threshold(way, strictness)
    inputs = model._run.manifest.pipeline
    shape = (*jax.export.symbolic_shape("b"), *inputs.shape)
    batch = jax.ShapeDtypeStruct(shape, inputs.dtype)
    if bytes_of(model.params) >= _MOST_BYTES:
        raise ExperimentError(
            "The model's arrays take over 2 GB, which neither format holds in one file. Predict "
            "from the run's folder instead, or from its copy by `strip`."
        )

    def scores(rows: Any) -> jax.Array:
        return model.apply(model.params, rows, way)

    try:
        content, run_it = writer(scores, batch)
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise ExperimentError(
            f"The model cannot be traced for any batch size ({reason_for(error)}). In a method or "
            "backbone of your own, use jax.numpy, and `x.shape[0]` for `len(x)`."
        ) from error
    _check(run_it, scores, batch)
    target = user_path(out)
    name = PROGRAM_NAMES[format]
    contents = {
        name: content,
        Exported.file_name: _described(model, way, strictness).to_json(),
        _EXAMPLE.name: _EXAMPLE.read_bytes(),
    }
    products.write(target, "export", contents)
    return target / name


def _as_jax(function: _Scores, batch: jax.ShapeDtypeStruct) -> tuple[bytes, _Scores]:
    """Returns the file's content, and a function that loads and runs that."""
    with _without_source_paths():
        content = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(batch).serialize()
    return bytes(content), lambda rows: jax.export.deserialize(content).call(rows)


def _as_onnx(function: _Scores, batch: jax.ShapeDtypeStruct) -> tuple[bytes, _Scores]:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise ExperimentError(f"For --format onnx, {extra('onnx')}.")
    import onnxruntime

    from cflat_jax.onnx import to_onnx

    content = to_onnx(function, batch).SerializeToString()

    def run_it(rows: np.ndarray) -> np.ndarray:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        return session.run(None, {"inputs": rows})[0]

    return content, run_it


def _check(run_it: _Scores, scores: _Scores, batch: jax.ShapeDtypeStruct) -> None:
    """Refuses a program that does not load, or that scores some noise unlike the model."""
    rng = np.random.default_rng(0)
    shape = _CHECKED_ROWS, *batch.shape[1:]
    noise = rng.integers(256, size=shape) if batch.dtype == np.uint8 else rng.normal(size=shape)
    rows = noise.astype(batch.dtype)
    expected = np.asarray(scores(rows))
    remedy = "Nothing was written. Choose another --format."
    try:
        found = np.asarray(run_it(rows))
    except Exception as error:  # The runtimes' errors share no narrower base.
        raise ExperimentError(f"The export does not run ({reason_for(error)}). {remedy}") from None
    # Runtimes round half precision differently.
    share = 0.05 if re.search(r"\bb?f16\[", str(jax.make_jaxpr(scores)(rows))) else 0.002
    tolerance = share * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
    is_alike = found.shape == expected.shape and np.allclose(found, expected, 0, tolerance, True)
    if not is_alike:
        raise ExperimentError(f"The export would give other scores than the model. {remedy}")


def _described(model: Model, way: str, strictness: float) -> Exported:
    manifest = model._run.manifest
    inputs = manifest.pipeline
    decider = model._decider
    calibration = decider.calibrations.get(way)
    more: dict[str, Any] = {"preprocessing": ["Pass the vectors as they are, in float32."]}
    if isinstance(inputs, Pipeline):
        more = inputs.model_dump(include={"stretch", "interpolation", "image_size"})
        more["shorter_side"] = inputs.shorter_side
        more["preprocessing"] = _steps(inputs, manifest.scale)
    if calibration:
        more["temperature"] = calibration.temperature
    thresholds = decider.thresholds(way, strictness)
    if calibration and thresholds is not None:
        more["strictness"] = strictness
        more["thresholds"] = np.broadcast_to(thresholds, len(model.class_names)).tolist()
        more["threshold"] = thresholds.min()
        more["lengths"] = calibration.lengths
    more["class_tasks"] = None if decider.tasks is None else decider.tasks.tolist()
    return Exported(
        class_names=model.class_names,
        by=way,
        input_shape=inputs.shape,
        pixel_ranges=manifest.pixel_ranges,
        columns=manifest.columns,
        decisions=[text for name, text in _DECISIONS.items() if more.get(name, name == "scores")],
        jax_version=jax.__version__,
        **more,
    )


def _steps(pipeline: Pipeline, scale: Scale) -> list[str]:
    side = pipeline.shorter_side
    size = pipeline.image_size
    resizing = [f"Resize it to {side} by {side} pixels"]
    if not pipeline.stretch:
        resizing = [
            "If it is over 16 times as long as wide, cut (longer - 16 * shorter) // 2 pixels off "
            "each end.",
            f"Resize each side to side * {side} // shorter side",
        ]
    resizing[-1] += f", with Pillow's Image.resize and {pipeline.interpolation.upper()}."
    return [
        "Turn the image upright by its EXIF orientation.",
        "Map the two values of its depth's pixel_ranges to 0 and 255, then round and clip.",
        f"Lay an image with transparency over {scale.ground_in_words}. Convert it to RGB.",
        *resizing,
        f"Cut {size} by {size} pixels, from round((side - {size}) / 2) on each axis, where a half "
        "rounds to even.",
        "Pass uint8 (batch, height, width, RGB). The program normalises the values itself.",
    ]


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
