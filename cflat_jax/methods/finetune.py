"""Fine-tuning: nothing is done against forgetting, so this is the lower baseline."""

from typing import Any

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.base import Scores
from cflat_jax.methods.classifier import ClassifierObjective, Network, Tuning, infer
from cflat_jax.methods.losses import cross_entropy
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer


class NewClassesObjective(ClassifierObjective):
    def logit_loss(self, logits: jax.Array, prepared: None, batch: Batch, task: Task) -> jax.Array:
        # As in PILOT, old logits are left out: their rows receive only weight decay.
        return cross_entropy(logits, batch, task.start, task.stop)


class Finetune(Tuning):
    needs_rivals = True
    learns_later = "new classes"

    def init(self, variables: Variables, key: jax.Array) -> Network:
        return Network.of(self, variables)

    def learn(self, state: Network, trainer: Trainer, key: jax.Array) -> Network:
        objective = NewClassesObjective(self.backbone, not self.options.freeze_statistics)
        return objective.fit(state, trainer, trainer.new_indices, key, self.options)

    def predict(self, state: Network, batch: Batch, task: Task) -> Scores:
        return Scores(infer(self.backbone, state, batch.images)[1])

    def represent(self, state: Network, batch: Batch) -> jax.Array:
        return infer(self.backbone, state, batch.images)[0]

    def model_parameters(self, state: Network) -> Any:
        return state.params
