"""The discriminant against the textbook's formula, and its folds."""

import numpy as np
import pytest
import scipy.spatial

from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.discriminant import Discriminant
from cflat_jax.methods.core.near_copies import scenes_of
from cflat_jax.methods.core.refitting import folds_of


@pytest.mark.parametrize("size", [5, 80])
def test_scores_are_mahalanobis_distances_under_the_shrunk_covariance(size):
    """With more features than rows, the discriminant holds only the axes that they span."""
    rng = np.random.default_rng(0)
    rows, fresh = rng.normal(size=(2, 30, size)) @ rng.normal(size=(size, size)) + 1
    labels = np.repeat([0, 1, 2], [20, 8, 2])
    units, fresh_units = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, fresh))
    means = np.array([units[labels == c].mean(0) for c in range(3)])
    pooled = sum((sum(labels == c) - 1) * np.cov(units[labels == c].T) for c in range(3)) / 27
    shrunk = (27 * pooled + np.trace(pooled) * np.eye(size)) / (27 + size)
    inverse = np.linalg.inv(shrunk)
    distances = scipy.spatial.distance.cdist(fresh_units, means, "mahalanobis", VI=inverse)
    cosines = 1 - scipy.spatial.distance.cdist(fresh, means, "cosine")

    fitted = Discriminant.fit(rows, labels, np.bincount(labels), by_length=True)
    whitened, plain = fitted.scores(fresh)
    leniency = 1 + 1 / np.array([20.5, 8.5, 2.5])
    np.testing.assert_allclose(whitened, -(distances**2) / 2 / leniency, atol=1e-4)
    np.testing.assert_allclose(plain, cosines - 1, atol=1e-5)
    assert fitted.whitening.shape == (size, min(size, 33))


def test_copies_share_a_fold_and_no_class_is_ever_held_out_whole():
    labels = np.array([0, 0, 0, 1, 1, 2, 3, 3])
    marks = np.array([5, 9, 5, 4, 7, 8, 6, 6])
    folds = folds_of(labels, marks)
    assert folds.tolist() == [5, 6, 5, 4, 5, -1, -1, -1]


def scenes(rows, labels):
    marks = np.random.default_rng(1).permutation(len(rows))
    return scenes_of(Bank(rows.astype(np.float32), labels, marks, np.array(True)))


def test_shots_of_a_scene_are_found_beside_single_images():
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(24), [4, 1, 2, 1, 9, 1] * 4)
    rows = rng.normal(size=(24, 100))[truth] + 0.3 * rng.normal(size=(len(truth), 100))
    found = scenes(rows, truth // 12)
    np.testing.assert_array_equal(found[:, None] == found, truth[:, None] == truth)


@pytest.mark.parametrize("size", [2, 16, 100])
def test_unrelated_rows_are_no_near_copies(size):
    rows = np.random.default_rng(0).normal(size=(600, size))
    assert len(set(scenes(rows, np.arange(600) % 3))) >= 594


def test_dense_class_is_no_scene_for_lying_apart_from_its_wrong_labels():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 40)) + 0.3 * rng.normal(size=(200, 40))
    rows[:6] += 20 * rng.normal(size=(6, 40))
    assert np.unique(scenes(rows, np.arange(200) % 2), return_counts=True)[1].max() < 10
