"""LwF (Li and Hoiem, ECCV 2016), as in PyCIL: distillation from the previous network, no memory."""

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import TuningOptions
from cflat_jax.methods.core.losses import cross_entropy, distillation
from cflat_jax.methods.core.objectives import Outputs
from cflat_jax.methods.finetune import Finetune
from cflat_jax.methods.icarl import DistillationObjective
from cflat_jax.options import NonNegative


class LwFOptions(TuningOptions):
    distillation_weight: NonNegative = 3.0
    """The weight of the term that keeps the old classes' logits."""


class LwFObjective(DistillationObjective):
    def output_loss(
        self, outputs: Outputs, prepared: Outputs, batch: Batch, task: Task
    ) -> jax.Array:
        learned = cross_entropy(outputs.logits, batch, task.start, task.stop)
        remembered = distillation(outputs.logits, prepared.logits, batch, task.start)
        return learned + self.options.distillation_weight * remembered


class LwF(Finetune):
    options_type = LwFOptions
    objective_type = LwFObjective
    learns_online = "with tasks"
