"""SimpleCIL (Zhou et al., 2023): no training, only each class's mean feature."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.methods.core.bank import Bank, WithBank
from cflat_jax.methods.core.base import Scores
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import cosines
from cflat_jax.training.trainer import Trainer


class State(NamedTuple):
    backbone: Variables
    prototypes: jax.Array
    bank: Bank


class SimpleCIL(WithBank[State]):
    draws_at_random = False

    def init(self, variables: Variables, key: jax.Array) -> State:
        size = self.backbone.feature_size
        return State(variables, jnp.zeros((self.num_classes, size)), Bank.empty(size))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        new = self.new_rows(state, trainer)
        bank = state.bank.joined(new)
        rows = bank if bank.is_whole else new
        prototypes = np.array(state.prototypes)
        for label in np.unique(rows.labels):
            features = rows.features[rows.labels == label]
            # Without a bank, the mean so far stands for the earlier images.
            earlier = 0 if bank.is_whole else trainer.earlier_counts.get(label, 0)
            total = features.sum(0, np.float64) + earlier * prototypes[label]
            prototypes[label] = total / (len(features) + earlier)
        return State(state.backbone, jnp.asarray(prototypes), bank)

    def forget(self, state: State, labels: Sequence[int]) -> State:
        return state._replace(prototypes=state.prototypes.at[np.array(labels)].set(0))

    def forgets_exactly(self, state: State, label: int) -> bool:
        return True

    def scores(self, state: State, features: jax.Array) -> Scores:
        return Scores(cosines(features, state.prototypes))

    def model_parameters(self, state: State) -> object:
        return state.backbone["params"], state.prototypes
