"""What a run has learned: one table, which `learn` and `forget` edit.

A method that trains nothing holds the features of the table's training rows, and is fitted to them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from cflat_jax.data.dataset import Split
from cflat_jax.data.fingerprints import crc_of
from cflat_jax.data.names import Spellings
from cflat_jax.data.stream import TaskStream

COLUMNS = ("fingerprints", "labels", "is_test", "origins")


@dataclasses.dataclass(frozen=True)
class Table:
    """It has a row for each image that the run has trained or tested on."""

    fingerprints: np.ndarray
    labels: np.ndarray
    is_test: np.ndarray
    origins: np.ndarray
    """Where each image was last found, as in a `Split`."""
    exemplars: Split
    """The pixels of those that the method rehearses, with the fingerprints of their rows."""
    names: Sequence[str | None] = ()
    """Each label's class, or None if it is forgotten."""
    domains: Sequence[str] = ()
    """Each label's domain, which is empty text unless tasks are domains."""

    @classmethod
    def empty(cls) -> Self:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing.astype(bool), nothing.astype(object), Split.empty())

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def trained(self) -> Self:
        return self.where(~self.is_test)

    @property
    def tested(self) -> Self:
        return self.where(self.is_test)

    @property
    def row_names(self) -> list[str]:
        return [str(self.names[label]) for label in self.labels]

    def where(self, is_kept: np.ndarray) -> Self:
        return dataclasses.replace(self, **{name: getattr(self, name)[is_kept] for name in COLUMNS})

    def holds(self, fingerprints: np.ndarray) -> np.ndarray:
        """Says which of these images it has, under any label."""
        return np.isin(fingerprints, self.completed_by(fingerprints).fingerprints)

    def completed_by(self, fingerprints: np.ndarray) -> Self:
        """Gives their whole fingerprints to those rows that a run has listed by a CRC-32 alone."""
        whole = {crc_of(mark): mark for mark in fingerprints.tolist()}
        marks = [whole.get(mark, mark) for mark in self.fingerprints.tolist()]
        return dataclasses.replace(self, fingerprints=np.array(marks, np.int64))

    def labels_of(self, names: Sequence[str], domains: Sequence[str]) -> np.ndarray:
        """Returns the latest label of each class in its domain, or -1."""
        spellings = Spellings(self.names)
        keys = {key: label for label, key in enumerate(zip(self.names, self.domains, strict=True))}
        wanted = zip(map(spellings.of, names), domains, strict=True)
        return np.array([keys.get(key, -1) for key in wanted], int)

    def after(self, stream: TaskStream, kept: np.ndarray) -> Self:
        """Adds a stream that has been read, and takes its training images `kept` as exemplars."""
        # The training split begins with the exemplars so far, which have their rows already.
        train = stream.train.where(np.arange(len(stream.train)) >= len(self.exemplars))
        test = stream.test
        assert test.fingerprints is not None
        before = self.completed_by(test.fingerprints)
        before = before.where(~(before.is_test & np.isin(before.fingerprints, test.fingerprints)))
        columns = {
            name: np.concatenate([getattr(part, name) for part in (before, train, test)])
            for name in ("fingerprints", "labels", "origins")
        }
        sides = before.is_test, np.zeros(len(train), bool), np.ones(len(test), bool)
        return type(self)(
            **columns,
            is_test=np.concatenate(sides),
            exemplars=stream.train.subset(kept, stream.train.labels[kept]),
            names=stream.label_names,
            domains=stream.label_domains,
        )
