"""Edits the table of what a run has learned, so that it agrees with the data that it gets now."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cflat_jax.data.changes import Changes
from cflat_jax.data.dataset import Split
from cflat_jax.data.names import Spellings
from cflat_jax.data.table import Table

_NONE = -1
_SAME_TABLE = 0.9
"""Data that has this share of the known rows is their table, rather than a further one."""


class Rules(NamedTuple):
    forget: Collection[str] = ()
    sync: bool = False
    """Whether images that the data lacks are removed."""
    follows_sides: bool = False
    """Whether the data says which images are tests. Otherwise a known image keeps its side."""
    rows_repeat: bool = False
    """Whether two examples may be equal by chance, so that equal ones are no copies."""


class Edit(NamedTuple):
    changes: Changes
    table: Table
    """What remains. The images that are to train have no rows yet."""
    removed: Table
    is_dropped: np.ndarray
    """For each of the exemplars that there were."""
    trains: np.ndarray
    """For each image of the data, whether it is to be learned now."""
    tests: np.ndarray


def edited(
    table: Table, images: Split, names: Sequence[str], is_test: np.ndarray, rules: Rules
) -> Edit:
    """`names` are by label of the images, which have been read, and `is_test` is by image."""
    marks = images.fingerprints
    assert marks is not None
    spelled = [*map(Spellings(table.names).of, names)]
    found = np.array([spelled[label] for label in images.labels], object)
    table = table.completed_by(marks)
    renamed = {} if rules.rows_repeat else _renamed(table.trained, found, marks)
    table = dataclasses.replace(table, names=[n and renamed.get(n, n) for n in table.names])
    listed = np.array(table.row_names, object)

    rows = _paired(table, marks, found, is_test, rules)
    known = np.flatnonzero(rows != _NONE)
    moved = known[listed[rows[known]] != found[known]]
    is_absent = ~np.isin(np.arange(len(table)), rows)
    # Further copies of a relabelled image leave their class with it.
    is_removed = is_absent & (rules.sync | np.isin(table.fingerprints, marks[moved]))
    is_removed[rows[moved]] = True

    is_new = rows == _NONE
    trains, tests = _uses(table.where(~(is_removed & rules.follows_sides)), marks, is_test, rules)
    tests[known] = table.is_test[rows[known]]
    trains[known] = False
    trains[moved] = ~tests[moved]

    living = {*listed[~is_removed & ~table.is_test], *found[trains]}
    exposed = {*table.names} if rules.sync else {*table.trained.row_names}
    forgotten = sorted({*rules.forget, *filter(None, exposed - living)})
    is_removed |= np.isin(listed, forgotten)
    # Such a class may still have test images in the data, which must not bring it back.
    tests &= ~np.isin(found, forgotten)

    is_added = is_new & (trains | tests)
    is_known_class = np.isin(found, [*filter(None, table.names)])
    moves = collections.Counter(zip(listed[rows[moved]], found[moved], strict=True))
    is_gone = is_absent & ~is_removed & ~table.is_test & bool(len(images))
    changes = Changes(
        new_classes=_counts(found[(trains | tests) & ~is_known_class]),
        new_images=_counts(found[is_added & is_known_class]),
        renamed=renamed,
        relabelled=[(*move, count) for move, count in sorted(moves.items())],
        gone=_counts(listed[is_gone]),
        copies=0 if rules.rows_repeat else _copies(table, is_removed, marks, found, is_added),
        forgotten=forgotten,
        deleted=_counts(listed[is_absent & rules.sync]),
    )

    origins = table.origins.astype(object)
    origins[rows[known]] = images.origins[known]
    names_left = [None if name in forgotten else name for name in table.names]
    if any(table.domains):  # A class may have left one domain. New images bring new labels there.
        for label in np.setdiff1d(table.trained.labels, table.where(~is_removed).trained.labels):
            names_left[label] = None
            is_removed |= table.labels == label
    left = dataclasses.replace(table, origins=origins, names=names_left).where(~is_removed)
    is_dropped = _dropped_exemplars(table, left, rules.sync)
    left = dataclasses.replace(left, exemplars=table.exemplars.where(~is_dropped))
    return Edit(changes, left, table.where(is_removed), is_dropped, trains, tests)


def _paired(
    table: Table, marks: np.ndarray, names: np.ndarray, is_test: np.ndarray, rules: Rules
) -> np.ndarray:
    """Returns each image's row in the table, if it has one. No row stands for two images."""
    columns = {
        "image": (table.fingerprints.tolist(), marks.tolist()),
        "class": (table.row_names, names.tolist()),
        "side": (table.is_test.tolist(), is_test.tolist()),
    }
    # The closest pairs are made first. Those of the last kind have been relabelled.
    kinds: list[tuple[str, ...]] = [("image", "class", "side")]
    if not rules.follows_sides:
        kinds.append(("image", "class"))
    if not rules.rows_repeat:
        kinds.append(("image", "side") if rules.follows_sides else ("image",))

    rows = np.full(len(marks), _NONE)
    for kind in kinds:
        of_table, of_data = (zip(*(columns[n][at] for n in kind), strict=True) for at in (0, 1))
        _pair(rows, of_table, of_data)
    trained_again = (~table.is_test[rows[rows != _NONE]]).sum()
    if rules.rows_repeat and not rules.sync and trained_again < _SAME_TABLE * len(table.trained):
        rows[:] = _NONE
    return rows


