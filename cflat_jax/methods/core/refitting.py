"""What the probe, FeCAM and AnaCP share: they keep every image's features, and fit anew to all.

So a class or a label can be taken back exactly. They can also measure their own accuracy by
cross-validation, without giving up any image for tests.
"""

import abc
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
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer

_FOLDS = 10


class State(NamedTuple):
    backbone: Variables
    bank: Bank
    discriminant: Any
    """A tree of arrays, whose `scores(features)` returns the fields of `Scores`."""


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


@jax.jit
def _scores(discriminant: Any, features: jax.Array) -> Scores:
    return Scores(*discriminant.scores(features))


class Refitting(Untrained[State]):
    """Keeps the frozen features of every image, and fits a classifier to all after each task."""

    cross_validates = True

    @abc.abstractmethod
    def blank(self, key: jax.Array) -> Any:
        """Returns a classifier with the structure of a fitted one, and with any random draws."""

    @abc.abstractmethod
    def fit(self, bank: Bank, like: Any) -> Any:
        """Returns a classifier of the bank's rows. It keeps the draws and choices of `like`."""

    def tuned(self, bank: Bank, like: Any) -> Any:
        """Returns `like` with any choices that are made on the whole bank."""
        return like

    def init(self, variables: Variables, key: jax.Array) -> State:
        return State(variables, Bank.empty(self.backbone.feature_size), self.blank(key))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        indices = trainer.new_indices
        features = trainer.map(lambda batch: self.represent(state, batch), indices)
        return self._with_bank(state, state.bank.after(trainer, indices, features))

    def forget(self, state: State, labels: Sequence[int]) -> State:
        return self._with_bank(state, state.bank.without(labels))

    def _with_bank(self, state: State, bank: Bank) -> State:
        fitted = self.fit(bank, self.tuned(bank, state.discriminant))
        return State(state.backbone, bank, jax.tree.map(jnp.asarray, fitted))

    def cross_validated(self, state: State) -> Iterator[tuple[np.ndarray, Scores]]:
        return self.held_out(state.bank, state.discriminant)

    def held_out(self, bank: Bank, like: Any) -> Iterator[tuple[np.ndarray, Scores]]:
        """Yields each fold's labels, and its scores by a classifier of the other folds."""
        folds = folds_of(bank)
        for fold in np.unique(folds[folds >= 0]):
            held = bank.rows(folds == fold)
            fitted = self.fit(bank.rows(folds != fold), like)
            yield held.labels, jax.device_get(Scores(*fitted.scores(held.features)))

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        return _scores(state.discriminant, self.untouched(state, batch))

    def model_parameters(self, state: State) -> Any:
        return state.backbone["params"], state.discriminant

    def stripped(self, state: State) -> State:
        return state._replace(bank=state.bank.stripped())

    def for_prediction(self, state: State) -> State:
        return self.stripped(state)

    def grown(self, state: State, fresh: State) -> State:
        if not state.bank.is_whole:
            raise ExperimentError(
                "This run was stripped of the features that its method learns from. Use the run "
                "that it was made from."
            )
        return state
