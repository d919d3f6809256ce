"""Exemplar memory: a few training images of each old class, chosen by herding."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.abilities import Forgets, KeepsImages, Phases
from cflat_jax.methods.core.classifier import Tuning, TuningOptions
from cflat_jax.options import Count
from cflat_jax.training.trainer import Trainer

_EPSILON = 1e-8


class MemoryOptions(TuningOptions):
    """The options of a method that trains the backbone and keeps exemplars."""

    memory: Count | None = None
    """The number of images to keep, which the classes so far share equally. Default: 20 times the
    number of classes, for images up to 64 px."""
    memory_per_class: Count | None = None
    """The number of images to keep of each class, instead of a total. Default: 20, for images above
    64 px."""

    def quota(self, seen_classes: int) -> int:
        return self.memory_per_class or (self.memory or 0) // seen_classes


def _normalise(features: np.ndarray) -> np.ndarray:
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + _EPSILON)


def herd(features: np.ndarray, count: int) -> np.ndarray:
    """Picks rows one by one, so that each prefix's mean is as near as it can be to the class's."""
    vectors = _normalise(features.astype(np.float64))
    target = vectors.mean(0)
    total = np.zeros(vectors.shape[1])
    squared_norms = np.square(vectors).sum(1)
    picked: list[int] = []
    for size in range(1, min(count, len(vectors)) + 1):
        # size²·‖target − (v + total)/size‖², less a term that is the same for every v.
        distances = squared_norms - 2 * vectors @ (size * target - total)
        distances[picked] = np.inf
        picked.append(int(distances.argmin()))
        total += vectors[picked[-1]]
    return np.array(picked)


class Memory(NamedTuple):
    """The exemplars, which are the training images that a method keeps of each class."""

    exemplars: np.ndarray
    """Their indices among the training images, class by class in the order of picking."""
    class_means: np.ndarray
    """The normalised mean of each class's normalised exemplar features, as (classes, features)."""

    @classmethod
    def empty(cls, num_classes: int, feature_size: int) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((num_classes, feature_size), np.float32))

    def with_new_images(self, trainer: Trainer) -> np.ndarray:
        """Returns the indices of the task's images and of the exemplars together."""
        return np.concatenate([trainer.new_indices, self.exemplars])

    def rebuild(
        self, trainer: Trainer, options: MemoryOptions, features_of: Callable[[Batch], jax.Array]
    ) -> Self:
        """Herds the classes with new images, trims the others, and measures all means anew."""
        task = trainer.task
        quota = options.quota(trainer.task.stop)
        indices = self.with_new_images(trainer)
        features = trainer.map(features_of, indices)
        labels = trainer.labels[indices]
        means = np.zeros((len(self.class_means), features.shape[1]), np.float32)
        kept = []
        brought = set(trainer.labels[trainer.new_indices])
        for label in range(task.stop):
            rows = np.flatnonzero(labels == label)
            if not len(rows):  # It is forgotten, or all its exemplars were relabelled.
                continue
            rows = rows[herd(features[rows], quota)] if label in brought else rows[:quota]
            means[label] = _normalise(_normalise(features[rows]).mean(0))
            kept.append(indices[rows])
        return type(self)(np.concatenate(kept), means)

    def nearness(self, features: jax.Array) -> jax.Array:
        """Ranks classes like the Euclidean distance from the normalised features to their means."""
        return _nearness(features, self.class_means)


class WithMemory(Tuning, KeepsImages, Forgets):
    """A method whose state has a `Memory` called `memory`."""

    options_type: ClassVar[type[MemoryOptions]] = MemoryOptions
    learns_later = "any classes"

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        kept = np.minimum(counts[: task.start], self.options.quota(task.start or 1))
        return [(int(kept.sum() + counts[task.start : task.stop].sum()), None)]

    def kept_images(self, state: Any) -> np.ndarray:
        return state.memory.exemplars

    def without_images(self, state: Any, is_dropped: np.ndarray) -> Any:
        exemplars = state.memory.exemplars[~is_dropped]
        return state._replace(memory=state.memory._replace(exemplars=exemplars))

    def forget(self, state: Any, labels: Sequence[int]) -> Any:
        means = np.array(state.memory.class_means)
        means[labels] = 0
        return state._replace(memory=state.memory._replace(class_means=means))

    def grown(self, state: Any, fresh: Any) -> Any:
        state = super().grown(state, fresh)
        places = np.arange(len(state.memory.exemplars))
        return state._replace(memory=state.memory._replace(exemplars=places))


@jax.jit
def _nearness(features: jax.Array, means: jax.Array) -> jax.Array:
    features = features / (jnp.linalg.norm(features, axis=-1, keepdims=True) + _EPSILON)
    return 2 * features @ means.T - jnp.square(means).sum(1)
