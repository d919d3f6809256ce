"""Fine-tuning: nothing is done against forgetting, so this is the lower baseline."""

from typing import ClassVar

import jax

from cflat_jax.methods.core.abilities import LearnsOnline, Online
from cflat_jax.methods.core.classifier import (
    ClassifierObjective,
    Network,
    NewClassesObjective,
    OneNetwork,
)
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer


class Finetune(OneNetwork, LearnsOnline):
    objective_type: ClassVar[type[ClassifierObjective]] = NewClassesObjective
    # PILOT's batch. Smaller ones take more steps, and forget more.
    pretrained_recipe: ClassVar = OneNetwork.pretrained_recipe | {"batch_size": 128}
    needs_rivals = True
    learns_later = "new classes"
    learns_online: ClassVar[Online] = "without tasks"

    def init(self, variables: Variables, key: jax.Array) -> Network:
        return Network.of(self, variables)

    def network(self, state: Network) -> Network:
        return state

    def learn(self, state: Network, trainer: Trainer, key: jax.Array) -> Network:
        return self.objective.fit(state, trainer, trainer.new_indices, key)