def _pair(rows: np.ndarray, of_table: Iterable[Hashable], of_data: Iterable[Hashable]) -> None:
    """Gives each image without a row one that is free, and has the same key."""
    taken = set(rows.tolist())
    free = collections.defaultdict[Hashable, list[int]](list)
    for row, key in enumerate(of_table):
        if row not in taken:
            free[key].append(row)
    for image, key in enumerate(of_data):
        if rows[image] == _NONE and free.get(key):
            rows[image] = free[key].pop(0)


def _uses(
    table: Table, marks: np.ndarray, is_test: np.ndarray, rules: Rules
) -> tuple[np.ndarray, np.ndarray]:
    """Says which images would train and which would test. No copy crosses to the other side."""
    if rules.rows_repeat:
        return ~is_test, is_test.copy()
    is_held = is_test | (table.tested.holds(marks) & (not rules.follows_sides))
    return ~is_held, is_held & ~table.trained.holds(marks)


def _renamed(trained: Table, found: np.ndarray, marks: np.ndarray) -> dict[str, str]:
    """A class that the data lacks was renamed if a new class has over half of its images."""
    absent = {*trained.names} - {*found}
    unknown = {*found} - {*trained.names}
    listed = sorted(set(zip(trained.row_names, trained.fingerprints.tolist(), strict=True)))
    sizes = collections.Counter(name for name, _ in listed)
    new_homes = collections.defaultdict[int, list[str]](list)
    for name, mark in sorted(set(zip(found, marks.tolist(), strict=True))):
        if name in unknown:
            new_homes[mark].append(name)
    shared = collections.Counter(
        (old, new) for old, mark in listed if old in absent for new in new_homes[mark]
    )
    renamed: dict[str, str] = {}
    for (old, new), count in shared.most_common():
        if 2 * count > sizes[old] and old not in renamed and new not in renamed.values():
            renamed[old] = new
    return renamed


def _copies(
    table: Table, is_removed: np.ndarray, marks: np.ndarray, names: np.ndarray, is_added: np.ndarray
) -> int:
    left = table.where(~is_removed)
    homes = set(zip(left.fingerprints.tolist(), left.row_names, strict=True))
    pairs = zip(marks.tolist(), names, strict=True)
    again = itertools.compress(pairs, is_added & left.holds(marks))
    return sum(pair not in homes for pair in again)


def _dropped_exemplars(before: Table, left: Table, sync: bool) -> np.ndarray:
    """One that an older release stored smaller has no row, unless the data has shown which."""
    exemplars = before.exemplars
    marks = exemplars.fingerprints
    assert marks is not None
    trained = left.completed_by(marks).trained
    homes = set(zip(trained.fingerprints.tolist(), trained.labels.tolist(), strict=True))
    pairs = zip(marks.tolist(), exemplars.labels.tolist(), strict=True)
    has_row = np.array([pair in homes for pair in pairs], bool)
    is_forgotten = np.array([left.names[label] is None for label in exemplars.labels], bool)
    return ~has_row & (before.holds(marks) | sync | is_forgotten)


def _counts(names: np.ndarray) -> dict[str, int]:
    return dict(sorted(collections.Counter(names).items()))
