"""Continues a stream of tasks with data that has come later."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cflat_jax.data.dataset import Split
from cflat_jax.data.stream import Task, TaskStream, split_into_tasks
from cflat_jax.errors import ExperimentError


class Known(NamedTuple):
    """What a run has learned. The lists are by label."""

    tasks: tuple[Task, ...]
    names: list[str]
    domains: list[str]
    """Empty text, unless tasks are domains."""
    trained: list[list[int]]
    """Fingerprints of images."""
    tested: list[list[int]]

    def spelling(self, name: str) -> str:
        """As in a tree of folders, letter case does not matter unless it has to."""
        alike = {known for known in self.names if known.casefold() == name.casefold()}
        return alike.pop() if len(alike) == 1 else name

    def label(self, name: str, domain: str) -> int:
        """Returns the latest label for that class and domain, or -1."""
        keys = {key: label for label, key in enumerate(zip(self.names, self.domains, strict=True))}
        return keys.get((self.spelling(name), domain), -1)

    def among(self, side: list[list[int]], split: Split, names: Sequence[str]) -> np.ndarray:
        """Says which images are on that side, under their class in any domain.

        `names` are by label.
        """
        assert split.fingerprints is not None
        met = {
            (name, mark)
            for name, of_label in zip(self.names, side, strict=False)
            for mark in of_label
        }
        spelled = [self.spelling(name) for name in names]
        pairs = zip(split.labels.tolist(), split.fingerprints.tolist(), strict=True)
        return np.array([(spelled[label], mark) in met for label, mark in pairs], bool)


def continued(
    known: Known,
    new: TaskStream,
    exemplars: Split,
    old_tests: Sequence[Split],
    protocol: tuple[int, int | tuple[int, ...]] | None,
) -> TaskStream:
    """All splits have been read. `protocol` is the base classes and increment; None for domains.

    An image that the run has trained on is left out, and one that it was tested on stays a test.
    """
    names = [known.spelling(new.class_names[index]) for index in new.classes]
    images = Split.join(new.train, new.test)
    is_fresh = ~known.among(known.trained, images, names)
    is_test = known.among(known.tested, images, names) | (np.arange(len(images)) >= len(new.train))
    trains = is_fresh & ~is_test
    if not trains.any():
        raise ExperimentError("The run has met every training image of --data. Give new ones.")

    first = len(known.names)
    targets = np.array([known.label(*key) for key in zip(names, new.label_domains, strict=True)])
    # Each domain brings labels of its own, for known classes too.
    is_added = targets < 0 if protocol else np.isin(np.arange(len(names)), images.labels[trains])
    added = int(is_added.sum())
    targets[is_added] = first + np.arange(added)
    if protocol:
        sizes = [t.stop - t.start for t in split_into_tasks(added, *protocol)] if added else [0]
        domains: list[str] = []
    else:
        counts = [int(is_added[task.start : task.stop].sum()) for task in new.tasks]
        sizes = [*filter(None, counts)]
        domains = [*itertools.compress(new.domains, counts)]
        domains = [known.domains[task.start] for task in known.tasks] + domains
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=first))
    tasks = [Task(number, *span) for number, span in enumerate(spans, len(known.tasks))]

    labels = targets[images.labels]
    train_rows = np.flatnonzero(trains & (labels >= 0))
    test_rows = np.flatnonzero(is_fresh & is_test & (labels >= 0))
    train = images.subset(train_rows, labels[train_rows])
    test = images.subset(test_rows, labels[test_rows])
    label_names = [*known.names, *itertools.compress(names, is_added)]
    class_names = {name: number for number, name in enumerate(dict.fromkeys(label_names))}
    return dataclasses.replace(
        new,
        class_order=tuple(class_names.values()),
        class_names=tuple(class_names),
        tasks=(*known.tasks, *tasks),
        train=Split.join(exemplars, train),
        test=_merged([test, *old_tests], without=train),
        classes=np.array([class_names[name] for name in label_names]),
        domains=tuple(domains),
        earlier_tasks=len(known.tasks),
        revisited=len(exemplars) + train.between(0, first),
        earlier_counts=dict(enumerate(map(len, known.trained))),
    )


def _merged(parts: Sequence[Split], without: Split) -> Split:
    """Joins the parts, sorted by label.

    Later parts add only images that are neither there yet, nor in `without`.
    """

    def keys(split: Split) -> np.ndarray:
        assert split.fingerprints is not None
        return split.labels.astype(np.int64) << 32 | split.fingerprints

    merged = parts[0]
    for part in parts[1:]:
        rows = np.flatnonzero(~np.isin(keys(part), np.concatenate([keys(merged), keys(without)])))
        merged = Split.join(merged, part.subset(rows, part.labels[rows]))
    order = np.argsort(merged.labels, kind="stable")
    return merged.subset(order, merged.labels[order])
