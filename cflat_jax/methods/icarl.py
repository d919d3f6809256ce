"""iCaRL (Rebuffi et al., CVPR 2017): replay, with distillation from the previous task's network.

This is PILOT's version, which has softmax losses where the original has sigmoid ones.
"""

import jax
import jax.numpy as jnp

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import ClassifierObjective, Network, infer
from cflat_jax.methods.core.losses import cross_entropy, distillation
from cflat_jax.methods.core.rehearsal import Rehearsal


class DistillationObjective(ClassifierObjective):
    def prepare(self, frozen: Network, batch: Batch, task: Task) -> jax.Array:
        """Returns the teacher's logits.

        The first task has no teacher, but shares the compiled step.
        """
        bias = frozen.params.head.bias
        return jax.lax.cond(
            task.start > 0,
            lambda: infer(self.backbone, frozen, batch.images)[1],
            lambda: jnp.zeros((len(batch.images), len(bias)), bias.dtype),
        )

    def logit_loss(
        self, logits: jax.Array, prepared: jax.Array, batch: Batch, task: Task
    ) -> jax.Array:
        remembered = distillation(logits, prepared, batch, task.start)
        return cross_entropy(logits, batch, 0, task.stop) + remembered


class ICaRL(Rehearsal):
    objective_type = DistillationObjective
