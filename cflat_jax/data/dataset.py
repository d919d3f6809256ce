"""Labelled images, whatever their source. Vectors pass for images of the shape (features,)."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from cflat_jax.data.images.files import ImageFiles
from cflat_jax.data.images.pixels import Scale
from cflat_jax.data.names import key, plain
from cflat_jax.errors import ExperimentError
from cflat_jax.paths import printable
from cflat_jax.wording import some_of

_READ_FACTS = ("sizes", "fingerprints")


class ImageSource(Protocol):
    """Random access to images as they are stored: (H, W, 1, 3 or 4). An array of them is one."""

    def __getitem__(self, index: int, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Split:
    source: ImageSource
    rows: np.ndarray
    """Each example's index in `source`, so that a subset copies no image."""
    labels: np.ndarray
    origins: np.ndarray
    """Where the user finds each example: the path of its file, or else the number of its row."""
    sizes: np.ndarray | None = None
    """(N, 2): heights and widths. Reading all images settles them, and the next two."""
    scale: Scale = dataclasses.field(default_factory=Scale)
    fingerprints: np.ndarray | None = None
    """Of each image's scaled pixels."""

    @classmethod
    def of(cls, source: ImageSource, labels: np.ndarray, origins: Any = None) -> Self:
        rows = np.arange(len(labels))
        origins = rows if origins is None else np.asarray(origins, object)
        return cls(source, rows, np.asarray(labels, np.int32), origins)

    @classmethod
    def empty(cls) -> Self:
        """Returns a split without images, which counts as read."""
        nothing = cls.of(np.zeros((0, 1, 1, 3), np.uint8), np.zeros(0))
        return dataclasses.replace(
            nothing, sizes=np.zeros((0, 2), int), fingerprints=np.zeros(0, np.int64)
        )

    @classmethod
    def join(cls, *splits: "Split") -> Self:
        """If they have been read, each keeps its own scale."""
        labels = np.concatenate([split.labels for split in splits])
        origins = np.concatenate([split.origins for split in splits])
        if splits[0].sizes is None:
            return cls.of(_Joined(splits, cls.values), labels, origins)
        facts: Any = {
            n: np.concatenate([getattr(split, n) for split in splits]) for n in _READ_FACTS
        }
        return dataclasses.replace(cls.of(_Joined(splits, cls.image), labels, origins), **facts)

    def __len__(self) -> int:
        return len(self.labels)

    def values(self, index: int) -> np.ndarray:
        return self.source[int(self.rows[index])]

    def image(self, index: int) -> np.ndarray:
        """Returns the image as uint8 (H, W, 3), or the vector as it is."""
        values = self.values(index)
        return values if values.ndim == 1 else self.scale.rgb(values)

    def subset(self, indices: np.ndarray, labels: np.ndarray) -> Self:
        facts = {} if self.sizes is None else {n: getattr(self, n)[indices] for n in _READ_FACTS}
        facts |= {"rows": self.rows[indices], "origins": self.origins[indices]}
        return dataclasses.replace(self, labels=np.asarray(labels, np.int32), **facts)

    def where(self, is_kept: np.ndarray) -> Self:
        return self.subset(np.flatnonzero(is_kept), self.labels[is_kept])

    def is_among(self, other: "Split") -> np.ndarray:
        """Says which images `other` has too, under any label. Both have been read."""
        assert self.fingerprints is not None and other.fingerprints is not None
        return np.isin(self.fingerprints, other.fingerprints)

    def between(self, start: int, stop: int) -> np.ndarray:
        """Returns indices of the examples whose label is in [start, stop)."""
        return np.flatnonzero((start <= self.labels) & (self.labels < stop))


@dataclasses.dataclass(frozen=True)
class _Joined:
    splits: tuple[Split, ...]
    take: Callable[[Any, int], np.ndarray]

    def __getitem__(self, index: int) -> np.ndarray:
        for split in self.splits[:-1]:
            if index < len(split):
                return self.take(split, index)
            index -= len(split)
        return self.take(self.splits[-1], index)


def place_of(origin: str | int | None) -> str:
    """Says where the user finds an example. An older run may not know."""
    if origin is None:
        return "an image that was learned earlier"
    return printable(origin) if isinstance(origin, str) else f"row {origin}"


