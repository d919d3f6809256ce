"""RanPAC (McDonnell et al., NeurIPS 2023): ridge regression on random projections of features.

Only a ViT's adapters train by gradient, in the first task, so only there does the optimizer matter.
The sums are kept in float64, where the reference has float32: the Gram matrix is often singular.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.adapter_tuning import AdapterOptions, adapted_features, tune_adapters
from cflat_jax.methods.core.base import UNTOUCHED, Method, Scores
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import Variables, features_of
from cflat_jax.models.heads import cosines
from cflat_jax.models.vit import ViT
from cflat_jax.options import Count
from cflat_jax.training.trainer import Trainer

_RIDGES = 10.0 ** np.arange(-8, 9)


class RanPacOptions(AdapterOptions):
    projection_size: Count = 10_000
    """Number of random features."""
    cosine_scores: bool = True
    """Normalise each class's weights, as PILOT does and the original code does not."""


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
        return State(variables, None, projection, *sums, jnp.zeros((classes, size), jnp.float32))

    def layout(self, first_state: State, tasks_done: int) -> State:
        is_tuned = self._has_adapters and tasks_done > 0
        return first_state._replace(adapters=Adapters.placeholder() if is_tuned else None)

    def _hidden(self, state: State, batch: Batch) -> jax.Array:
        network = "adapted" if self._has_adapters else UNTOUCHED
        features = self.once(network, lambda: self.represent(state, batch))
        return jax.nn.relu(features @ state.projection)

    def represent(self, state: State, batch: Batch) -> jax.Array:
        if state.adapters is None:
            return features_of(self.backbone, state.backbone, batch.images)
        return adapted_features(self.backbone, state.backbone, state.adapters, batch.images)

    def for_prediction(self, state: State) -> State:
        return state._replace(gram=np.zeros(0, np.float32), class_sums=np.zeros(0, np.float32))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        tuning_key, order_key = jax.random.split(key)
        if self._has_adapters and state.adapters is None:
            assert isinstance(self.backbone, ViT)
            size = self.options.adapter_size
            classes = self.num_classes
            adapters = tune_adapters(
                self.backbone, state.backbone, size, classes, trainer, tuning_key
            )
            state = state._replace(adapters=adapters)
        indices = np.random.default_rng(int(jax.random.bits(order_key))).permutation(
            trainer.new_indices
        )
        hidden = trainer.map(lambda batch: self._hidden(state, batch), indices).astype(np.float64)
        targets = np.eye(self.num_classes)[trainer.labels[indices]]
        gram = state.gram + hidden.T @ hidden
        class_sums = state.class_sums + hidden.T @ targets
        weights = solve_ridge(gram, class_sums, choose_ridge(hidden, targets)).T
        return state._replace(
            gram=gram, class_sums=class_sums, weights=jnp.asarray(weights, jnp.float32)
        )

    def phases(self, task: Task, counts: np.ndarray) -> list[tuple[int, int | None]]:
        return super().phases(task, counts) if self._has_adapters and task.number == 0 else []

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        hidden = self._hidden(state, batch)
        if self.options.cosine_scores:
            return Scores(cosines(hidden, state.weights))
        return Scores(hidden @ state.weights.T)
