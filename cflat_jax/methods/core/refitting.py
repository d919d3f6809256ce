"""What the probe, FeCAM and AnaCP share: they fit a classifier anew to every image's features.

They can measure their own accuracy by cross-validation, without giving up any image for tests.
"""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.abilities import CrossValidates
from cflat_jax.methods.core.bank import Bank, WithBank
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.near_copies import scenes_of
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer

_FOLDS = 10


class State(NamedTuple):
    backbone: Variables
    bank: Bank
    discriminant: Any
    """A tree of arrays, whose `scores(features)` returns the fields of `Scores`."""


def folds_of(labels: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """Deals out each class's scenes, so that near copies share a fold.

    A class's only scene is in none, since nothing would be left to learn the class from.
    """
    folds = np.full(len(labels), -1)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        distinct, ranks = np.unique(scenes[rows], return_inverse=True)
        if len(distinct) > 1:
            folds[rows] = (distinct[0] % _FOLDS + ranks) % _FOLDS
    return folds


@jax.jit
def _scores(discriminant: Any, features: jax.Array) -> Scores:
    return Scores(*discriminant.scores(features))


class Refitting(WithBank[State], CrossValidates[State]):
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
        bank = state.bank.joined(self.new_rows(state, trainer))
        fitted = self.fit(bank, self.tuned(bank, state.discriminant))
        return State(state.backbone, bank, jax.tree.map(jnp.asarray, fitted))

    def scores(self, state: State, features: jax.Array) -> Scores:
        return _scores(state.discriminant, features)

    def cross_validated(self, state: State) -> Iterator[tuple[np.ndarray, Scores]]:
        return self.held_out(state.bank, state.discriminant)

    def held_out(self, bank: Bank, like: Any) -> Iterator[tuple[np.ndarray, Scores]]:
        """Yields each fold's labels, and its scores by a classifier of the other folds.

        Of near copies, only one is scored.
        """
        scenes = scenes_of(bank)
        order = np.argsort(bank.fingerprints, kind="stable")
        pairs = np.stack([scenes, bank.labels], 1)[order]
        firsts = order[np.unique(pairs, axis=0, return_index=True)[1]]
        for rows, scores in self.by_fold(bank, like, scenes, firsts):
            yield bank.labels[rows], scores

    def by_fold(
        self, bank: Bank, like: Any, scenes: np.ndarray, wanted: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Scores]]:
        """Yields each fold's rows among those `wanted`, and their scores."""
        folds = folds_of(bank.labels, scenes)
        for fold in np.unique(folds[folds >= 0]):
            rows = wanted[folds[wanted] == fold]
            fitted = self.fit(bank.rows(folds != fold), like)
            yield rows, jax.device_get(Scores(*fitted.scores(bank.features[rows])))

    def model_parameters(self, state: State) -> object:
        return state.backbone["params"], state.discriminant

    def grown(self, state: State, fresh: State) -> State:
        if not state.bank.is_whole:
            raise ExperimentError(
                "This run was stripped of the features that its method learns from. Use the run "
                "that it was made from."
            )
        return state
