"""Labelled images, whatever their source."""

import dataclasses
from typing import NamedTuple, Protocol, Self

import numpy as np


class ImageSource(Protocol):
    """Random access to uint8 RGB images (H, W, 3). An array (N, H, W, 3) is one."""

    def __getitem__(self, index: int, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Split:
    source: ImageSource
    rows: np.ndarray
    """Each example's index in `source`, so that a subset copies no image."""
    labels: np.ndarray
    sizes: np.ndarray | None = None
    """(N, 2): heights and widths, known once all images have been read."""

    @classmethod
    def of(cls, source: ImageSource, labels: np.ndarray) -> Self:
        return cls(source, np.arange(len(labels)), np.asarray(labels, np.int32))

    @classmethod
    def join(cls, *splits: "Split") -> Self:
        return cls.of(_Joined(splits), np.concatenate([split.labels for split in splits]))

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, index: int) -> np.ndarray:
        return self.source[int(self.rows[index])]

    def subset(self, indices: np.ndarray, labels: np.ndarray) -> Self:
        return type(self)(self.source, self.rows[indices], np.asarray(labels, np.int32))

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """Splits each class of two or more at random, leaving it an image on each side."""
        # The legacy generator's stream is the one that NumPy promises never to change.
        rng, is_held = np.random.RandomState(seed), np.zeros(len(self), bool)
        for label in np.unique(self.labels):
            members = rng.permutation(self.between(label, label + 1))
            is_held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
        kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        return self.subset(kept, self.labels[kept]), self.subset(held, self.labels[held])

    def between(self, start: int, stop: int) -> np.ndarray:
        """Indices of the examples whose label is in [start, stop)."""
        return np.flatnonzero((start <= self.labels) & (self.labels < stop))


@dataclasses.dataclass(frozen=True)
class _Joined:
    splits: tuple[Split, ...]

    def __getitem__(self, index: int) -> np.ndarray:
        for split in self.splits[:-1]:
            if index < len(split):
                return split.image(index)
            index -= len(split)
        return self.splits[-1].image(index)


class Domains(NamedTuple):
    names: tuple[str, ...]
    train: np.ndarray
    """Each training example's domain, as an index into `names`."""
    test: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    class_names: tuple[str, ...]
    """Indexed by label."""
    train: Split
    test: Split | None
    domains: Domains | None = None
    was_split: bool = False
    """Whether we held the test images out ourselves."""

    def typical_size(self) -> int:
        """The median shorter side, over a few training images spread across the classes."""
        sample = np.unique(np.linspace(0, len(self.train) - 1, 15).astype(int))
        sides = sorted(min(self.train.image(index).shape[:2]) for index in sample)
        return sides[len(sides) // 2]
