"""SimpleCIL (Zhou et al., 2023): no training, only each class's mean feature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.base import Method, Once, Scores, afresh
from cflat_jax.methods.prototypes import new_class_means
from cflat_jax.models.backbones import Variables, features_of
from cflat_jax.models.heads import cosines
from cflat_jax.training.trainer import Trainer


class State(NamedTuple):
    backbone: Variables
    prototypes: jax.Array


class SimpleCIL(Method):
    wants_pretrained = True

    def init(self, variables: Variables, key: jax.Array) -> State:
        return State(variables, jnp.zeros((self.num_classes, self.backbone.feature_size)))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        means = new_class_means(
            trainer, lambda b: features_of(self.backbone, state.backbone, b.images)
        )
        rows = slice(trainer.task.start, trainer.task.stop)
        return state._replace(prototypes=state.prototypes.at[rows].set(means))

    def predict(self, state: State, batch: Batch, task: Task, once: Once = afresh) -> Scores:
        features = once(
            "backbone", lambda: features_of(self.backbone, state.backbone, batch.images)
        )
        return Scores(cosines(features, state.prototypes))

    def model_parameters(self, state: State) -> Any:
        return state.backbone["params"], state.prototypes
