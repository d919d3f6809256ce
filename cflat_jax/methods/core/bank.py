"""The features of every image learned, and the methods that are fitted to them."""

import abc
import collections
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.data.table import Table
from cflat_jax.methods.core.base import Scores, State
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.training.trainer import Trainer


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scales each row to unit length, in float64. A row of zeros stays as it is."""
    rows = rows.astype(np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


class Bank(NamedTuple):
    """The frozen features of every image learned, each with its label."""

    features: np.ndarray
    labels: np.ndarray
    fingerprints: np.ndarray
    is_whole: np.ndarray
    """False once it has been stripped, or if the run began before it kept one. It stays empty."""

    @classmethod
    def empty(cls, feature_size: int, is_whole: bool = True) -> Self:
        features = np.zeros((0, feature_size), np.float32)
        return cls(features, np.zeros(0, np.int32), np.zeros(0, np.int64), np.array(is_whole))

    def stripped(self) -> Self:
        return self.empty(self.features.shape[1], is_whole=False)

    def rows(self, chosen: np.ndarray) -> Self:
        return self._replace(
            features=self.features[chosen],
            labels=self.labels[chosen],
            fingerprints=self.fingerprints[chosen],
        )

    def joined(self, new: Self) -> Self:
        if not self.is_whole:
            return self
        return self._replace(
            features=np.concatenate([self.features, new.features]),
            labels=np.concatenate([self.labels, new.labels]),
            fingerprints=np.concatenate([self.fingerprints, new.fingerprints]),
        )

    def within(self, table: Table) -> Self:
        """Keeps each image as often as the table lists it for training, under that label."""
        trained = table.trained
        left = collections.Counter(zip(trained.fingerprints, trained.labels, strict=True))
        is_kept = np.zeros(len(self.labels), bool)
        for row, key in enumerate(zip(self.fingerprints, self.labels, strict=True)):
            is_kept[row] = left[key] > 0
            left[key] -= 1
        return self.rows(is_kept)


class WithBank(Untrained[State]):
    """A method that is a function of its state's `bank`, so it can take back any image exactly.

    With no new image, `learn` fits it again.
    """

    draws_at_random: ClassVar[bool] = True
    """Whether the seed sways it, given the backbone's weights."""

    @abc.abstractmethod
    def scores(self, state: State, features: Any) -> Scores:
        """Scores what `represent` returns."""

    @property
    def has_plain_features(self) -> bool:
        """Whether `represent` is the untouched backbone, whose features other runs can share."""
        return type(self).represent is Untrained.represent

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        return self.scores(state, self.untouched(state, batch))

    def new_rows(self, state: State, trainer: Trainer) -> Bank:
        indices = trainer.new_indices
        rows = trainer.frozen_features(lambda batch: self.represent(state, batch), indices)
        features = np.array(rows, np.float32) if rows else bank_of(state).features[:0]
        labels = trainer.labels[indices]
        return Bank(features, labels, trainer.fingerprints[indices], np.array(True))

    def within(self, state: Any, table: Table) -> State:
        """Gives up the images that the table no longer has. `learn` has to follow."""
        return state._replace(bank=state.bank.within(table))

    def forgets_exactly(self, state: State, label: int) -> bool:
        return bool(bank_of(state).is_whole)

    def stripped(self, state: Any) -> State:
        return state._replace(bank=state.bank.stripped())

    def for_prediction(self, state: Any) -> State:
        return state._replace(bank=state.bank.stripped())


def bank_of(state: Any) -> Bank:
    return state.bank
