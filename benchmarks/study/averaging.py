"""Fine-tuning that ends each task at a moving average of its weights. This costs no gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cflat_jax.extend import (
    Batch,
    Finetune,
    Network,
    NewClassesObjective,
    Task,
    Trainer,
    TuningOptions,
    Weights,
)


class AveragingOptions(TuningOptions):
    averaged_steps: int = 0
    """About how many of the last steps the average covers. With 0 there is no average."""


class Tracked(NamedTuple):
    """What the steps carry besides the weights."""

    statistics: Any
    average: Weights
    steps: jax.Array


class AveragingObjective(NewClassesObjective):
    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Tracked]:
        loss, statistics = super().loss(params, stats.statistics, prepared, batch, task, key)
        steps = stats.steps + 1
        weight = 1 / jnp.minimum(steps, self.options.averaged_steps)
        average: Any = optax.incremental_update(params, stats.average, weight)
        return loss, Tracked(statistics, average, steps)


class Averaging(Finetune):
    """BatchNorm's statistics would not fit the average, so they have to be frozen or absent."""

    options_type = AveragingOptions

    def learn(self, state: Network, trainer: Trainer, key: jax.Array) -> Network:
        if not self.options.averaged_steps:
            return super().learn(state, trainer, key)
        objective = AveragingObjective(self.backbone, self.options)
        start = state._replace(stats=Tracked(state.stats, state.params, jnp.zeros(())))
        tracked = objective.fit(start, trainer, trainer.new_indices, key).stats
        return Network(tracked.average, tracked.statistics)
