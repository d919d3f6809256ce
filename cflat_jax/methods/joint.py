"""The upper bound: each task trains on every image of the classes so far."""

from typing import NamedTuple

import jax
import numpy as np

from cflat_jax.data.stream import Task
from cflat_jax.methods.core.abilities import KeepsImages, Phases
from cflat_jax.methods.core.classifier import (
    Network,
    OneNetwork,
    SeenClassesObjective,
    TuningOptions,
)
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer


class JointOptions(TuningOptions):
    restart_weights: bool = False
    """Begin each task from the first weights, rather than from those that the last one left."""


class State(NamedTuple):
    network: Network
    images: np.ndarray
    first: Network | None


class Joint(OneNetwork, KeepsImages):
    options_type = JointOptions
    objective_type = SeenClassesObjective
    learns_later = "any classes"
    fixed_options = ("restart_weights",)

    def init(self, variables: Variables, key: jax.Array) -> State:
        network = Network.of(self, variables)
        first = network if self.options.restart_weights else None
        return State(network, np.zeros(0, np.int64), first)

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        images = np.concatenate([trainer.new_indices, state.images])
        known = 0 if state.first else trainer.task.start
        network = self.objective.fit(
            state.first or state.network, trainer, images, key, known=known
        )
        return State(network, images, state.first)

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        return [(int(counts[: task.stop].sum()), None)]

    def for_prediction(self, state: State) -> State:
        return state._replace(first=None)

    def kept_images(self, state: State) -> np.ndarray:
        return state.images

    def without_images(self, state: State, is_dropped: np.ndarray) -> State:
        return state._replace(images=state.images[~is_dropped])

    def grown(self, state: State, fresh: State) -> State:
        return super().grown(state, fresh)._replace(images=np.arange(len(state.images)))
