"""What a continual-learning method of your own is made of. docs/extending.md has an example."""

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.methods.core.losses import cross_entropy
from cflat_jax.models.backbones import features_of, train_features
from cflat_jax.options import Options
from cflat_jax.training.step import Objective
from cflat_jax.training.trainer import Trainer

__all__ = [
    "Batch",
    "Method",
    "Objective",
    "Options",
    "Scores",
    "Task",
    "Trainer",
    "cross_entropy",
    "features_of",
    "train_features",
]
