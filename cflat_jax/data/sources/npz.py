"""Finds the arrays of a data set: in an .npz file, in a mapping with its keys, or in pairs."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cflat_jax.data import limits
from cflat_jax.data.dataset import Dataset, Domains, Split
from cflat_jax.data.sources.arrays import as_array, as_rows, from_arrays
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
_OTHER_WORDS = ("embeddings", "features", "vectors")
"""Each can stand for "images" in a key."""


def _usual_key(key: object) -> str:
    words = str(key).lower().split("_")
    return "_".join("images" if word in _OTHER_WORDS else word for word in words)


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
        if says_vectors and (shape := as_rows(as_array(values, key)).shape)[2:]:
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