def hold_out(groups: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices kept and held. Each group of two or more has some on either side,
    unless the fraction is 0."""
    # The legacy generator's stream is the one that NumPy promises never to change.
    rng = np.random.RandomState(seed)
    is_held = np.zeros(len(groups), bool)
    for group in np.unique(groups) if fraction else ():
        members = rng.permutation(np.flatnonzero(groups == group))
        is_held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


class Example(NamedTuple):
    path: str
    label: Any
    """A class's name or number."""
    is_test: bool
    domain: str = ""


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
    notes: tuple[str, ...] = ()
    """What the user should know of how it was read."""
    is_published: bool = False
    """Whether it is a benchmark, whose protocol and split stay as the literature has them."""
    rows_repeat: bool = False
    """Whether it is a table whose rows may be equal by chance, so that equal ones are no copies."""
    columns: tuple[str, ...] = ()
    """The names of a table's columns, if it came with any."""

    @classmethod
    def of_files(cls, examples: Sequence[Example], notes: Sequence[str] = ()) -> Self:
        """Classes are numbered in the order of their labels, and domains as they first occur."""
        labels = {
            label: n for n, label in enumerate(sorted({example.label for example in examples}))
        }
        domains = {name: n for n, name in enumerate(dict.fromkeys(e.domain for e in examples))}
        sides = [[e for e in examples if e.is_test == is_test] for is_test in (False, True)]

        def split_of(side: list[Example]) -> Split:
            paths = [example.path for example in side]
            whole_paths = [str(Path(path).absolute()) for path in paths]
            numbers = np.array([labels[example.label] for example in side])
            return Split.of(ImageFiles(paths), numbers, whole_paths)

        train, test = map(split_of, sides)
        members = (np.array([domains[e.domain] for e in side], int) for side in sides)
        named = Domains(tuple(domains), *members) if any(domains) else None
        return cls(tuple(map(str, labels)), train, test or None, named, notes=tuple(notes))

    @classmethod
    def empty(cls) -> Self:
        return cls((), Split.empty(), Split.empty())

    @property
    def vector_size(self) -> int | None:
        """None for images."""
        shape = self.train.values(0).shape if self.train else ()
        return shape[0] if len(shape) == 1 else None

    def with_plain_names(self) -> Self:
        """Makes one class of all the spellings of a name, and calls it by the most common one."""
        counts = np.bincount(self.train.labels, minlength=len(self.class_names))
        alike: dict[str, list[str]] = {}
        for label in np.argsort(-counts, kind="stable"):
            alike.setdefault(key(self.class_names[label]), []).append(self.class_names[label])
        spelled = [plain(alike[key(name)][0]) for name in self.class_names]
        if tuple(spelled) == self.class_names and len(alike) == len(spelled):
            return self
        was_sorted = list(self.class_names) == sorted(self.class_names)
        names = sorted(set(spelled)) if was_sorted else list(dict.fromkeys(spelled))
        labels = np.array([names.index(name) for name in spelled], np.int32)
        train, test = (
            split and dataclasses.replace(split, labels=labels[split.labels])
            for split in (self.train, self.test)
        )
        assert train is not None
        merged = [" and ".join(map(repr, group)) for group in alike.values() if len(group) > 1]
        note = f"one class each, unless you give --exact-names: {some_of(merged)}"
        notes = (*self.notes, note) if merged else self.notes
        return dataclasses.replace(
            self, class_names=tuple(names), train=train, test=test, notes=notes
        )

    def held_out(self, fraction: float, seed: int) -> Self:
        """Adds a test split, taken from each class of each domain."""
        train = self.train
        domains = self.domains
        groups = train.labels + (len(self.class_names) * domains.train if domains else 0)
        sides = hold_out(groups, fraction, seed)
        train, test = (train.subset(side, train.labels[side]) for side in sides)
        domains = domains and Domains(domains.names, *(domains.train[side] for side in sides))
        return dataclasses.replace(self, train=train, test=test, domains=domains, was_split=True)

    def where(self, in_train: np.ndarray, in_test: np.ndarray) -> Self:
        """Keeps some images of each split, and the classes that still have any."""
        sides = self.train.where(in_train), (self.test or Split.empty()).where(in_test)
        used = np.union1d(*(split.labels for split in sides))
        train, test = (
            dataclasses.replace(split, labels=np.searchsorted(used, split.labels).astype(np.int32))
            for split in sides
        )
        domains = self.domains
        domains = domains and Domains(domains.names, domains.train[in_train], domains.test[in_test])
        names = tuple(self.class_names[label] for label in used)
        return dataclasses.replace(
            self, class_names=names, train=train, test=test or None, domains=domains
        )

    def as_one_domain(self, name: str) -> Self:
        members = (np.zeros(len(split or ()), int) for split in (self.train, self.test))
        return dataclasses.replace(self, domains=Domains((name,), *members))

    def typical_size(self) -> int:
        """Returns the median shorter side, over a few training images spread across the classes."""
        if not self.train or self.vector_size:
            return 0
        sample = np.unique(np.linspace(0, len(self.train) - 1, 15).astype(int))
        sides = []
        for index in sample:
            with contextlib.suppress(ExperimentError):  # Reading all images names the bad ones.
                sides.append(min(self.train.values(index).shape[:2]))
        return sorted(sides)[len(sides) // 2] if sides else 0
