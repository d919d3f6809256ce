"""A table's columns go by name, where they have names: in a DataFrame, or in one of its rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cflat_jax.data.dataset import Dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.wording import some_of


def column_names(table: Any) -> tuple[str, ...]:
    """Returns nothing for an array, or for columns that are merely numbered."""
    is_row = getattr(table, "ndim", None) == 1
    names = list(getattr(table, "index" if is_row else "columns", ()))
    has_names = any(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return tuple(map(str, names)) if has_names else ()


def in_order(table: Any, wanted: Sequence[str]) -> Any:
    """Returns the wanted columns, if both sides have names."""
    names = column_names(table)
    if not (names and wanted):
        return table
    return np.asarray(table)[..., _places(names, wanted)]


def with_columns(dataset: Dataset, wanted: Sequence[str]) -> Dataset:
    if not (dataset.columns and wanted):
        return dataset
    places = _places(dataset.columns, wanted)
    train, test = (
        split and dataclasses.replace(split, source=np.asarray(split.source)[:, places])
        for split in (dataset.train, dataset.test)
    )
    assert train is not None
    return dataclasses.replace(dataset, train=train, test=test, columns=tuple(wanted))


def _places(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    places = {name: place for place, name in enumerate(names)}
    if missing := [name for name in wanted if name not in places]:
        raise ExperimentError(f"The table lacks the column(s) {some_of(missing)}. Add them.")
    return [places[name] for name in wanted]
