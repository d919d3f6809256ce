"""Finds what has changed between all that a run has learned and the data that it gets now."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cflat_jax.data.dataset import Split
from cflat_jax.data.fingerprints import Register
from cflat_jax.data.names import Spellings
from cflat_jax.data.stream import Task, Withdrawn
from cflat_jax.errors import counted, some_of


class Known(NamedTuple):
    """What a run has learned. The lists are by label."""

    tasks: tuple[Task, ...]
    names: list[str | None]
    """None for a class that it has forgotten."""
    domains: list[str]
    """Empty text, unless tasks are domains."""
    trained: list[list[int]]
    """Fingerprints of images."""
    tested: list[list[int]]

    def labels_of(self, names: Sequence[str], domains: Sequence[str]) -> np.ndarray:
        """Returns the latest label of each class in its domain, or -1."""
        spellings = Spellings(self.names)
        keys = {key: label for label, key in enumerate(zip(self.names, self.domains, strict=True))}
        wanted = zip(map(spellings.of, names), domains, strict=True)
        return np.array([keys.get(key, -1) for key in wanted], int)

    def without(self, names: Collection[str]) -> "Known":
        """Forgets these classes. Their labels stay, since the method's state has rows for them."""

        def cleared(side: list[list[int]]) -> list[list[int]]:
            return [[] if self.names[label] in names else marks for label, marks in enumerate(side)]

        return self._replace(
            names=[None if name in names else name for name in self.names],
            trained=cleared(self.trained),
            tested=cleared(self.tested),
        )


@dataclasses.dataclass(frozen=True)
class Changes:
    """What `learn` found in its data, or what `forget` removed. The numbers count images."""

    new_classes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The classes that the run did not know."""
    new_images: dict[str, int] = dataclasses.field(default_factory=dict)
    """The new images of classes that it knew."""
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The new name for each old name that has changed."""
    relabelled: list[tuple[str, str, int]] = dataclasses.field(default_factory=list)
    """The former class, the present one, and how many images have moved."""
    gone: dict[str, int] = dataclasses.field(default_factory=dict)
    """The images that the run trained on and the data lacks. They stay learned."""
    copies: int = 0
    """The images that are still in their known class, and now in another too. They are left out."""
    forgotten: list[str] = dataclasses.field(default_factory=list)
    """The names of the classes that were removed."""
    still_in_weights: list[str] = dataclasses.field(default_factory=list)
    """Those forgotten classes on which the weights were trained."""

    @property
    def is_empty(self) -> bool:
        changes = self.new_classes, self.new_images, self.renamed, self.relabelled, self.forgotten
        return not any(changes)

    def lines(self) -> list[str]:
        """Describes the changes, with a line for each kind."""
        kinds = {
            "New classes: {}.": _counted(self.new_classes),
            "New images of known classes: {}.": _counted(self.new_images),
            "Renamed: {}.": [f"{old} to {new}" for old, new in self.renamed.items()],
            "Relabelled: {}.": [f"{n:,} from {old} to {new}" for old, new, n in self.relabelled],
            "Gone from the data, but still learned: {}.": _counted(self.gone),
            "Forgotten: {}.": self.forgotten,
        }
        lines = [line.format(some_of(items, 12)) for line, items in kinds.items() if items]
        if self.copies:
            copies = counted(self.copies, "known image")
            lines.append(f"Left out: {copies} copied to a second class.")
        return lines


def _counted(counts: Mapping[str, int]) -> list[str]:
    return [f"{name} ({count:,})" for name, count in counts.items()]


class Use(enum.IntEnum):
    NONE = 0
    TRAINING = 1
    TEST = 2


class Survey(NamedTuple):
    changes: Changes
    known: Known
    """As it is to be: renamed, and without the relabelled images and the emptied classes."""
    uses: np.ndarray
    """The `Use` of each image."""
    withdrawn: Withdrawn


