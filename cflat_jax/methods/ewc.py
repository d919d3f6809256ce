"""EWC (Kirkpatrick et al., PNAS 2017), as in PyCIL: weights that mattered are held in place.

Importance is the square of a batch's gradient, with a cap. That is not the Fisher information, and
it depends on the batch size, but the published weight goes with it.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import (
    Network,
    NewClassesObjective,
    OneNetwork,
    SeenClassesObjective,
    TuningOptions,
    Weights,
)
from cflat_jax.methods.finetune import Finetune
from cflat_jax.models.backbones import Variables
from cflat_jax.options import NonNegative
from cflat_jax.training.trainer import Trainer


class EWCOptions(TuningOptions):
    ewc_weight: NonNegative = 1000.0
    """The weight of the penalty for moving an important parameter."""
    importance_cap: NonNegative = 1e-4
    """The most importance that a task gives a parameter."""


class State(NamedTuple):
    network: Network
    importance: Weights


class PenalisedObjective(NewClassesObjective):
    def prepare(self, frozen: tuple[Weights, Weights], batch: Batch, task: Task) -> Any:
        return frozen

    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        loss, stats = super().loss(params, stats, None, batch, task, key)
        terms = jax.tree.map(lambda now, old, held: held * (now - old) ** 2, params, *prepared)
        return loss + optax.tree.sum(terms) / 2, stats


@jax.jit
def _mixed(old: Weights, new: Weights, cap: float, task: Task) -> Weights:
    """Mixes them by their shares of the classes.

    The task's own rows of the head have no old importance.
    """
    new = jax.tree.map(lambda leaf: jnp.minimum(leaf, cap), new)
    mixed = optax.incremental_update(old, new, task.start / task.stop)
    is_old = jnp.arange(len(new.head.bias)) < task.start
    head = jax.tree.map(lambda a, b: jnp.where(is_old, a.T, b.T).T, mixed.head, new.head)
    return mixed._replace(head=head)


class EWC(OneNetwork):
    options_type = EWCOptions
    objective_type = PenalisedObjective
    pretrained_recipe: ClassVar = Finetune.pretrained_recipe
    needs_rivals = True
    learns_later = "new classes"

    def init(self, variables: Variables, key: jax.Array) -> State:
        network = Network.of(self, variables)
        return State(network, optax.tree.zeros_like(network.params))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        options = self.options
        indices = trainer.new_indices
        fit_key, measuring_key = jax.random.split(key)
        anchor = state.network.params, optax.tree.scale(options.ewc_weight, state.importance)
        network = self.objective.fit(state.network, trainer, indices, fit_key, frozen=anchor)
        unpenalised = SeenClassesObjective(self.backbone, options)
        squares = trainer.mean_over_gradients(
            jnp.square, unpenalised, network.params, network.stats, None, indices, measuring_key
        )
        return State(
            network, _mixed(state.importance, squares, options.importance_cap, trainer.task)
        )

    def for_prediction(self, state: State) -> Any:
        return state._replace(importance=None)  # type: ignore[arg-type]
