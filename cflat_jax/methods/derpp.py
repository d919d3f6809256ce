"""DER++ (Buzzega et al., NeurIPS 2020), as in Mammoth: replays images with the logits they had.

It has nothing to do with `der`. The head has all classes from the start, and no logit is masked.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import (
    ClassifierObjective,
    Network,
    OneNetwork,
    Weights,
    started,
)
from cflat_jax.methods.core.losses import batch_mean, cross_entropy
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.methods.core.reservoir import Reservoir
from cflat_jax.models.backbones import Variables, train_features
from cflat_jax.models.heads import LinearHead
from cflat_jax.options import NonNegative
from cflat_jax.training.trainer import Trainer


class DerPPOptions(MemoryOptions):
    logit_replay_weight: NonNegative = 0.3
    """Weight of the squared distance to the stored logits."""
    label_replay_weight: NonNegative = 0.5
    """Weight of the cross-entropy on stored images."""


class State(NamedTuple):
    network: Network
    reservoir: Reservoir
    logits: jax.Array
    """(slots, classes)."""


@dataclasses.dataclass(frozen=True)
class ReplayObjective(ClassifierObjective):
    """Its statistics are BatchNorm's and the stored logits."""

    weights: tuple[float, float] = (0.3, 0.5)

    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        running, stored = stats
        keys = jax.random.split(key, 3)
        logits, running = self._logits(params, running, batch, keys[0])
        loss = cross_entropy(logits, batch, 0, logits.shape[1])
        for number, drawn in enumerate(batch.others):
            has_any = drawn.valid.any()  # The first step finds the reservoir empty.
            drawn = drawn._replace(valid=drawn.valid | ~has_any)
            again, after = self._logits(params, running, drawn, keys[1 + number])
            if number == 0:
                term = batch_mean(jnp.square(again - stored[batch.notes.read]).mean(1), drawn)
            else:
                term = cross_entropy(again, drawn, 0, again.shape[1])
            loss += has_any * self.weights[number] * term
            running = optax.tree.where(has_any, after, running)
        return loss, (running, logits)

    def _logits(self, params: Weights, stats: Any, batch: Batch, key: jax.Array) -> tuple[Any, Any]:
        features, stats = train_features(
            self.backbone, params.backbone, stats, batch.images, batch.valid, key, train=self.train
        )
        return params.head.logits(features), stats


def _with_stored_logits(stats: Any, output: Any, batch: Batch) -> Any:
    """Files the logits of those images that enter the reservoir at this step."""
    _, stored = stats
    running, logits = output
    enters = batch.valid & (batch.notes.written >= 0)
    slots = jnp.where(enters, batch.notes.written, len(stored))
    return running, stored.at[slots].set(logits, mode="drop")


class DerPP(OneNetwork):
    options_type = DerPPOptions
    learns_later = "any classes"

    @property
    def _slots(self) -> int:
        return self.options.memory or self.options.memory_per_class * self.num_classes

    def init(self, variables: Variables, key: jax.Array) -> State:
        network = Network.of(self, variables)
        head = LinearHead.uniform(key, *network.params.head.weight.shape)
        logits = jnp.zeros((self._slots, self.num_classes), jnp.float32)
        return State(network.with_head(head), Reservoir.empty(), logits)

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        options = self.options
        indices = trainer.new_indices
        fit_key, draw_key = jax.random.split(key)
        rng = np.random.default_rng(int(jax.random.bits(draw_key)))
        reservoir, extras = state.reservoir.through(trainer.batches(indices), self._slots, rng)
        weights = options.logit_replay_weight, options.label_replay_weight
        params, (stats, logits) = trainer.fit(
            self.objective(ReplayObjective, weights),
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
        return state._replace(reservoir=Reservoir.empty(), logits=state.logits[:0])

    def kept_images(self, state: State) -> np.ndarray:
        return state.reservoir.images

    def without_images(self, state: State, is_dropped: np.ndarray) -> State:
        kept = np.flatnonzero(~is_dropped)
        logits = jnp.zeros_like(state.logits).at[: len(kept)].set(state.logits[kept])
        reservoir = state.reservoir._replace(images=state.reservoir.images[kept])
        return state._replace(reservoir=reservoir, logits=logits)

    def grown(self, state: State, fresh: State) -> State:
        places = np.arange(len(state.reservoir.images))
        return (
            super().grown(state, fresh)._replace(reservoir=state.reservoir._replace(images=places))
        )
