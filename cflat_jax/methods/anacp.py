"""AnaCP (Momeni et al., NeurIPS 2025): a projection that draws each class towards its own target.

Ridge regressions on random features map each image to its class's target. A last one classifies
the mapped features, and is fitted to samples from the classes' Gaussians. Nothing is trained: the
paper's adaptation of the backbone to the first task is left out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from cflat_jax.methods.core.bank import Bank, unit_rows
from cflat_jax.methods.core.refitting import Refitting
from cflat_jax.methods.ranpac import ByTaskOptions, solve_ridge
from cflat_jax.models.heads import normalise
from cflat_jax.options import Count, Positive

_ROWS_AT_A_TIME = 4096
_FIRST_VARIANCE = 1e-4
"""Added to the first task's covariance, which makes all later ones invertible too."""


class AnaCPOptions(ByTaskOptions):
    projection_size: Count = 5000
    """The number of random features. Default: 10,000 for ranpac, and 5,000 for anacp."""
    projection_heads: Count = 3
    """How many projections are averaged."""
    ridge: Positive = 100.0
    """The penalty on the weights of each regression."""
    samples_per_class: Count = 100
    """How many features are drawn for each class, to fit the classifier."""


class Projector(NamedTuple):
    draws: Any
    """(heads + 1, features, random features). The last is the classifier's."""
    seed: Any
    """It decides the samples."""
    projections: Any
    """(heads, random features, features)."""
    weights: Any
    """(random features, classes)."""

    def scores(self, features: Any) -> tuple[jax.Array]:
        def hidden(rows: jax.Array, number: int) -> jax.Array:
            return jax.nn.gelu(rows @ self.draws[number], approximate=False)

        heads = len(self.projections)
        rows = normalise(features)
        mapped = [normalise(hidden(rows, head) @ self.projections[head]) for head in range(heads)]
        return (hidden(sum(mapped[1:], mapped[0]) / heads, heads) @ self.weights,)


def _hidden(rows: np.ndarray, draws: np.ndarray) -> np.ndarray:
    mixed = rows @ draws
    return mixed * scipy.special.ndtr(mixed)  # GELU.


def _in_parts(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    parts = np.split(rows, range(_ROWS_AT_A_TIME, len(rows), _ROWS_AT_A_TIME))
    return np.concatenate([function(part) for part in parts])


def _regression(
    rows: np.ndarray, draws: np.ndarray, targets: np.ndarray, ridge: float
) -> np.ndarray:
    """Returns the ridge regression of the targets on the rows' random features."""
    size = draws.shape[1]
    if len(rows) < size:  # The same solution then follows from a smaller system.
        hidden = _hidden(rows, draws)
        return hidden.T @ solve_ridge(hidden @ hidden.T, targets, ridge)
    gram = np.zeros((size, size))
    sums = np.zeros((size, targets.shape[1]))
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        hidden = _hidden(rows[part], draws)
        gram += hidden.T @ hidden
        sums += hidden.T @ targets[part]
    return solve_ridge(gram, sums, ridge)


def _targets(means: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Moves the whitened class means apart, by adding 1 to each of their singular values."""
    variances, axes = np.linalg.eigh(covariance)
    whitening = axes / np.sqrt(variances + 1e-8) @ axes.T
    centre = means.mean(0)
    left, values, right = np.linalg.svd((means - centre) @ whitening, full_matrices=False)
    # Centring leaves one singular value at 0, and rounding alone would decide its direction.
    spread = np.where(values > 1e-6, values + 1, 0)
    return unit_rows(left * spread @ right @ whitening + centre)


class AnaCP(Refitting):
    options_type = AnaCPOptions
    learns_online = "with tasks"
    fixed_options = ("projection_size", "projection_heads")

    def blank(self, key: jax.Array) -> Projector:
        draw_key, seed_key = jax.random.split(key)
        options = self.options
        shape = options.projection_heads + 1, self.backbone.feature_size, options.projection_size
        draws = jax.random.normal(draw_key, shape, jnp.float32)
        nothing = np.zeros(0, np.float32)
        return Projector(draws, jax.random.bits(seed_key), nothing, nothing)

    def fit(self, bank: Bank, like: Projector) -> Projector:
        ridge = self.options.ridge
        *head_draws, last_draws = np.asarray(like.draws, np.float64)
        rows = unit_rows(bank.features)
        labels, places = np.unique(bank.labels, return_inverse=True)
        means = np.array([rows[places == place].mean(0) for place in range(len(labels))])
        covariance = self._covariance(rows - means[places], bank.labels)

        targets = _targets(means, covariance)[places]
        projections = [_regression(rows, draws, targets, ridge) for draws in head_draws]

        def mapped(rows: np.ndarray) -> np.ndarray:
            pairs = zip(head_draws, projections, strict=True)
            return np.mean([unit_rows(_hidden(rows, draws) @ to) for draws, to in pairs], 0)

        order = np.arange(len(labels))
        if not self.options.by_task:  # A class gets the same samples, whenever it was learned.
            order = np.argsort([bank.fingerprints[places == place].min() for place in order])
        sampled = np.repeat(order, self.options.samples_per_class)
        noise = np.random.default_rng(int(like.seed)).normal(size=(len(sampled), rows.shape[1]))
        samples = means[sampled] + noise @ np.linalg.cholesky(covariance).T
        one_hot = labels[sampled, None] == np.arange(self.num_classes)
        weights = _regression(_in_parts(mapped, samples), last_draws, one_hot.astype(float), ridge)
        return like._replace(
            projections=np.array(projections, np.float32), weights=weights.astype(np.float32)
        )

    def _covariance(self, residuals: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """With `by_task`, it averages those of the tasks in a way that favours early ones."""
        parts = [residuals]
        if self.options.by_task:
            parts = [residuals[(t.start <= labels) & (labels < t.stop)] for t in self.tasks]
        first, *later = (rows for rows in parts if len(rows))
        count = len(first)
        covariance = first.T @ first / count + _FIRST_VARIANCE * np.eye(first.shape[1])
        for rows in later:
            count += len(rows)
            covariance = (count * covariance + rows.T @ rows) / (count + len(rows))
        return covariance