def survey(known: Known, images: Split, names: Sequence[str], is_test: np.ndarray) -> Survey:
    """`names` are by label of the images, which have been read, and `is_test` is by image.

    An image that the run has met keeps its side: it never trains after it was a test, nor the
    other way round. It is relabelled if it is in none of its known classes any more.
    """
    assert images.fingerprints is not None
    spellings = Spellings(known.names)
    spelled = [spellings.of(name) for name in names]
    found = [spelled[label] for label in images.labels]
    marks = images.fingerprints.tolist()
    renamed = _renamed(known, found, marks)
    known = known._replace(names=[name and renamed.get(name, name) for name in known.names])

    trained = Register(known.trained)
    tested = Register(known.tested)
    present = set(zip(found, marks, strict=True))
    uses = np.where(is_test, Use.TEST, Use.TRAINING)
    new = collections.Counter[str]()
    moves = collections.Counter[tuple[str, str]]()
    moved: dict[int, int] = {}
    copies = 0
    for row, (name, mark) in enumerate(zip(found, marks, strict=True)):
        was_trained = bool(trained.labels(mark))
        homes = [str(known.names[label]) for label in trained.labels(mark) or tested.labels(mark)]
        if not homes:
            new[name] += 1
        elif name in homes:
            uses[row] = Use.NONE if was_trained else Use.TEST
        elif any((home, mark) in present for home in homes):
            uses[row] = Use.NONE
            copies += 1
        else:
            uses[row] = Use.TRAINING if was_trained else Use.TEST
            moves[homes[0], name] += 1
            moved.setdefault(mark, row)

    left = known._replace(
        trained=_without(known.trained, {trained.entry(mark) for mark in moved}),
        tested=_without(known.tested, {tested.entry(mark) for mark in moved}),
    )
    refilled = set(itertools.compress(found, uses == Use.TRAINING))
    emptied = sorted(_with_images(known) - _with_images(left) - refilled)
    # An emptied class may still have test images in the data, which must not bring it back.
    uses[np.isin(found, emptied)] = Use.NONE
    left = left.without(emptied)
    pairs = [(row, label) for mark, row in moved.items() for label in trained.labels(mark)]
    pairs = [(row, label) for row, label in pairs if left.names[label] is not None]
    changes = Changes(
        new_classes=_new_classes(known, found, uses),
        new_images={name: count for name, count in sorted(new.items()) if name in known.names},
        renamed=renamed,
        relabelled=[(*move, count) for move, count in sorted(moves.items())],
        gone=_gone(left, {trained.entry(mark) for mark in marks}) if marks else {},
        copies=copies,
        forgotten=emptied,
    )
    return Survey(changes, left, uses, Withdrawn(*np.array(pairs, int).reshape(-1, 2).T))


def _renamed(known: Known, found: Sequence[str], marks: Sequence[int]) -> dict[str, str]:
    """A class that the data lacks was renamed if a new class has over half of its images."""
    trained = Register(known.trained)
    sizes = collections.Counter[str | None]()
    for name, of_label in zip(known.names, known.trained, strict=False):
        sizes[name] += len(set(of_label))
    absent = {*known.names} - {*found}
    unknown = {*found} - {*known.names}
    shared = collections.Counter[tuple[str, str]]()
    for name, mark in sorted(set(zip(found, marks, strict=True))):
        if name in unknown:
            homes = {known.names[label] for label in trained.labels(mark)}
            shared.update((str(home), name) for home in sorted(homes & absent, key=str))
    renamed: dict[str, str] = {}
    for (old, new), count in shared.most_common():
        if 2 * count > sizes[old] and old not in renamed and new not in renamed.values():
            renamed[old] = new
    return renamed


def _without(side: list[list[int]], entries: set[int]) -> list[list[int]]:
    return [[mark for mark in of_label if mark not in entries] for of_label in side]


def _with_images(known: Known) -> set[str]:
    return {str(name) for name, marks in zip(known.names, known.trained, strict=False) if marks}


def _new_classes(known: Known, found: Sequence[str], uses: np.ndarray) -> dict[str, int]:
    counts = collections.Counter(itertools.compress(found, uses != Use.NONE))
    return {name: count for name, count in sorted(counts.items()) if name not in known.names}


def _gone(known: Known, present: set[int]) -> dict[str, int]:
    gone = collections.Counter[str]()
    for name, marks in zip(known.names, known.trained, strict=False):
        gone[str(name)] += sum(mark not in present for mark in marks)
    return dict(sorted((+gone).items()))
