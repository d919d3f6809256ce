"""Fine-tuning: nothing is done against forgetting, so this is the lower baseline."""

import jax

from cflat_jax.methods.classifier import (
    Network,
    NewClassesObjective,
    OneNetwork,
)
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer


class Finetune(OneNetwork):
    needs_rivals = True
    learns_later = "new classes"

    def init(self, variables: Variables, key: jax.Array) -> Network:
        return Network.of(self, variables)

    def network(self, state: Network) -> Network:
        return state

    def learn(self, state: Network, trainer: Trainer, key: jax.Array) -> Network:
        objective = self.objective(NewClassesObjective)
        return objective.fit(state, trainer, trainer.new_indices, key, self.options)
