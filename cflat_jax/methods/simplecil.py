"""SimpleCIL (Zhou et al., 2023): no training, only each class's mean feature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.prototypes import class_means
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import cosines
from cflat_jax.training.trainer import Trainer


class State(NamedTuple):
    backbone: Variables
    prototypes: jax.Array


class SimpleCIL(Untrained[State]):
    def init(self, variables: Variables, key: jax.Array) -> State:
        return State(variables, jnp.zeros((self.num_classes, self.backbone.feature_size)))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        if len(trainer.withdrawn.indices):
            state = self._after_withdrawal(state, trainer)
        means = class_means(trainer, lambda batch: self.represent(state, batch))
        rows, counts = np.unique(trainer.labels[trainer.new_indices], return_counts=True)
        share = (counts / (counts + [trainer.earlier_counts.get(row, 0) for row in rows]))[:, None]
        means = share * means + (1 - share) * np.asarray(state.prototypes)[rows]
        return state._replace(prototypes=state.prototypes.at[rows].set(means.astype(np.float32)))

    def _after_withdrawal(self, state: State, trainer: Trainer) -> State:
        indices, labels = trainer.withdrawn
        features = trainer.map(lambda batch: self.represent(state, batch), indices)
        prototypes = np.array(state.prototypes, np.float64)
        for label in np.unique(labels):
            leaving = features[labels == label]
            staying = trainer.earlier_counts[label]
            total = prototypes[label] * (staying + len(leaving)) - leaving.sum(0)
            prototypes[label] = total / max(staying, 1)
        return state._replace(prototypes=jnp.asarray(prototypes, jnp.float32))

    def forget(self, state: State, labels: Sequence[int]) -> State:
        return state._replace(prototypes=state.prototypes.at[np.array(labels)].set(0))

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        features = self.untouched(state, batch)
        return Scores(cosines(features, state.prototypes))

    def model_parameters(self, state: State) -> Any:
        return state.backbone["params"], state.prototypes
