"""Finds test images of an earlier run's classes, so that later tasks can measure forgetting."""

import numpy as np

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.later import Known
from cflat_jax.data.sources import SourceOptions, open_dataset
from cflat_jax.errors import ExperimentError, OutOfMemory
from cflat_jax.experiment.planning.earlier import Earlier


def old_tests(earlier: Earlier, per_class: int | None) -> list[Split]:
    """Looks in --old-data, and in each of the run's data sets that is still there."""
    by_domain = any(earlier.known.domains)
    found = []
    for source in earlier.sources:
        is_given = source is earlier.given_source
        try:
            dataset = open_dataset(source, earlier.progress, by_domain)
            found.append(_tests_in(dataset, source, earlier, per_class))
        except (ExperimentError, OSError) as error:
            if is_given or isinstance(error, OutOfMemory):
                raise
        if is_given and not len(found[-1]):
            raise ExperimentError("--old-data has no test image of a known class.")
    return found


def _tests_in(
    dataset: Dataset, source: SourceOptions, earlier: Earlier, per_class: int | None
) -> Split:
    known = earlier.known
    if dataset.test is not None and not earlier.run.manifest.config.get("validation"):
        labels = _known_labels(known, dataset, is_test=True)
        rows = _firsts(labels, labels >= 0, per_class)
        return earlier.read([dataset.test.subset(rows, labels[rows])], source).splits[0]

    # Without a test split, or where the run kept away from it: what was not trained on.
    is_given = source is earlier.given_source
    if not (known.trained or is_given):
        return Split.empty()
    labels = _known_labels(known, dataset, is_test=False)
    rows = _firsts(labels, labels >= 0, None)
    (split,) = earlier.read([dataset.train.subset(rows, labels[rows])], source).splits
    usable = ~known.among(known.trained, split, known.names)
    if not is_given:
        usable &= known.among(known.tested, split, known.names)
    rows = _firsts(split.labels, usable, per_class)
    return split.subset(rows, split.labels[rows])


def _known_labels(known: Known, dataset: Dataset, is_test: bool) -> np.ndarray:
    """Returns the run's label for each image of a split, or -1 if it has none."""
    split = dataset.test if is_test else dataset.train
    assert split is not None
    if dataset.domains and any(known.domains):
        domain_names = dataset.domains.names
        domains = dataset.domains.test if is_test else dataset.domains.train
    else:
        domain_names = (known.domains[0] if len(set(known.domains)) == 1 else "",)
        domains = np.zeros(len(split), int)
    table = [[known.label(name, domain) for name in dataset.class_names] for domain in domain_names]
    return np.array(table)[domains, split.labels]


def _firsts(labels: np.ndarray, usable: np.ndarray, per_class: int | None) -> np.ndarray:
    groups = (np.flatnonzero(usable & (labels == label)) for label in np.unique(labels))
    return np.concatenate([np.zeros(0, int), *(rows[:per_class] for rows in groups)])
