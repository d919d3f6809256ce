"""FOSTER (Wang et al., ECCV 2022): boosts the network with a second, then distils both into one.

As in the references, the boosted pair predicts, and the student only starts the next task.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.abilities import Phases
from cflat_jax.methods.core.branches import (
    Branched,
    Branching,
    BranchObjective,
    Section,
    branch_features,
)
from cflat_jax.methods.core.classifier import ClassifierObjective, Network, Weights
from cflat_jax.methods.core.losses import cross_entropy, distillation
from cflat_jax.methods.core.memory import Memory, MemoryOptions
from cflat_jax.methods.core.objectives import Outputs
from cflat_jax.models.backbones import Variables
from cflat_jax.options import Count, Decay
from cflat_jax.training.trainer import Trainer


class FosterOptions(MemoryOptions):
    compression_epochs: Count | None = None
    """The number of epochs for the student, which gets the base optimizer alone. Default: as
    --epochs."""
    boosting_balance: Decay = 0.96
    """How far boosting favours classes with few images. With 0, it treats all alike."""
    compression_balance: Decay = 0.97
    """How far the student's training favours classes with few images."""


class State(NamedTuple):
    network: Branched
    student: Branched
    """With one branch."""
    memory: Memory


def class_weights(counts: np.ndarray, seen: int, balance: float) -> np.ndarray:
    """Returns weights inverse to the effective number of images, with a mean of 1.

    Unseen classes have 1.
    """
    weights = np.ones(len(counts), np.float32)
    inverse = 1 / (1 - balance ** np.maximum(counts[:seen], 1))
    weights[:seen] = inverse / inverse.mean()
    return weights


class BoostingObjective(BranchObjective):
    def prepare(self, frozen: Any, batch: Batch, task: Task) -> Any:
        *parts, old_head, weights = frozen
        images, old = super().prepare(parts, batch, task)
        old_logits = old_head.logits(old[0]) if old else None
        return images, old, old_logits, weights

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        *_, old_logits, weights = prepared
        if old_logits is None:  # The first task has nothing to boost.
            return super().output_loss(outputs, prepared, batch, task)
        balanced = cross_entropy(outputs.logits / weights, batch, 0, task.stop)
        return balanced + distillation(outputs.logits, old_logits, batch, task.start)

    def auxiliary_loss(self, logits: jax.Array, batch: Batch, task: Task) -> jax.Array:
        return cross_entropy(logits, batch, 0, task.stop)


class CompressionObjective(ClassifierObjective):
    def prepare(self, frozen: Any, batch: Batch, task: Task) -> jax.Array:
        teacher, weights = frozen
        features = jnp.hstack(branch_features(self.backbone, teacher, batch.images))
        # At temperature 2, this multiplies the teacher's probabilities by the weights.
        return teacher.head.logits(features) + 2 * jnp.log(weights)

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        return distillation(outputs.logits, prepared, batch, task.stop)


class Foster(Branching):
    options_type = FosterOptions
    objective_type = BoostingObjective

    def init(self, variables: Variables, key: jax.Array) -> State:
        network, memory = super().init(variables, key)
        return State(network, network, memory)

    def layout(self, first_state: State, tasks_done: int) -> State:
        return super().layout(first_state, min(tasks_done, 2))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        options = self.options
        task = trainer.task
        indices = state.memory.with_new_images(trainer)
        old = state.student
        boosting_key, compression_key = jax.random.split(key)
        if task.number == 0:
            new = self.extended(
                old, trainer, indices, key, self.objective, more_frozen=(None, None)
            )
            return self.ended(state._replace(student=new), new, trainer, aligns=False)

        counts = np.bincount(trainer.labels[indices], minlength=self.num_classes)
        boosted = self.extended(
            old,
            trainer,
            indices,
            boosting_key,
            self.objective,
            (self.num_classes, task.stop),
            more_frozen=(old.head, class_weights(counts, task.stop, options.boosting_balance)),
        )
        (branch,) = old.branches
        (params, head), stats = CompressionObjective(self.backbone, options).fit(
            Network(Weights(branch.params, old.head), branch.stats),
            trainer,
            indices,
            compression_key,
            frozen=(boosted, class_weights(counts, task.stop, options.compression_balance)),
            epochs=options.compression_epochs,
            weight_decay=0,
            plain=True,  # As in the C-Flat code.
        )
        student = Branched(None, (Section(params, stats),), head)
        return self.ended(state._replace(student=student), boosted, trainer, aligns=False)

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        ((images, _),) = super().phases(task, counts)
        if task.number == 0:
            return [(images, None)]
        return [(images, None), (images, self.options.compression_epochs)]

    @property
    def keeps_branches(self) -> bool:
        """Each task replaces both branches."""
        return False

    def for_prediction(self, state: State) -> Any:
        return state._replace(student=None)  # type: ignore[arg-type]
