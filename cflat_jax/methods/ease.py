"""EASE (Zhou et al., CVPR 2024): adapters for each task, and prototypes in each task's subspace."""

import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.adapter_tuning import (
    AdapterObjective,
    AdapterOptions,
    adapted_features,
    tune_adapters,
)
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.frozen_vit import ViTMethod
from cflat_jax.methods.core.prototypes import class_means
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import cosines
from cflat_jax.options import NonNegative
from cflat_jax.training.trainer import Trainer


class EaseOptions(AdapterOptions):
    other_subspaces: NonNegative = 0.1
    """How much the features from other tasks' adapters count in a class's score."""
    untouched_subspace: NonNegative = 0.0
    """How much the pretrained network's own features count in a class's score."""


class State(NamedTuple):
    backbone: Variables
    adapters: tuple[Adapters, ...]
    prototypes: jax.Array
    """(tasks, classes, features): each class in each task's subspace."""
    untouched: jax.Array | None = None
    """(classes, features): each class without adapters, if that subspace has any weight."""


def synthesise(prototypes: np.ndarray, seen: Sequence[Task]) -> None:
    """Fills in old classes' prototypes in later subspaces, where their images are gone.

    Each is a mix of the classes that were measured there, by similarity in its own subspace.
    """
    for task in seen:
        for later in seen[task.number + 1 :]:
            old = slice(task.start, task.stop)
            measured = slice(later.start, seen[-1].stop)
            home = prototypes[task.number]
            home = home / np.maximum(np.linalg.norm(home, axis=1, keepdims=True), 1e-12)
            weights = scipy.special.softmax(home[old] @ home[measured].T, axis=1)
            prototypes[later.number, old] = weights @ prototypes[later.number, measured]


class Ease(ViTMethod[State]):
    options_type = EaseOptions
    objective_type = AdapterObjective
    recipe: ClassVar = {"epochs": 20, "lr": 0.025, "batch_size": 48, "weight_decay": 0.0005}
    learns_later = "new classes"
    fixed_options = ("untouched_subspace",)

    def check(self) -> None:
        super().check()
        if not self.options.adapter_size:
            raise ExperimentError(
                "ease learns nothing but adapters. Choose --adapter-size 1 or more."
            )

    def init(self, variables: Variables, key: jax.Array) -> State:
        shape = len(self.tasks), self.num_classes, self.backbone.width
        untouched = jnp.zeros(shape[1:], jnp.float32) if self.options.untouched_subspace else None
        return State(variables, (), jnp.zeros(shape, jnp.float32), untouched)

    def layout(self, first_state: State, tasks_done: int) -> State:
        return first_state._replace(adapters=(Adapters.placeholder(),) * tasks_done)

    def _features(self, state: State, batch: Batch) -> list[jax.Array]:
        """Returns the features in the subspace of each task so far.

        They form a list, since a stack would change its shape.
        """
        network = functools.partial(adapted_features, self.backbone, state.backbone)
        return [
            self.once(number, functools.partial(network, adapters, batch.images))
            for number, adapters in enumerate(state.adapters)
        ]

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        task = trainer.task
        size = self.options.adapter_size
        adapters = tune_adapters(
            self.backbone, state.backbone, size, self.num_classes, trainer, key, self.objective
        )
        state = state._replace(adapters=(*state.adapters, adapters))
        means = class_means(trainer, lambda batch: self._features(state, batch))
        prototypes = np.array(state.prototypes)
        prototypes[: task.number + 1, task.start : task.stop] = means
        synthesise(prototypes, self.tasks[: task.number + 1])
        if state.untouched is not None:
            means = class_means(trainer, lambda batch: self.untouched(state, batch))
            state = state._replace(untouched=state.untouched.at[task.start : task.stop].set(means))
        return state._replace(prototypes=jnp.asarray(prototypes))

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        weights = np.full(
            state.prototypes.shape[:2],
            self.options.other_subspaces / max(task.number, 1),
            np.float32,
        )
        for earlier in self.tasks:
            weights[earlier.number, earlier.start : earlier.stop] = 1
        subspaces = self._features(state, batch)
        scores = jnp.zeros((subspaces[0].shape[0], self.num_classes), jnp.float32)
        for number, features in enumerate(subspaces):
            scores = _with_subspace(scores, features, state.prototypes, weights, number)
        if state.untouched is not None:
            plain = cosines(self.untouched(state, batch), state.untouched)
            scores += self.options.untouched_subspace * plain
        return Scores(scores)

    def represent(self, state: State, batch: Batch) -> jax.Array:
        return jnp.concatenate(self._features(state, batch), 1)


@jax.jit
def _with_subspace(
    scores: jax.Array, features: jax.Array, prototypes: jax.Array, weights: jax.Array, number: int
) -> jax.Array:
    return scores + weights[number] * cosines(features, prototypes[number])
