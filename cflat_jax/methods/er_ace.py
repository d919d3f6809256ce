"""ER-ACE (Caccia et al., ICLR 2022): replay from a reservoir, with an asymmetric cross-entropy.

A new image competes only with the classes of its own batch and with those yet to come, so it does
not push old classes away. A replayed image competes with all. Tasks play no part.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.classifier import Network, Weights, started
from cflat_jax.methods.core.losses import among, cross_entropy
from cflat_jax.methods.core.objectives import Outputs
from cflat_jax.methods.core.reservoir import Reservoir, ReservoirObjective, WithReservoir
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import LinearHead, cosines
from cflat_jax.training.trainer import Trainer

_LOGIT_PER_COSINE = 10


class State(NamedTuple):
    network: Network
    """Its head's bias is not used."""
    reservoir: Reservoir


def _logits(features: jax.Array, head: LinearHead) -> jax.Array:
    return _LOGIT_PER_COSINE * cosines(features, head.weight)


def rival_classes(labels: np.ndarray, known: int, classes: int) -> np.ndarray:
    """Says for each step which classes compete for its new images, as (steps, classes).

    `labels` are (steps, B), with -1 for padding. The first `known` classes came before them.
    """
    is_present = np.zeros((len(labels), classes + 1), bool)  # The last column takes the padding.
    np.put_along_axis(is_present, labels, True, axis=1)
    highest = np.maximum(np.maximum.accumulate(labels.max(1)), known - 1)
    return is_present[:, :-1] | (np.arange(classes) >= highest[:, None])


class AsymmetricObjective(ReservoirObjective):
    def outputs(
        self, params: Weights, stats: Any, batch: Batch, key: jax.Array
    ) -> tuple[Outputs, Any]:
        (features, _), stats = super().outputs(params, stats, batch, key)
        return Outputs(features, _logits(features, params.head)), stats

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        logits = among(outputs.logits, batch.notes)
        return cross_entropy(logits, batch, 0, logits.shape[1])

    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        new_key, replay_key = jax.random.split(key)
        loss, stats = super().loss(params, stats, prepared, batch, task, new_key)
        (drawn,) = batch.others
        again, stats = self.replayed(params, stats, drawn, replay_key)
        return loss + cross_entropy(again.logits, drawn, 0, again.logits.shape[1]), stats


class ErAce(WithReservoir):
    objective_type = AsymmetricObjective

    def init(self, variables: Variables, key: jax.Array) -> State:
        network = Network.of(self, variables)
        head = LinearHead.uniform(key, *network.params.head.weight.shape)
        head = head._replace(bias=jnp.zeros_like(head.bias))
        return State(network.with_head(head), Reservoir.empty())

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        indices = trainer.new_indices
        known = trainer.task.start
        fit_key, draw_key = jax.random.split(key)
        batches = trainer.batches(indices)
        reservoir, extras = self.drawn(state.reservoir, batches, draw_key, draws=1)

        # Each row carries its whole batch's rivals, since a batch may be taken in parts.
        labels = np.where(batches >= 0, trainer.labels[batches], -1)
        rivals = rival_classes(labels, known, self.num_classes)
        by_row = np.broadcast_to(rivals[:, None], (*batches.shape, self.num_classes))
        params, stats = trainer.fit(
            self.objective,
            started(self.backbone, state.network, trainer, indices, self.options, known),
            state.network.stats,
            None,
            indices,
            fit_key,
            rate_scales=self.options.rate_scales,
            extras=extras._replace(notes=by_row),
        )
        return State(Network(params, stats), reservoir)

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        return Scores(_logits(self.represent(state, batch), state.network.params.head))
