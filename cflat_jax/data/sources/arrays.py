"""Checks arrays of images, vectors and labels, and makes a data set of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.fingerprints import may_repeat
from cflat_jax.data.sources.columns import column_names, in_order
from cflat_jax.errors import ExperimentError

_ROUNDING = 1e-13
_LOST_SHARE = 0.05


def vector_array(vectors: Any, name: str) -> np.ndarray:
    """Returns the vectors as float32 (N, features)."""
    given = as_array(vectors, name)
    if not given.size:
        raise ExperimentError(f"{name} has shape {given.shape}, so it is empty.")
    try:
        with np.errstate(over="ignore"):
            rows = given.astype(np.float32, copy=False)
    except (TypeError, ValueError):
        raise ExperimentError(f"{name} must hold numbers, not {given.dtype}.") from None
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise ExperimentError(
            f"{name} has {rows[row, column]} in row {row}, column {column}. Fill in missing values."
        )
    return rows


def _refuse_lost_digits(given: np.ndarray, rows: np.ndarray, name: str) -> None:
    """A column with a large offset and little spread would be flattened by float32."""
    if np.can_cast(given.dtype, np.float32):
        return
    exact = given.astype(np.float64, copy=False)
    spreads = exact.std(0)
    varies = spreads > _ROUNDING * np.abs(exact[0])
    for column in np.flatnonzero(varies & ((exact - rows).std(0) > _LOST_SHARE * spreads)):
        raise ExperimentError(
            f"{name} has values near {exact[0, column]:.3g} in column {column}, whose differences "
            "are too small for float32. Subtract that column's mean, here and when you predict."
        )


def as_rows(array: np.ndarray) -> np.ndarray:
    """Encoders that take one input at a time leave axes of length 1, as in (N, 1, features)."""
    is_vectors = array.ndim > 2 and sum(length > 1 for length in array.shape[1:]) == 1
    return array.reshape(len(array), -1) if is_vectors and array.size > 4 * len(array) else array


def _examples(values: Any, name: str) -> np.ndarray:
    array = as_rows(as_array(values, f"The array of {name} images"))
    if array.ndim != 2:
        return image_array(array, f"The array of {name} images")
    rows = vector_array(array, f"The array of {name} vectors")
    _refuse_lost_digits(array, rows, f"The array of {name} vectors")
    return rows


def image_array(images: Any, name: str) -> np.ndarray:
    """Returns the images as (N, H, W, 1, 3 or 4). A memory map stays on disk."""
    pixels = as_array(images, name)
    shape = pixels.shape
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 1, 3)
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3, 4) or not pixels.size:
        raise ExperimentError(
            f"{name} has shape {shape}. Give (N, H, W), (N, H, W, C) or (N, C, H, W), with 1, 3 or "
            "4 channels; or vectors as (N, features)."
        )
    if pixels.dtype.kind not in "biuf":
        raise ExperimentError(f"{name} must hold numbers, not {pixels.dtype}.")
    return pixels * np.uint8(255) if pixels.dtype == bool else pixels


def as_array(values: Any, name: str) -> np.ndarray:
    if scipy.sparse.issparse(values):
        return values.toarray()
    try:
        return np.asarray(values)
    except ValueError:
        raise ExperimentError(f"{name} has items of several shapes. Give them one.") from None


def _texts(values: np.ndarray) -> np.ndarray:
    return np.array([_text(item) for item in values.ravel().tolist()])


def _text(item: Any) -> str:
    if isinstance(item, bytes):  # As HDF5 and Python 2 hand over text.
        return item.decode(errors="backslashreplace")
    is_whole = isinstance(item, float | np.floating) and float(item).is_integer()
    return str(int(item) if is_whole else item)


def _is_missing(label: Any) -> bool:
    if isinstance(label, str | bytes):
        return not label.strip()
    return str(label) in ("None", "nan", "<NA>")


def from_arrays(
    train: Sequence[Any], test: Sequence[Any] | None, class_names: Sequence[Any] | None = None
) -> Dataset:
    """Each split is (images, labels). Labels are whole numbers or text, and only those in use
    become classes; `class_names` is indexed by the numbers."""
    splits = {"training": train} | ({} if test is None else {"test": test})
    columns = column_names(train[0])
    sources = []
    labels = []
    for name, (images, values) in splits.items():
        sources.append(_examples(in_order(images, columns), name))
        labels.append(_labels(values, len(sources[-1]), name))
    shapes = [source.shape[1:] for source in sources]
    if len(set(shapes)) > 1 and min(map(len, shapes)) == 1:
        raise ExperimentError(f"Training examples have shape {shapes[0]}, but tests {shapes[1]}.")
    classes, ranks = np.unique(np.concatenate(labels), return_inverse=True)
    if classes.dtype.kind == "i" and classes[0] == -1 and classes[1:].tolist() not in ([], [1]):
        raise ExperimentError(
            f"{(ranks == 0).sum():,} labels are -1, which often stands for no label. Leave those "
            "rows out; or, if -1 is a class, give the labels as text, with labels.astype(str)."
        )
    if class_names is not None:
        names = _texts(as_array(class_names, "class_names"))
        if classes.dtype.kind != "i" or classes[0] < 0 or classes[-1] >= len(names):
            raise ExperimentError(f"With {len(names)} class_names, labels must index them.")
        classes = names[classes]
    parts = np.split(ranks, [len(labels[0])])
    return Dataset(
        tuple(map(str, classes)),
        Split.of(sources[0], parts[0]),
        None if test is None else Split.of(sources[1], parts[1]),
        rows_repeat=sources[0].ndim == 2 and may_repeat(sources[0]),
        columns=columns,
    )


def _labels(values: Any, count: int, name: str) -> np.ndarray:
    labels = as_array(values, f"The array of {name} labels")
    if labels.shape not in ((count,), (count, 1)):
        raise ExperimentError(
            f"The {name} labels have shape {labels.shape}. Give one for each of the {count} "
            "images, not one-hot."
        )
    if labels.dtype.kind in "biu":
        return labels.ravel().astype(np.int64)
    # Beside text, NumPy would have turned a NaN into the word "nan".
    items = np.asarray(values, object).ravel()
    if missing := [row for row, item in enumerate(items) if _is_missing(item)]:
        raise ExperimentError(
            f"{len(missing)} of the {name} labels are missing, the first in row {missing[0]}. "
            "Give those rows a label, or leave them out."
        )
    if labels.dtype.kind != "f":
        return _texts(items)
    if not np.array_equal(labels, np.round(labels)) or not np.isfinite(labels).all():
        raise ExperimentError(f"The {name} labels must be whole numbers or text.")
    return labels.ravel().astype(np.int64)
