"""Images or vectors that are already arrays: from Python, or from an .npz file."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from cflat_jax.data import limits
from cflat_jax.data.dataset import Dataset, Domains, Split
from cflat_jax.data.fingerprints import may_repeat
from cflat_jax.data.sources.columns import column_names, in_order
from cflat_jax.errors import ExperimentError, reading_file

# The names of images and of labels, as Keras and MedMNIST write them.
_TRAIN_KEYS = [("x_train", "y_train"), ("train_images", "train_labels")]
_TEST_KEYS = [
    pair
    for split in ("test", "val")
    for pair in [(f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]
]
_UNSPLIT_KEYS = [("images", "labels"), ("x", "y")]
_REMEDY = "Save arrays of numbers or text with NumPy."
EMBEDDINGS_FORMAT = 1
_HEADER_BYTES = 128
_ROUNDING = 1e-13
_LOST_SHARE = 0.05
_OTHER_WORDS = ("embeddings", "features", "vectors")
"""Each can stand for "images" in a key."""


def _usual_key(key: object) -> str:
    words = str(key).lower().split("_")
    return "_".join("images" if word in _OTHER_WORDS else word for word in words)


def vector_array(vectors: Any, name: str) -> np.ndarray:
    """Returns the vectors as float32 (N, features)."""
    given = _array(vectors, name)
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
    array = as_rows(_array(values, f"The array of {name} images"))
    if array.ndim != 2:
        return image_array(array, f"The array of {name} images")
    rows = vector_array(array, f"The array of {name} vectors")
    _refuse_lost_digits(array, rows, f"The array of {name} vectors")
    return rows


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
        names = _texts(_array(class_names, "class_names"))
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
    labels = _array(values, f"The array of {name} labels")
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


def _is_split(part: Any) -> bool:
    """Two labels are a pair too, but not of arrays."""
    is_pair = isinstance(part, tuple | list) and len(part) == 2
    return is_pair and not np.isscalar(part[1]) and hasattr(part[1], "__len__")


def _by_usual_keys(data: Mapping[str, Any]) -> dict[str, str]:
    """Returns the data's own keys. Where there are images and embeddings too, the images count."""
    # Of several keys for the same, the last counts. An array of objects may hold mere file names.
    ranked = sorted(
        data, key=lambda key: (not _holds_objects(data, key), _usual_key(key) == str(key).lower())
    )
    return {_usual_key(key): key for key in ranked}


def load_arrays(data: Mapping[str, Any] | Sequence[Any], name: str = "data") -> Dataset:
    """Takes a mapping with the keys above, `(images, labels)`, or such a pair for each split."""
    if not isinstance(data, Mapping):
        if len(data) == 2:
            return from_arrays(*data) if all(map(_is_split, data)) else from_arrays(data, None)
        raise ExperimentError("data must be (images, labels), or such a pair for each split.")
    keys = _by_usual_keys(data)

    def array(usual_key: str) -> Any:
        if usual_key not in keys:
            return None
        key = keys[usual_key]
        values = _stored(data, key, name)
        says_vectors = usual_key != str(key).lower()
        if says_vectors and (shape := as_rows(_array(values, key)).shape)[2:]:
            raise ExperimentError(
                f"{key} has shape {shape}. Give one vector for each example, such as the mean of "
                "its tokens."
            )
        return values

    def pair(candidates: list[tuple[str, str]]) -> list[Any] | None:
        for wanted in candidates:
            if missing := [key for key in wanted if key not in keys]:
                if len(missing) == 1:
                    raise ExperimentError(f"{name} lacks the array {missing[0]}. Add it.")
            else:
                return [array(key) for key in wanted]
        return None

    train = pair(_TRAIN_KEYS + _UNSPLIT_KEYS)
    if train is None:
        raise ExperimentError(
            f"{name} needs the arrays x_train, y_train, x_test and y_test; or labels, with images "
            "or embeddings."
        )
    dataset = from_arrays(train, pair(_TEST_KEYS), array("class_names"))
    return (
        _as_embedded(dataset, array) if "network" in keys and "format_version" in keys else dataset
    )


def _as_embedded(dataset: Dataset, array: Callable[[str], Any]) -> Dataset:
    """Adds what `embed` has kept of the images: their paths and their domains."""
    if array("format_version") > EMBEDDINGS_FORMAT:
        raise ExperimentError("These embeddings have a newer format. Upgrade cflat_jax.")
    splits: dict[str, Any] = {"train": dataset.train, "test": dataset.test}
    for side, split in splits.items():
        if (paths := array(f"{side}_paths")) is not None:
            splits[side] = Split.of(split.source, split.labels, paths.tolist())
    domains = None
    if array("train_domains") is not None:
        sides = array("train_domains"), array("test_domains") if dataset.test else np.zeros(0, str)
        names = tuple(dict.fromkeys(sides[0].tolist()))
        domains = Domains(names, *(np.array([*map(names.index, side)], int) for side in sides))
    return dataclasses.replace(dataset, **splits, domains=domains)


def _stored(data: Mapping[str, Any], key: str, name: str) -> Any:
    """Only the arrays that are needed are read from a file, so any others may be of any kind."""
    if _holds_objects(data, key):
        raise ExperimentError(
            f"The array {key} of {name} holds Python objects, which cannot be read safely. Save "
            "text with .astype(str), numbers with .astype(float), and a sparse matrix with "
            ".toarray()."
        )
    with reading_file(name, _REMEDY):
        return data[key]


def _holds_objects(data: Mapping[str, Any], key: str) -> bool:
    archive = data.zip if isinstance(data, np.lib.npyio.NpzFile) else None
    if archive is None or f"{key}.npy" not in archive.namelist():
        return False
    with archive.open(f"{key}.npy") as member:
        return b"'descr': '|O'" in member.read(_HEADER_BYTES)


@contextlib.contextmanager
def _opened_npz(file: Path) -> Iterator[Mapping[str, Any]]:
    with reading_file(file, _REMEDY):
        with zipfile.ZipFile(file) as archive:
            limits.check_expansion(file, sum(member.file_size for member in archive.infolist()))
        with np.load(file, allow_pickle=False) as content:
            yield content


def load_npz(file: Path) -> Dataset:
    with _opened_npz(file) as content:
        return load_arrays(content, str(file))


def unlabelled_rows(file: Path) -> np.ndarray:
    """Reads the vectors or images of an .npy file, or of an .npz file with one such array."""
    if file.suffix.lower() == ".npy":
        with reading_file(file, _REMEDY):
            return np.lib.format.open_memmap(file, "r")
    with _opened_npz(file) as content:
        arrays = {key: content[key] for key in content if not _holds_objects(content, key)}
    names = [name for name, array in arrays.items() if array.ndim > 1 and array.shape[1:] != (1,)]
    if len(names) != 1:
        found = f"the arrays {', '.join(names)}" if names else "no array"
        raise ExperimentError(f"{file} has {found} of vectors or images. Save a single one.")
    return arrays[names[0]]
