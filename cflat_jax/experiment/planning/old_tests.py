"""Finds test images of an earlier run's classes, so that later tasks can measure forgetting."""

import collections

import numpy as np

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.sources import SourceOptions, open_dataset
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError, OutOfMemory
from cflat_jax.experiment.planning.earlier import Earlier


def old_tests(earlier: Earlier, known: Table, per_class: int | None) -> list[Split]:
    """Looks in --old-data, and in each of the run's data sets that is still there."""
    found = []
    for source in earlier.sources:
        is_given = source is earlier.given_source
        try:
            dataset = open_dataset(source, earlier.progress, by_domain=any(known.domains))
            dataset = earlier.run.manifest.fitting(dataset)
            tests = _tests_in(dataset, source, earlier, known)
            found.append(tests.where(_firsts(tests.labels, per_class)))
        except (ExperimentError, OSError) as error:
            if is_given or isinstance(error, OutOfMemory):
                raise
        if is_given and not len(found[-1]):
            raise ExperimentError("--old-data has no test image of a known class.")
    return found


def _tests_in(dataset: Dataset, source: SourceOptions, earlier: Earlier, known: Table) -> Split:
    """Takes the test split. Without one, or if the run kept away from it: what it was tested on."""
    in_test_split = bool(dataset.test) and not earlier.run.manifest.config.get("validation")
    takes_any = in_test_split or source is earlier.given_source
    if not (takes_any or known.is_test.any()):
        return Split.empty()
    unread = dataset.test if dataset.test and in_test_split else dataset.train
    (split,) = earlier.read([unread], source).splits
    assert split.fingerprints is not None
    by_name = _labels_by_name(known, dataset, in_test_split)
    labels = by_name.copy() if takes_any else np.full(len(split), -1)
    tested = known.tested.completed_by(split.fingerprints)
    homes = collections.defaultdict[int, list[int]](list)
    for mark, label in zip(tested.fingerprints.tolist(), tested.labels.tolist(), strict=True):
        homes[mark].append(label)
    is_content_telling = not earlier.run.manifest.rows_repeat
    for row, mark in enumerate(split.fingerprints.tolist()):
        if by_name[row] in homes[mark]:
            labels[row] = by_name[row]
        elif homes[mark] and is_content_telling:  # The folder may be from before a relabelling.
            labels[row] = homes[mark][-1]
    was_trained = earlier.table.trained.holds(split.fingerprints)
    rows = np.flatnonzero((labels >= 0) & ~(was_trained & (is_content_telling or not takes_any)))
    return split.subset(rows, labels[rows])


def _labels_by_name(known: Table, dataset: Dataset, is_test: bool) -> np.ndarray:
    """Returns the run's label for each image of a split, or -1 if it has none."""
    split = dataset.test if is_test else dataset.train
    assert split is not None
    if dataset.domains and any(known.domains):
        domain_names = dataset.domains.names
        domains = dataset.domains.test if is_test else dataset.domains.train
    else:
        domain_names = (known.domains[0] if len(set(known.domains)) == 1 else "",)
        domains = np.zeros(len(split), int)
    names = dataset.class_names
    table = [known.labels_of(names, [domain] * len(names)) for domain in domain_names]
    return np.array(table)[domains, split.labels]


def _firsts(labels: np.ndarray, per_class: int | None) -> np.ndarray:
    is_first = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        is_first[np.flatnonzero(labels == label)[:per_class]] = True
    return is_first
