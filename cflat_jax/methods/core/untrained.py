"""What the methods share whose classifier is computed from a frozen backbone's features."""

from typing import Any, ClassVar

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.abilities import (
    Forgets,
    HasParts,
    LearnsLater,
    LearnsOnline,
    Online,
    Phases,
    Trains,
)
from cflat_jax.methods.core.base import UNTOUCHED, Method, State
from cflat_jax.models.backbones import features_of


class Untrained(Method[State], Trains, LearnsLater, LearnsOnline, Forgets[State], HasParts[State]):
    """A method that trains nothing. Its state has the backbone's variables as `backbone`."""

    wants_pretrained = True
    learns_later = "any classes"
    learns_online: ClassVar[Online] = "without tasks"

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        return []

    def forgets_exactly(self, state: State, label: int) -> bool:
        return True

    def represent(self, state: Any, batch: Batch) -> jax.Array:
        return features_of(self.backbone, state.backbone, batch.images)

    def untouched(self, state: State, batch: Batch) -> jax.Array:
        return self.once(UNTOUCHED, lambda: self.represent(state, batch))
