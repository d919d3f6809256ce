"""A linear discriminant on a frozen backbone. It keeps every image's features, and trains nothing.

So the order of the tasks does not matter, a class or a label can be taken back exactly, and it
measures its own accuracy by cross-validation, without giving up any image for tests.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.discriminant import Discriminant
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.models.backbones import Variables
from cflat_jax.models.identity import Identity
from cflat_jax.training.trainer import Trainer

_FOLDS = 10
_scores = jax.jit(Discriminant.scores)


class State(NamedTuple):
    backbone: Variables
    bank: Bank
    discriminant: Discriminant


def folds_of(bank: Bank) -> np.ndarray:
    """Deals out each class's images by their content, so that copies share a fold.

    A class's only image is in none, since nothing would be left to learn the class from.
    """
    folds = np.full(len(bank.labels), -1)
    for label in np.unique(bank.labels):
        rows = np.flatnonzero(bank.labels == label)
        distinct, ranks = np.unique(bank.fingerprints[rows], return_inverse=True)
        if len(distinct) > 1:
            folds[rows] = (distinct[0] % _FOLDS + ranks) % _FOLDS
    return folds


class Probe(Untrained[State]):
    cross_validates = True

    def init(self, variables: Variables, key: jax.Array) -> State:
        bank = Bank.empty(self.backbone.feature_size)
        return State(variables, bank, Discriminant.blank(self.num_classes))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        indices = trainer.new_indices
        features = trainer.map(lambda batch: self.represent(state, batch), indices)
        return self._fitted(state, state.bank.after(trainer, indices, features))

    def forget(self, state: State, labels: Sequence[int]) -> State:
        return self._fitted(state, state.bank.without(labels))

    def _fitted(self, state: State, bank: Bank) -> State:
        # Users' vectors may be a table's rows, whose columns have units of their own.
        by_length = True
        if isinstance(self.backbone, Identity):
            by_length = self._hits(bank, by_length=True) >= self._hits(bank, by_length=False)
        discriminant = Discriminant.fit(bank.features, bank.labels, self.num_classes, by_length)
        return State(state.backbone, bank, jax.tree.map(jnp.asarray, discriminant))

    def _hits(self, bank: Bank, by_length: bool) -> int:
        learned = np.unique(bank.labels)
        return sum(
            int((learned[scores.classifier[:, learned].argmax(1)] == labels).sum())
            for labels, scores in self._held_out(bank, by_length)
        )

    def cross_validated(self, state: State) -> Iterator[tuple[np.ndarray, Scores]]:
        return self._held_out(state.bank, bool(state.discriminant.length_power))

    def _held_out(self, bank: Bank, by_length: bool) -> Iterator[tuple[np.ndarray, Scores]]:
        folds = folds_of(bank)
        for fold in np.unique(folds[folds >= 0]):
            held = bank.rows(folds == fold)
            rest = bank.rows(folds != fold)
            discriminant = Discriminant.fit(rest.features, rest.labels, self.num_classes, by_length)
            yield held.labels, Scores(*discriminant.scores(held.features))

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        features = self.untouched(state, batch)
        return Scores(*_scores(state.discriminant, features))

    def model_parameters(self, state: State) -> Any:
        return state.backbone["params"], state.discriminant

    def stripped(self, state: State) -> State:
        return state._replace(bank=state.bank.stripped())

    def for_prediction(self, state: State) -> State:
        return self.stripped(state)

    def grown(self, state: State, fresh: State) -> State:
        if not state.bank.is_whole:
            raise ExperimentError(
                "This run was stripped of the features that probe learns from. Use the run that it "
                "was made from."
            )
        return state
