"""Class means of features."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.training.trainer import Trainer


def new_class_means(trainer: Trainer, features_of: Callable[[Batch], Any]) -> np.ndarray:
    """The mean raw feature of each of the task's classes, over its training images' test views.

    Features (B, F) give (classes, F). A list of them gives a leading axis.
    """
    task, sums = trainer.task, np.zeros(())
    members = np.eye(task.stop - task.start)
    # Batch by batch, since a domain can have over a hundred thousand images.
    for indices, features in trainer.each(features_of, trainer.new_indices):
        sums = sums + members[:, trainer.labels[indices] - task.start] @ np.asarray(
            features, np.float64
        )
    counts = np.bincount(trainer.labels[trainer.new_indices] - task.start)
    return (sums / counts[:, None]).astype(np.float32)
