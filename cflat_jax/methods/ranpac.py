"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on random projections of features.

Only a ViT's adapters train by gradient, in the first task, so only there does the optimizer matter.
The sums are kept in float64, where the reference has float32: the Gram matrix is often singular.
"""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.abilities import Phases, Trains
from cflat_jax.methods.core.adapter_tuning import (
    AdapterObjective,
    AdapterOptions,
    adapted_features,
    tune_adapters,
)
from cflat_jax.methods.core.bank import Bank, WithBank
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.objectives import WithObjective
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import cosines
from cflat_jax.models.vit import ViT
from cflat_jax.options import Count, Options, Trait
from cflat_jax.training.trainer import Trainer

_RIDGES = 10.0 ** np.arange(-8, 9)
_ROWS_AT_A_TIME = 4096
_ROWS_FOR_THE_RIDGE = 5000
_NO_SUMS = np.zeros((0, 0))


class ByTaskOptions(Options):
    by_task: Annotated[bool, Trait.OF_THE_DATA] = False
    """As in their authors' code, ranpac chooses its ridge on the latest task alone, and anacp gives
    early tasks more weight. The model then depends on the order of the classes."""


class RanPacOptions(AdapterOptions, ByTaskOptions):
    projection_size: Count = 10_000
    """The number of random features. Default: 10,000 for ranpac, and 5,000 for anacp."""
    cosine_scores: bool = True
    """Normalise each class's weights, as PILOT does and the authors' code does not. Default: on."""


class State(NamedTuple):
    backbone: Variables
    adapters: Adapters | None
    projection: jax.Array
    gram: np.ndarray
    """ΣHᵀH over all images. Both sums are empty while the bank is the smaller way to hold them."""
    class_sums: np.ndarray
    """ΣHᵀY."""
    weights: jax.Array
    """(classes, projections)."""
    bank: Bank


def choose_ridge(hidden: np.ndarray, targets: np.ndarray) -> float:
    """Returns the ridge that, fitted on the first 80% of the rows, best predicts the rest."""
    cut = int(0.8 * len(hidden))
    if cut == 0:
        return 1.0
    fit = hidden[:cut]
    held = hidden[cut:]
    # One eigendecomposition, of the smaller Gram matrix, serves all candidates.
    if cut < fit.shape[1]:
        values, vectors = np.linalg.eigh(fit @ fit.T)
        left = held @ fit.T @ vectors
        right = vectors.T @ targets[:cut]
    else:
        values, vectors = np.linalg.eigh(fit.T @ fit)
        left = held @ vectors
        right = vectors.T @ (fit.T @ targets[:cut])
    values = np.maximum(values, 0)
    errors = [np.mean((left / (values + ridge) @ right - targets[cut:]) ** 2) for ridge in _RIDGES]
    return float(_RIDGES[np.nanargmin(errors)])


def solve_ridge(gram: np.ndarray, class_sums: np.ndarray, ridge: float) -> np.ndarray:
    """Returns (G + ridge·I)⁻¹Q, with the ridge no smaller than the rounding error of G."""
    regularised = gram.copy()
    regularised[np.diag_indices_from(gram)] += max(ridge, 1e-13 * np.trace(gram))
    # The transpose is the same matrix, in the order that LAPACK can overwrite.
    factor = scipy.linalg.cho_factor(regularised.T, overwrite_a=True)
    return scipy.linalg.cho_solve(factor, class_sums)


@jax.jit
def _projected(features: jax.Array, projection: jax.Array) -> jax.Array:
    return jax.nn.relu(features @ projection)


def _hidden(state: State, features: np.ndarray) -> np.ndarray:
    parts = np.split(features, range(_ROWS_AT_A_TIME, len(features), _ROWS_AT_A_TIME))
    hidden = [np.asarray(_projected(part, state.projection)) for part in parts]
    return np.concatenate(hidden, dtype=np.float64)


def _targets(state: State, labels: np.ndarray) -> np.ndarray:
    return np.eye(len(state.weights))[labels]


def _with_rows_summed(state: State, rows: Bank) -> State:
    size = state.projection.shape[1]
    gram = np.zeros((size, size))
    class_sums = np.zeros((size, len(state.weights)))
    if state.gram.size:
        gram += state.gram
        class_sums[:, : state.class_sums.shape[1]] = state.class_sums
    for start in range(0, len(rows.labels), _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        hidden = _hidden(state, rows.features[part])
        gram += hidden.T @ hidden
        class_sums += hidden.T @ _targets(state, rows.labels[part])
    return state._replace(gram=gram, class_sums=class_sums)


def with_sums(state: State) -> State:
    return state if state.gram.size else _with_rows_summed(state, state.bank)


def _present_ridge(state: State) -> float:
    """Returns the ridge that the weights were solved with, from (G + ridge·I)W = Q."""
    weights = np.asarray(state.weights, np.float64).T[:, : state.class_sums.shape[1]]
    remainder = state.class_sums - state.gram @ weights
    return float(np.vdot(remainder, weights) / np.vdot(weights, weights))


class RanPac(WithBank[State], WithObjective[State]):
    options_type = RanPacOptions
    objective_type = AdapterObjective
    recipe: ClassVar = {"epochs": 20, "lr": 0.01, "batch_size": 48, "weight_decay": 0.0005}
    learns_online = None
    fixed_options = ("adapter_size", "projection_size")

    @property
    def _has_adapters(self) -> bool:
        return isinstance(self.backbone, ViT) and self.options.adapter_size > 0

    @property
    def has_plain_features(self) -> bool:
        return type(self).represent is RanPac.represent and not self._has_adapters

    def check(self) -> None:
        if not (self._has_adapters or type(self).objective_type is AdapterObjective):
            raise ExperimentError(
                f"{type(self).__name__} sets `objective_type`, but trains nothing without "
                "adapters. Choose a ViT as --backbone, and --adapter-size 1 or more."
            )

    def init(self, variables: Variables, key: jax.Array) -> State:
        size = self.options.projection_size
        projection = jax.random.normal(key, (self.backbone.feature_size, size), jnp.float32)
        weights = jnp.zeros((self.num_classes, size), jnp.float32)
        bank = Bank.empty(self.backbone.feature_size)
        return State(variables, None, projection, _NO_SUMS, _NO_SUMS, weights, bank)

    def layout(self, first_state: State, tasks_done: int) -> State:
        is_tuned = self._has_adapters and tasks_done > 0
        return first_state._replace(adapters=Adapters.placeholder() if is_tuned else None)

    def represent(self, state: State, batch: Batch) -> jax.Array:
        if state.adapters is None:
            return super().represent(state, batch)
        return adapted_features(self.backbone, state.backbone, state.adapters, batch.images)

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        if self._has_adapters and state.adapters is None:
            assert isinstance(self.backbone, ViT)
            size = self.options.adapter_size
            tuning_key, _ = jax.random.split(key)
            adapters = tune_adapters(
                self.backbone,
                state.backbone,
                size,
                self.num_classes,
                trainer,
                tuning_key,
                self.objective,
            )
            state = state._replace(adapters=adapters)
        new = self.new_rows(state, trainer)
        state = state._replace(bank=state.bank.joined(new))
        ridge = self._ridge(state, new)

        bank = state.bank
        if state.gram.size or len(bank.labels) >= self.options.projection_size:
            state = _with_rows_summed(state, new if state.gram.size else bank)
            weights = solve_ridge(state.gram, state.class_sums, ridge)
        else:  # The same solution then follows from a smaller system.
            hidden = _hidden(state, bank.features)
            weights = hidden.T @ solve_ridge(hidden @ hidden.T, _targets(state, bank.labels), ridge)
        return state._replace(weights=jnp.asarray(weights.T, jnp.float32))

    def _ridge(self, state: State, new: Bank) -> float:
        if self.options.by_task and len(new.labels):
            rows = new.rows(np.argsort(new.fingerprints, kind="stable"))
        elif state.bank.is_whole:  # Fingerprints shuffle the rows, whatever order they came in.
            order = np.argsort(state.bank.fingerprints, kind="stable")
            rows = state.bank.rows(order[:_ROWS_FOR_THE_RIDGE])
        else:
            return _present_ridge(state)
        return choose_ridge(_hidden(state, rows.features), _targets(state, rows.labels))

    def within(self, state: State, table: Table) -> State:
        """The sums mix all images, so one can be taken out only by summing the others anew."""
        smaller = super().within(state, table)
        if len(smaller.bank.labels) == len(state.bank.labels):
            return state
        return smaller._replace(gram=_NO_SUMS, class_sums=_NO_SUMS)

    def forgets_exactly(self, state: State, label: int) -> bool:
        has_tuned_on_it = self._has_adapters and label < self.tasks[0].stop
        return super().forgets_exactly(state, label) and not has_tuned_on_it

    def stripped(self, state: State) -> State:
        return super().stripped(with_sums(state))

    def for_prediction(self, state: State) -> State:
        nothing = np.zeros(0, np.float32)
        return super().for_prediction(state)._replace(gram=nothing, class_sums=nothing)

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        tunes = self._has_adapters and task.number == 0
        return Trains.phases(self, task, counts) if tunes else []

    def scores(self, state: State, features: jax.Array) -> Scores:
        hidden = _projected(features, state.projection)
        if self.options.cosine_scores:
            return Scores(cosines(hidden, state.weights))
        return Scores(hidden @ state.weights.T)
