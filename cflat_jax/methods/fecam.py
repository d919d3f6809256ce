"""FeCAM (Goswami et al., NeurIPS 2023): each class has a mean and a correlation matrix of its own.

This is the authors' version for a pretrained network, which trains nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from cflat_jax.methods.core.bank import Bank, unit_rows
from cflat_jax.methods.core.refitting import Refitting
from cflat_jax.models.heads import normalise
from cflat_jax.options import Options, Positive


class FeCAMOptions(Options):
    shrinkage: Positive = 1.0
    """A class's mean variance times this is added to each of its variances. A class with few
    images needs more."""


class ClassGaussians(NamedTuple):
    whitening: Any
    """(classes, features, features). Each makes its class's correlation matrix the identity."""
    whitened_means: Any
    """(classes, features)."""

    def scores(self, features: Any) -> tuple[jax.Array]:
        """Returns minus the squared Mahalanobis distances."""
        whitened = jnp.einsum("bf,cfg->bcg", normalise(features), self.whitening)
        return (-jnp.square(whitened - self.whitened_means).sum(2),)


def _whitening(rows: np.ndarray, shrinkage: float) -> np.ndarray:
    """Returns W such that W·Wᵀ is the inverse of the rows' shrunk correlation matrix."""
    size = rows.shape[1]
    centred = rows - rows.mean(0)
    scatter = centred.T @ centred  # A covariance's divisor would cancel in the correlations.
    mean_variance = np.trace(scatter) / size
    if mean_variance < 1e-20:  # The class has a single image, or only copies of it.
        return np.eye(size)
    scatter[np.diag_indices(size)] += shrinkage * mean_variance
    spreads = np.sqrt(np.diag(scatter))
    factor = scipy.linalg.cholesky(scatter / np.outer(spreads, spreads))
    return scipy.linalg.solve_triangular(factor, np.eye(size))


class FeCAM(Refitting):
    options_type = FeCAMOptions
    draws_at_random = False

    def blank(self, key: jax.Array) -> ClassGaussians:
        return ClassGaussians(np.zeros((0, 0, 0), np.float32), np.zeros((0, 0), np.float32))

    def fit(self, bank: Bank, like: ClassGaussians) -> ClassGaussians:
        size = self.backbone.feature_size
        whitening = np.zeros((self.num_classes, size, size), np.float32)
        # A class without images is then further from every image than any other class is.
        whitened_means = np.full((self.num_classes, size), 10, np.float32)
        for label in np.unique(bank.labels):
            rows = unit_rows(bank.features[bank.labels == label])
            whitening[label] = _whitening(rows, self.options.shrinkage)
            whitened_means[label] = rows.mean(0) @ whitening[label]
        return ClassGaussians(whitening, whitened_means)
