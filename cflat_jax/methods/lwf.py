"""LwF (Li and Hoiem, ECCV 2016), as in PyCIL: distillation from the previous network, no memory."""

import dataclasses

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import Network, TuningOptions
from cflat_jax.methods.core.losses import cross_entropy, distillation
from cflat_jax.methods.finetune import Finetune
from cflat_jax.methods.icarl import DistillationObjective
from cflat_jax.options import NonNegative
from cflat_jax.training.trainer import Trainer


class LwFOptions(TuningOptions):
    distillation_weight: NonNegative = 3.0
    """Weight of the term that keeps the old classes' logits."""


@dataclasses.dataclass(frozen=True)
class LwFObjective(DistillationObjective):
    weight: float = 3.0

    def logit_loss(
        self, logits: jax.Array, prepared: jax.Array, batch: Batch, task: Task
    ) -> jax.Array:
        remembered = distillation(logits, prepared, batch, task.start)
        return cross_entropy(logits, batch, task.start, task.stop) + self.weight * remembered


class LwF(Finetune):
    options_type = LwFOptions

    def learn(self, state: Network, trainer: Trainer, key: jax.Array) -> Network:
        objective = self.objective(LwFObjective, self.options.distillation_weight)
        return objective.fit(state, trainer, trainer.new_indices, key, self.options)
