"""What replay, iCaRL and WA share: a classifier that trains on new images and exemplars."""

from typing import NamedTuple

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.classifier import Network, OneNetwork, infer
from cflat_jax.methods.core.memory import Memory, WithMemory
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer


class RehearsalState(NamedTuple):
    network: Network
    memory: Memory


class Rehearsal(WithMemory, OneNetwork):
    """Trains one network on the task's images and the exemplars, and then herds new exemplars."""

    def init(self, variables: Variables, key: jax.Array) -> RehearsalState:
        memory = Memory.empty(self.num_classes, self.backbone.feature_size)
        return RehearsalState(Network.of(self, variables), memory)

    def learn(self, state: RehearsalState, trainer: Trainer, key: jax.Array) -> RehearsalState:
        indices = state.memory.with_new_images(trainer)
        network = self.objective.fit(state.network, trainer, indices, key)
        memory = state.memory.rebuild(
            trainer,
            self.options,
            lambda batch: infer(self.backbone, network, batch.images).features,
        )
        return RehearsalState(network, memory)

    def predict(self, state: RehearsalState, batch: Batch, task: Task) -> Scores:
        features, logits = infer(self.backbone, state.network, batch.images)
        return Scores(logits, state.memory.nearness(features))
