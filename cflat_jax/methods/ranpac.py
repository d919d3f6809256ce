"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on random projections of features.

Only a ViT's adapters train by gradient, in the first task, so only there does the optimizer matter.
The sums are kept in float64, where the reference has float32: the Gram matrix is often singular.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.adapter_tuning import AdapterOptions, adapted_features, tune_adapters
from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.base import UNTOUCHED, Method, Scores
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import Variables, features_of
from cflat_jax.models.heads import cosines
from cflat_jax.models.vit import ViT
from cflat_jax.options import Count
from cflat_jax.training.trainer import Trainer

_RIDGES = 10.0 ** np.arange(-8, 9)
_ROWS_AT_A_TIME = 4096


class RanPacOptions(AdapterOptions):
    projection_size: Count = 10_000
    """The number of random features. Default: 10,000 for ranpac, and 5,000 for anacp."""
    cosine_scores: bool = True
    """Normalise each class's weights, as PILOT does and the authors' code does not. Default: on."""


class State(NamedTuple):
    backbone: Variables
    adapters: Adapters | None
    projection: jax.Array
    gram: np.ndarray
    """ΣHᵀH over all tasks."""
    class_sums: np.ndarray
    """ΣHᵀY."""
    weights: jax.Array
    """(classes, projections)."""
    bank: Bank
    """The sums mix all classes, so a class can be taken out only by summing the others anew."""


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


class RanPac(Method[State]):
    options_type = RanPacOptions
    wants_pretrained = True
    recipe: ClassVar = {"epochs": 20, "lr": 0.01, "batch_size": 48, "weight_decay": 0.0005}
    learns_later = "any classes"
    fixed_options = ("adapter_size", "projection_size")

    @property
    def _has_adapters(self) -> bool:
        return isinstance(self.backbone, ViT) and self.options.adapter_size > 0

    def init(self, variables: Variables, key: jax.Array) -> State:
        size = self.options.projection_size
        classes = self.num_classes
        projection = jax.random.normal(key, (self.backbone.feature_size, size), jnp.float32)
        sums = np.zeros((size, size)), np.zeros((size, classes))
        weights = jnp.zeros((classes, size), jnp.float32)
        bank = Bank.empty(self.backbone.feature_size)
        return State(variables, None, projection, *sums, weights, bank)

    def layout(self, first_state: State, tasks_done: int) -> State:
        is_tuned = self._has_adapters and tasks_done > 0
        return first_state._replace(adapters=Adapters.placeholder() if is_tuned else None)

    def _hidden(self, state: State, batch: Batch) -> jax.Array:
        network = "adapted" if self._has_adapters else UNTOUCHED
        features = self.once(network, lambda: self.represent(state, batch))
        return _projected(features, state.projection)

    def represent(self, state: State, batch: Batch) -> jax.Array:
        if state.adapters is None:
            return features_of(self.backbone, state.backbone, batch.images)
        return adapted_features(self.backbone, state.backbone, state.adapters, batch.images)

    def stripped(self, state: State) -> State:
        return state._replace(bank=state.bank.stripped())

    def for_prediction(self, state: State) -> State:
        nothing = np.zeros(0, np.float32)
        return self.stripped(state)._replace(gram=nothing, class_sums=nothing)

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        if self._has_adapters and state.adapters is None:
            assert isinstance(self.backbone, ViT)
            size = self.options.adapter_size
            tuning_key, _ = jax.random.split(key)
            adapters = tune_adapters(
                self.backbone, state.backbone, size, self.num_classes, trainer, tuning_key
            )
            state = state._replace(adapters=adapters)
        # Shuffled by content, so that `forget` can choose the ridge on the same split.
        indices = trainer.new_indices
        indices = indices[np.argsort(trainer.fingerprints[indices], kind="stable")]
        features = trainer.map(lambda batch: self.represent(state, batch), indices)
        hidden = self._hidden_rows(state, features)
        targets = np.eye(self.num_classes)[trainer.labels[indices]]

        # A relabelled image is in the Gram matrix already, and only changes its class's sum.
        moved, former_labels = trainer.withdrawn
        is_moved = np.isin(indices, moved)
        fresh = hidden[~is_moved] if is_moved.any() else hidden
        signed_targets = targets.copy()
        for index, label in zip(moved, former_labels, strict=True):
            signed_targets[indices == index, label] -= 1
        state = state._replace(
            gram=state.gram + fresh.T @ fresh,
            class_sums=state.class_sums + hidden.T @ signed_targets,
            bank=state.bank.after(trainer, indices, features),
        )
        return self._solved(state, choose_ridge(hidden, targets))

    def forget(self, state: State, labels: Sequence[int]) -> State:
        if not state.bank.is_whole:
            return state
        bank = state.bank.without(labels)
        gram = np.zeros_like(state.gram)
        class_sums = np.zeros_like(state.class_sums)
        for task in self.tasks:
            of_task = bank.rows((task.start <= bank.labels) & (bank.labels < task.stop))
            if len(of_task.labels):
                hidden = self._hidden_rows(state, of_task.features)
                targets = np.eye(self.num_classes)[of_task.labels]
                gram += hidden.T @ hidden
                class_sums += hidden.T @ targets
        state = state._replace(gram=gram, class_sums=class_sums, bank=bank)
        return self._solved(state, choose_ridge(hidden, targets))

    def forgets_exactly(self, state: State, label: int) -> bool:
        has_tuned_on_it = self._has_adapters and label < self.tasks[0].stop
        return bool(state.bank.is_whole) and not has_tuned_on_it

    def _hidden_rows(self, state: State, features: np.ndarray) -> np.ndarray:
        parts = np.split(features, range(_ROWS_AT_A_TIME, len(features), _ROWS_AT_A_TIME))
        hidden = [np.asarray(_projected(part, state.projection)) for part in parts]
        return np.concatenate(hidden, dtype=np.float64)

    def _solved(self, state: State, ridge: float) -> State:
        weights = solve_ridge(state.gram, state.class_sums, ridge).T
        return state._replace(weights=jnp.asarray(weights, jnp.float32))

    def phases(self, task: Task, counts: np.ndarray) -> list[tuple[int, int | None]]:
        return super().phases(task, counts) if self._has_adapters and task.number == 0 else []

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        hidden = self._hidden(state, batch)
        if self.options.cosine_scores:
            return Scores(cosines(hidden, state.weights))
        return Scores(hidden @ state.weights.T)
