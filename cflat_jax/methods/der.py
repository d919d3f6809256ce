"""DER (Yan et al., CVPR 2021): a whole new backbone for each task, and weight alignment.

This is PyCIL's and C-Flat's version, without the paper's masks and pruning.
"""

import jax

from cflat_jax.methods.core.branches import Branching, State
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.training.trainer import Trainer


class DerOptions(MemoryOptions):
    weight_alignment: bool = True


class Der(Branching):
    options_type = DerOptions

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        indices = state.memory.with_new_images(trainer)
        network = self.extended(state.network, trainer, indices, key, self.objective)
        return self.ended(state, network, trainer, self.options.weight_alignment)
