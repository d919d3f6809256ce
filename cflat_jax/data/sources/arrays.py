"""Images that are already arrays: from Python, or from an .npz file."""

import zipfile
from collections.abc import Mapping, Sequence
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
            "4 channels."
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
    """Bytes are what HDF5 and Python 2 hand over for text."""
    items = values.ravel().tolist()
    return np.array(
        [v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in items]
    )


def from_arrays(
    train: Sequence[Any], test: Sequence[Any] | None, class_names: Sequence[Any] | None = None
) -> Dataset:
    """Each split is (images, labels). Labels are whole numbers or text, and only those in use
    become classes; `class_names` is indexed by the numbers."""
    splits = {"training": train} | ({} if test is None else {"test": test})
    sources = []
    labels = []
    for name, (images, values) in splits.items():
        sources.append(image_array(images, f"The array of {name} images"))
        labels.append(_labels(values, len(sources[-1]), name))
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
    if labels.dtype.kind not in "biuf":
        return _texts(labels)
    if not np.array_equal(labels, np.round(labels)) or not np.isfinite(labels).all():
        raise ExperimentError(f"The {name} labels must be whole numbers or text.")
    return labels.ravel().astype(np.int64)


def _is_split(part: Any) -> bool:
    """Two labels are a pair too, but not of arrays."""
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    return is_pair and not np.isscalar(part[1]) and hasattr(part[1], "__len__")


def load_arrays(data: Mapping[str, Any] | Sequence[Any], name: str = "data") -> Dataset:
    """Takes a mapping with the keys above, `(images, labels)`, or such a pair for each split."""
    if not isinstance(data, Mapping):
        if len(data) == 2:
            return from_arrays(*data) if all(map(_is_split, data)) else from_arrays(data, None)
        raise ExperimentError("data must be (images, labels), or such a pair for each split.")
    arrays = {str(key).lower(): value for key, value in data.items()}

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
            f"{name} needs the arrays x_train, y_train, x_test and y_test, or images and labels."
        )
    return from_arrays(train, pair(_TEST_KEYS), arrays.get("class_names"))


def load_npz(file: Path) -> Dataset:
    with reading_file(file, "Save arrays of numbers or text with numpy.savez."):
        with zipfile.ZipFile(file) as archive:
            limits.check_expansion(file, sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as content:
            arrays = {key: content[key] for key in content if key.lower() in _KEYS}
    return load_arrays(arrays, str(file))
