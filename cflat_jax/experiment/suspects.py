"""Finds the images that may be wrong: those whose label is in doubt, and those filed twice."""

import collections
from typing import Any

import jax
import numpy as np

from cflat_jax.data.dataset import place_of
from cflat_jax.data.table import Table
from cflat_jax.experiment.calibration import HeldOut, calibrated, probabilities
from cflat_jax.methods import Method
from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.near_copies import scenes_of
from cflat_jax.methods.probe import Probe
from cflat_jax.options import Options
from cflat_jax.storage.results import Suspect

_ODDS = 5
"""A label is in doubt if another class is this many times as probable."""
_LEAST_IMAGES = 5
"""A smaller class knows too little of itself to doubt an image."""


def doubles_in(table: Table) -> list[Suspect]:
    """Lists each further copy of an image, beginning with those in another class."""
    names = table.row_names
    rows_of = collections.defaultdict[int, list[int]](list)
    for row, mark in enumerate(table.fingerprints.tolist()):
        rows_of[mark].append(row)
    doubles = [
        Suspect(
            path=place_of(table.origins[row]),
            filed_as=names[row],
            other_path=place_of(table.origins[first]),
            other_class=names[first],
            fingerprint=mark,
        )
        for mark, (first, *further) in rows_of.items()
        for row in further
    ]
    return sorted(doubles, key=lambda double: double.filed_as == double.other_class)


def findings(method: Method, bank: Bank, table: Table) -> dict[str, Any]:
    """Returns the results' fields about single images, if the bank has any."""
    if not len(bank.labels):
        return {}
    scenes = scenes_of(bank)
    separate = len(set(zip(scenes.tolist(), bank.labels.tolist(), strict=True)))
    doubts = _doubts(Probe(method.backbone, method.tasks, Options()), bank, scenes, table)
    return {"near_copies": len(scenes) - separate, "doubts": doubts}


def _doubts(probe: Probe, bank: Bank, scenes: np.ndarray, table: Table) -> list[Suspect]:
    """A probe judges each image without having seen it, whatever the run's method is."""
    trained = table.trained
    keys = zip(trained.fingerprints.tolist(), trained.labels.tolist(), strict=True)
    origins = dict(zip(keys, trained.origins, strict=True))
    # With domains, a class has a label in each.
    names, classes = np.unique([table.names[label] for label in bank.labels], return_inverse=True)
    by_class = bank._replace(labels=classes)

    like = probe.tuned(by_class, probe.blank(jax.random.key(0)))
    folds = list(probe.by_fold(by_class, like, scenes, np.arange(len(classes))))
    if not folds:
        return []
    rows = np.concatenate([rows for rows, _ in folds])
    scores = np.concatenate([found.classifier[:, : len(names)] for _, found in folds])
    truth = classes[rows]
    calibration = calibrated(HeldOut.of(scores, truth))
    if calibration is None:
        return []
    chances = probabilities(scores, calibration)
    own = chances[np.arange(len(rows)), truth]
    # Among many classes, a right label often loses to a similar one, but seldom to chance.
    is_doubted = (chances.max(1) > _ODDS * own) & (own < 1 / len(names))
    is_doubted &= np.bincount(classes)[truth] >= _LEAST_IMAGES

    def suspect(at: int) -> Suspect:
        mark = int(bank.fingerprints[rows[at]])
        return Suspect(
            path=place_of(origins.get((mark, int(bank.labels[rows[at]])))),
            filed_as=str(names[truth[at]]),
            other_class=str(names[chances[at].argmax()]),
            probability=round(float(chances[at].max()), 4),
            fingerprint=mark,
        )

    return [suspect(at) for at in np.argsort(own, kind="stable") if is_doubted[at]]
