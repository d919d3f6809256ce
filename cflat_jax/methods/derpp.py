"""DER++ (Buzzega et al., NeurIPS 2020), as in Mammoth: replays images with the logits they had.

It has nothing to do with `der`. The head has all classes from the start, and no logit is masked.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import (
    Network,
    Weights,
    started,
)
from cflat_jax.methods.core.losses import batch_mean, cross_entropy
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.methods.core.objectives import Outputs
from cflat_jax.methods.core.reservoir import Reservoir, ReservoirObjective, WithReservoir
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import LinearHead
from cflat_jax.options import NonNegative
from cflat_jax.training.trainer import Trainer


class DerPPOptions(MemoryOptions):
    logit_replay_weight: NonNegative = 0.3
    """The weight of the squared distance to the stored logits, which its paper calls alpha."""
    label_replay_weight: NonNegative = 0.5
    """The weight of the cross-entropy on stored images, which its paper calls beta."""


class State(NamedTuple):
    network: Network
    reservoir: Reservoir
    logits: jax.Array
    """(slots, classes)."""


class DarkObjective(ReservoirObjective):
    """Its statistics are BatchNorm's and the stored logits."""

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        return cross_entropy(outputs.logits, batch, 0, outputs.logits.shape[1])

    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        running, stored = stats
        keys = jax.random.split(key, 3)
        outputs, running = self.outputs(params, running, batch, keys[0])
        loss = self.output_loss(outputs, prepared, batch, task)

        # A pass without a term would cost time, and still move BatchNorm's statistics.
        if weight := self.options.logit_replay_weight:
            drawn = batch.others[0]
            again, running = self.replayed(params, running, drawn, keys[1])
            drift = jnp.square(again.logits - stored[batch.notes.read]).mean(1)
            loss += weight * batch_mean(drift, drawn)

        if weight := self.options.label_replay_weight:
            drawn = batch.others[1]
            again, running = self.replayed(params, running, drawn, keys[2])
            loss += weight * cross_entropy(again.logits, drawn, 0, again.logits.shape[1])
        return loss, (running, outputs.logits)


def _with_stored_logits(stats: Any, output: Any, batch: Batch) -> Any:
    """Files the logits of those images that enter the reservoir at this step."""
    _, stored = stats
    running, logits = output
    enters = batch.valid & (batch.notes.written >= 0)
    slots = jnp.where(enters, batch.notes.written, len(stored))
    return running, stored.at[slots].set(logits, mode="drop")


class DerPP(WithReservoir):
    options_type = DerPPOptions
    objective_type = DarkObjective

    def init(self, variables: Variables, key: jax.Array) -> State:
        network = Network.of(self, variables)
        head = LinearHead.uniform(key, *network.params.head.weight.shape)
        logits = jnp.zeros((self.slots, self.num_classes), jnp.float32)
        return State(network.with_head(head), Reservoir.empty(), logits)

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        options = self.options
        indices = trainer.new_indices
        fit_key, draw_key = jax.random.split(key)
        reservoir, extras = self.drawn(state.reservoir, trainer.batches(indices), draw_key, draws=2)
        params, (stats, logits) = trainer.fit(
            self.objective,
            started(self.backbone, state.network, trainer, indices, options, trainer.task.start),
            (state.network.stats, state.logits),
            None,
            indices,
            fit_key,
            rate_scales=options.rate_scales,
            extras=extras,
            next_stats=_with_stored_logits,
        )
        return State(Network(params, stats), reservoir, logits)

    def for_prediction(self, state: State) -> State:
        return super().for_prediction(state)._replace(logits=state.logits[:0])

    def without_images(self, state: State, is_dropped: np.ndarray) -> State:
        kept = np.flatnonzero(~is_dropped)
        logits = jnp.zeros_like(state.logits).at[: len(kept)].set(state.logits[kept])
        return super().without_images(state, is_dropped)._replace(logits=logits)
