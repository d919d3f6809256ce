"""The discriminant against the textbook's formula, and its folds."""

import numpy as np
import scipy.spatial

from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.discriminant import Discriminant
from cflat_jax.methods.core.refitting import folds_of


def test_scores_are_mahalanobis_distances_under_the_shrunk_covariance():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 5)) @ rng.normal(size=(5, 5)) + 1
    labels = np.arange(30) % 3
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    means = np.array([units[labels == c].mean(0) for c in range(3)])
    pooled = np.mean([np.cov(units[labels == c].T) for c in range(3)], 0)
    shrunk = (27 * pooled + 5 * np.trace(pooled) / 5 * np.eye(5)) / (27 + 5)
    distances = scipy.spatial.distance.cdist(units, means, "mahalanobis", VI=np.linalg.inv(shrunk))
    cosines = 1 - scipy.spatial.distance.cdist(rows, means, "cosine")

    whitened, plain = Discriminant.fit(rows, labels, 3, by_length=True).scores(rows)
    np.testing.assert_allclose(whitened, -(distances**2) / 2, atol=1e-4)
    np.testing.assert_allclose(plain, cosines - 1, atol=1e-5)


def test_copies_share_a_fold_and_no_class_is_ever_held_out_whole():
    labels = np.array([0, 0, 0, 1, 1, 2, 3, 3])
    marks = np.array([5, 9, 5, 4, 7, 8, 6, 6])
    folds = folds_of(Bank(np.zeros((8, 1)), labels, marks, np.array(True)))
    assert folds.tolist() == [5, 6, 5, 4, 5, -1, -1, -1]
