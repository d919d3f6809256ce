"""Continues a stream of tasks with data that has come later."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from cflat_jax.data.dataset import Split
from cflat_jax.data.editing import Edit
from cflat_jax.data.names import Spellings
from cflat_jax.data.stream import Task, TaskStream


def continued(
    edit: Edit,
    earlier_tasks: tuple[Task, ...],
    new: TaskStream,
    old_tests: Sequence[Split],
    task_sizes: Callable[[int], list[int]] | None,
) -> TaskStream:
    """All splits have been read, and `edit` is of both splits of `new` in a row.

    `task_sizes` shares out a number of new classes, which may be 0. It is None if tasks are
    domains. If no image is to train, no task is added.
    """
    known = edit.table
    exemplars = known.exemplars
    images = Split.join(new.train, new.test)
    names = [new.class_names[index] for index in new.classes]
    targets = known.labels_of(names, new.label_domains)
    trains = edit.trains.copy()
    if task_sizes:  # A new class cannot do without training, even if all its images were tests.
        is_untrained = (targets < 0)[images.labels] & ~np.isin(images.labels, images.labels[trains])
        trains |= is_untrained & edit.tests

    first = len(known.names)
    has_images = np.isin(np.arange(len(names)), images.labels[trains])
    # Each domain brings labels of its own, for known classes too.
    is_added = has_images & (targets < 0) if task_sizes else has_images
    added = int(is_added.sum())
    added_names = map(Spellings(known.names).of, itertools.compress(names, is_added))
    targets[is_added] = first + np.arange(added)
    domains: list[str] = []
    if task_sizes is None:
        counts = [int(is_added[task.start : task.stop].sum()) for task in new.tasks]
        sizes = [*filter(None, counts)]
        domains = [known.domains[task.start] for task in earlier_tasks]
        domains += itertools.compress(new.domains, counts)
    else:
        sizes = task_sizes(added) if trains.any() else []
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=first))
    tasks = [Task(number, *span) for number, span in enumerate(spans, len(earlier_tasks))]

    labels = targets[images.labels]
    train_rows = np.flatnonzero(trains)
    test_rows = np.flatnonzero(edit.tests & ~trains & (labels >= 0))
    train = images.subset(train_rows, labels[train_rows])
    test = images.subset(test_rows, labels[test_rows])
    label_names = [*known.names, *added_names]
    class_names = [name for name in dict.fromkeys(label_names) if name is not None]
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(class_names)}
    return dataclasses.replace(
        new,
        class_order=tuple(range(len(class_names))),
        class_names=tuple(class_names),
        tasks=(*earlier_tasks, *tasks),
        train=Split.join(exemplars, train),
        test=_merged([test, *old_tests], without=Split.empty() if new.rows_repeat else train),
        classes=np.array([numbers.get(name, -1) for name in label_names]),
        domains=tuple(domains),
        earlier_tasks=len(earlier_tasks),
        revisited=len(exemplars) + train.between(0, first),
        earlier_counts=dict(enumerate(np.bincount(known.trained.labels, minlength=first).tolist())),
    )


def _merged(parts: Sequence[Split], without: Split) -> Split:
    """Joins the parts, sorted by label.

    Later parts add only images that are neither there yet, nor in `without`.
    """
    merged = parts[0]
    for part in parts[1:]:
        is_there = part.is_among(merged) | part.is_among(without)
        merged = Split.join(merged, part.where(~is_there))
    order = np.argsort(merged.labels, kind="stable")
    return merged.subset(order, merged.labels[order])
