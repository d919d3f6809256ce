"""WA (Zhao et al., CVPR 2020): iCaRL, and then new classes' weights shrink to the old ones' norm.

As in the C-Flat code, both losses weigh 1. PyCIL weighs them by their shares of the classes.
"""

import jax

from cflat_jax.methods.core.rehearsal import RehearsalState
from cflat_jax.methods.icarl import ICaRL
from cflat_jax.training.trainer import Trainer


class WeightAlignment(ICaRL):
    def learn(self, state: RehearsalState, trainer: Trainer, key: jax.Array) -> RehearsalState:
        network, memory = super().learn(state, trainer, key)  # Herding does not read the head.
        head = network.params.head.aligned(trainer.task.start, trainer.task.stop)
        return RehearsalState(network.with_head(head), memory)
