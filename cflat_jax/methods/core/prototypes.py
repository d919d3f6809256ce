"""Class means of features, and heads that start from them."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.models.heads import LinearHead, normalise
from cflat_jax.options import Options
from cflat_jax.training.trainer import Trainer

_LOGIT_PER_COSINE = 16.0


class HeadOptions(Options):
    head_init: Literal["random", "means"] = "random"
    """Whether a new class's weights start at random, or as the mean of its features. Default: means
    for pretrained weights under --defaults gentle, and otherwise random."""


def class_means(
    trainer: Trainer, features_of: Callable[[Batch], Any], indices: np.ndarray | None = None
) -> np.ndarray:
    """Returns the mean feature of each class among `indices`, which default to the task's images.

    The images are not augmented, and the features are not normalised. Features of the shape (B, F)
    give (classes, F), by label. A list of them gives a further leading axis.
    """
    indices = trainer.new_indices if indices is None else indices
    classes, counts = np.unique(trainer.labels[indices], return_counts=True)
    sums = np.zeros(())
    # Batch by batch, since a domain can have over a hundred thousand images.
    for rows, features in trainer.each(features_of, indices):
        sums = sums + (classes[:, None] == trainer.labels[rows]) @ np.asarray(features, np.float64)
    return (sums / counts[:, None]).astype(np.float32)


def imprinted(
    head: LinearHead, trainer: Trainer, features_of: Callable[[Batch], Any], indices: np.ndarray
) -> LinearHead:
    """The classes among `indices` start as SimpleCIL's do: ranked by cosine to their means."""
    if not len(indices):
        return head
    means = class_means(trainer, features_of, indices)
    rows = np.unique(trainer.labels[indices])
    scale = _LOGIT_PER_COSINE / max(np.linalg.norm(means, axis=1).mean(), 1e-12)
    weight = head.weight.at[rows].set(scale * normalise(jnp.asarray(means)))
    return LinearHead(weight, head.bias.at[rows].set(0))
