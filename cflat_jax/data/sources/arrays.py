"""Images or vectors that are already arrays: from Python, or from an .npz file."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cflat_jax.data import limits
from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.errors import ExperimentError, reading_file

# The names of images and of labels, as Keras and MedMNIST write them.
_TRAIN_KEYS = [("x_train", "y_train"), ("train_images", "train_labels")]
_TEST_KEYS = [
    pair
    for split in ("test", "val")
    for pair in [(f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]
]
_UNSPLIT_KEYS = [("images", "labels"), ("x", "y")]
_KEYS = {key for pair in _TRAIN_KEYS + _TEST_KEYS + _UNSPLIT_KEYS for key in pair} | {"class_names"}
_REMEDY = "Save arrays of numbers or text with NumPy."
_OTHER_WORDS = ("embeddings", "features", "vectors")
"""Each can stand for "images" in a key."""


def _usual_key(key: object) -> str:
    words = str(key).lower().split("_")
    return "_".join("images" if word in _OTHER_WORDS else word for word in words)


def vector_array(vectors: Any, name: str) -> np.ndarray:
    """Returns the vectors as float32 (N, features)."""
    rows = _array(vectors, name)
    if not rows.size:
        raise ExperimentError(f"{name} has shape {rows.shape}, so it is empty.")
    try:
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32, copy=False)
    except (TypeError, ValueError):
        raise ExperimentError(f"{name} must hold numbers, not {rows.dtype}.") from None
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise ExperimentError(
            f"{name} has {rows[row, column]} in row {row}, column {column}. Fill in missing values."
        )
    return rows


def _examples(values: Any, name: str) -> np.ndarray:
    array = _array(values, f"The array of {name} images")
    if array.ndim == 2:
        return vector_array(array, f"The array of {name} vectors")
    return image_array(array, f"The array of {name} images")


def image_array(images: Any, name: str) -> np.ndarray:
    """Returns the images as (N, H, W, 1, 3 or 4). A memory map stays on disk."""
    pixels = _array(images, name)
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


def _array(values: Any, name: str) -> np.ndarray:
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
    sources = []
    labels = []
    for name, (images, values) in splits.items():
        sources.append(_examples(images, name))
        labels.append(_labels(values, len(sources[-1]), name))
    shapes = [source.shape[1:] for source in sources]
    if len(set(shapes)) > 1 and min(map(len, shapes)) == 1:
        raise ExperimentError(f"Training examples have shape {shapes[0]}, but tests {shapes[1]}.")
    classes, ranks = np.unique(np.concatenate(labels), return_inverse=True)
    if class_names is not None:
        names = _texts(_array(class_names, "class_names"))
        if classes.dtype.kind != "i" or classes[0] < 0 or classes[-1] >= len(names):
            raise ExperimentError(f"With {len(names)} class_names, labels must index them.")
        classes = names[classes]
    parts = np.split(ranks, [len(labels[0])])
    return Dataset(
        tuple(map(str, classes)),
        Split.of(sources[0], parts[0]),
        None if test is None else Split.of(sources[1], parts[1]),
    )


def _labels(values: Any, count: int, name: str) -> np.ndarray:
    labels = _array(values, f"The array of {name} labels")
    if labels.shape not in ((count,), (count, 1)):
        raise ExperimentError(
            f"The {name} labels have shape {labels.shape}. Give one for each of the {count} "
            "images, not one-hot."
        )
    # Beside text, NumPy would have turned a NaN into the word "nan".
    items = np.asarray(values, object).ravel()
    if missing := [row for row, item in enumerate(items) if _is_missing(item)]:
        raise ExperimentError(
            f"{len(missing)} of the {name} labels are missing, the first in row {missing[0]}. "
            "Give those rows a label, or leave them out."
        )
    if labels.dtype.kind not in "biuf":
        return _texts(items)
    if not np.array_equal(labels, np.round(labels)) or not np.isfinite(labels).all():
        raise ExperimentError(f"The {name} labels must be whole numbers or text.")
    return labels.ravel().astype(np.int64)


def _is_split(part: Any) -> bool:
    """Two labels are a pair too, but not of arrays."""
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    return is_pair and not np.isscalar(part[1]) and hasattr(part[1], "__len__")


def _by_usual_keys(data: Mapping[str, Any]) -> dict[str, Any]:
    """Where there are images and their embeddings too, the images count."""
    renamed = {_usual_key(key): value for key, value in data.items()}
    return renamed | {str(key).lower(): value for key, value in data.items()}


def load_arrays(data: Mapping[str, Any] | Sequence[Any], name: str = "data") -> Dataset:
    """Takes a mapping with the keys above, `(images, labels)`, or such a pair for each split."""
    if not isinstance(data, Mapping):
        if len(data) == 2:
            return from_arrays(*data) if all(map(_is_split, data)) else from_arrays(data, None)
        raise ExperimentError("data must be (images, labels), or such a pair for each split.")
    arrays = _by_usual_keys(data)

    def pair(candidates: list[tuple[str, str]]) -> list[Any] | None:
        for keys in candidates:
            if missing := [key for key in keys if key not in arrays]:
                if len(missing) == 1:
                    raise ExperimentError(f"{name} lacks the array {missing[0]}. Add it.")
            else:
                return [arrays[key] for key in keys]
        return None

    train = pair(_TRAIN_KEYS + _UNSPLIT_KEYS)
    if train is None:
        raise ExperimentError(
            f"{name} needs the arrays x_train, y_train, x_test and y_test; or labels, with images "
            "or embeddings."
        )
    return from_arrays(train, pair(_TEST_KEYS), arrays.get("class_names"))


def load_npz(file: Path) -> Dataset:
    return load_arrays(_read_npz(file, lambda key: _usual_key(key) in _KEYS), str(file))


def unlabelled_rows(file: Path) -> np.ndarray:
    """Reads the vectors or images of an .npy file, or of an .npz file with one such array."""
    if file.suffix.lower() == ".npy":
        with reading_file(file, _REMEDY):
            return np.lib.format.open_memmap(file, "r")
    arrays = _read_npz(file, lambda key: True)
    names = [name for name, array in arrays.items() if array.ndim > 1 and array.shape[1:] != (1,)]
    if len(names) != 1:
        found = f"the arrays {', '.join(names)}" if names else "no array"
        raise ExperimentError(f"{file} has {found} of vectors or images. Save a single one.")
    return arrays[names[0]]


def _read_npz(file: Path, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    with reading_file(file, _REMEDY):
        with zipfile.ZipFile(file) as archive:
            limits.check_expansion(file, sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as content:
            return {key: content[key] for key in content if is_wanted(key)}
