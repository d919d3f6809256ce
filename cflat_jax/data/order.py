"""The order in which classes are learned: drawn, sorted, or as the user names them."""

import collections
import os
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from cflat_jax.data.names import Spellings
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.options import split_commas
from cflat_jax.paths import readable, user_path

SORTED = "sorted"


def _names(value: Any) -> Any:
    """A file is read here, so that a run records its names rather than its path."""
    if isinstance(value, str) and value.lower() == SORTED:
        return SORTED
    if isinstance(value, str | os.PathLike):
        is_list = "," in str(value) and not _is_file(value)
        value = split_commas(readable(str(value))) if is_list else _read(value)
    return (
        [unicodedata.normalize("NFC", str(name)) for name in value] if np.iterable(value) else value
    )


def _is_file(value: Any) -> bool:
    return os.path.isfile(user_path(value))  # noqa: PTH113  A long list is no error here.


def _read(path: Any) -> list[str]:
    try:
        lines = user_path(path).read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"it should be sorted, names with commas, or a UTF-8 file ({reason_for(error)})"
        ) from None
    lines = [line.strip() for line in lines if line.strip()]
    return split_commas(lines[0]) if len(lines) == 1 else lines


ClassOrder = Annotated[tuple[str, ...] | Literal["sorted"], pydantic.BeforeValidator(_names)]


def class_order(num_classes: int, seed: int) -> np.ndarray:
    # The literature's orders come from NumPy's legacy generator; `default_rng` gives others.
    return np.random.RandomState(seed).permutation(num_classes)


def ordered_labels(names: Sequence[str], wanted: Sequence[str] | None, seed: int) -> np.ndarray:
    """Returns the labels of the classes that are `wanted`, or of all if that names none."""
    if wanted is None:
        return class_order(len(names), seed)
    if wanted == SORTED:
        return np.arange(len(names))
    labels = {name: label for label, name in enumerate(names)}
    spellings = Spellings(names)
    wanted = [spellings.existing(name, "--class-order", "the data") for name in wanted]
    for name, count in collections.Counter(wanted).items():
        if count > 1:
            raise ExperimentError(f"--class-order names {name!r} more than once.")
    return np.array([labels[name] for name in wanted], int)
