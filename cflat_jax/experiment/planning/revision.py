"""What has to be taken back of an earlier run: relabelled images and forgotten classes."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cflat_jax.data.changes import Changes, Survey
from cflat_jax.data.dataset import Split
from cflat_jax.data.fingerprints import fingerprint
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.storage.learned import Learned, as_kept


class Revision(NamedTuple):
    changes: Changes
    learned: Learned
    """What remains."""
    is_dropped: np.ndarray
    """For each of the earlier run's exemplars."""
    forgotten_labels: list[int]


def revised(earlier: Earlier, survey: Survey, images: Split) -> Revision:
    """`images` are those of the survey."""
    run = earlier.run
    pairs = enumerate(zip(earlier.known.names, survey.known.names, strict=True))
    forgotten = {label: old for label, (old, new) in pairs if old is not None and new is None}
    traces = [name for n, name in forgotten.items() if not run.method.forgets_exactly(run.state, n)]
    changes = dataclasses.replace(
        survey.changes,
        forgotten=list(dict.fromkeys(forgotten.values())),
        still_in_weights=list(dict.fromkeys(traces)),
    )

    exemplars = earlier.learned.exemplars
    assert exemplars.fingerprints is not None
    is_dropped = np.isin(exemplars.labels, list(forgotten))
    for row in np.unique(survey.withdrawn.indices) if exemplars else ():
        image = images.image(row)
        forms = image, as_kept(image, run.manifest.pipeline.shape)
        is_dropped |= np.isin(exemplars.fingerprints, [fingerprint(form) for form in forms])
    learned = Learned(exemplars.where(~is_dropped), survey.known.trained, survey.known.tested)
    return Revision(changes, learned, is_dropped, list(forgotten))
