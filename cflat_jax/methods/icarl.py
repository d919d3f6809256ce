"""iCaRL (Rebuffi et al., CVPR 2017): replay, with distillation from the previous task's network.

This is PILOT's version, which has softmax losses where the original has sigmoid ones.
"""

import jax
import jax.numpy as jnp

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import ClassifierObjective, Network, infer
from cflat_jax.methods.core.losses import cross_entropy, distillation
from cflat_jax.methods.core.objectives import Outputs
from cflat_jax.methods.core.rehearsal import Rehearsal


class DistillationObjective(ClassifierObjective):
    """iCaRL's loss: cross-entropy among all classes so far, plus distillation of the old ones."""

    def prepare(self, frozen: Network, batch: Batch, task: Task) -> Outputs:
        """Returns the outputs of the teacher, which is the network that the previous task left.

        The first task has no teacher, and gets zeros.
        """
        rows = len(batch.images)
        weight = frozen.params.head.weight
        classes, features = weight.shape

        def no_teacher() -> Outputs:
            return Outputs(*(jnp.zeros((rows, n), weight.dtype) for n in (features, classes)))

        def teacher() -> Outputs:
            outputs = infer(self.backbone, frozen, batch.images)
            return outputs._replace(features=outputs.features.astype(weight.dtype))

        return jax.lax.cond(task.start > 0, teacher, no_teacher)

    def output_loss(
        self, outputs: Outputs, prepared: Outputs, batch: Batch, task: Task
    ) -> jax.Array:
        remembered = distillation(outputs.logits, prepared.logits, batch, task.start)
        return cross_entropy(outputs.logits, batch, 0, task.stop) + remembered


class ICaRL(Rehearsal):
    objective_type = DistillationObjective
