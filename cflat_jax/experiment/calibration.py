"""Turns scores into probabilities, and tells known images from unknown ones."""

import numpy as np
import scipy.optimize
import scipy.special

from cflat_jax.storage.results import Calibration

LEAST_IMAGES = 19
"""With fewer, no threshold can be expected to keep 19 of 20 known images."""
_BINS = 10


def calibrated(scores: np.ndarray, truth: np.ndarray) -> Calibration | None:
    """Fits both on held-out images. A class that an image cannot have scores minus infinity."""
    count = len(truth)
    if count < 2 or not np.isfinite(scores[np.arange(count), truth]).all():
        return None
    if not np.isfinite(scores.max(1)).all():
        return None
    # A new image of a known class falls below the k-th lowest of n with probability k / (n + 1).
    rank = (count + 1) // (LEAST_IMAGES + 1)
    threshold = float(np.sort(scores.max(1))[rank - 1]) if rank else None
    return Calibration(temperature=_temperature(scores, truth), threshold=threshold, images=count)


def _temperature(scores: np.ndarray, truth: np.ndarray) -> float:
    """Minimises the cross-entropy. As in Platt's scaling, the true class gets (n + 1) / (n + 2), so
    that a few images without a mistake do not make the model certain.
    """
    count = len(truth)
    gaps = scores.astype(np.float64) - scores.max(1, keepdims=True)
    is_rival = np.isfinite(gaps)
    is_rival[np.arange(count), truth] = False
    rivals = np.where(is_rival, gaps, 0).sum(1) / np.maximum(is_rival.sum(1), 1)
    expected_gap = ((count + 1) * gaps[np.arange(count), truth] + rivals).mean() / (count + 2)
    unit = -gaps[np.isfinite(gaps)].mean() or 1.0

    def cross_entropy(log_temperature: float) -> float:
        temperature = unit * np.exp(log_temperature)
        return scipy.special.logsumexp(gaps / temperature, 1).mean() - expected_gap / temperature

    best = scipy.optimize.minimize_scalar(cross_entropy, bounds=(-8, 8), method="bounded")
    return float(unit * np.exp(best.x))


def probabilities(scores: np.ndarray, calibration: Calibration) -> np.ndarray:
    return scipy.special.softmax(scores.astype(np.float64) / calibration.temperature, axis=1)


def calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the mean gap between probability and accuracy in ten bins, in points."""
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    gaps = np.bincount(bins, confidence - is_correct)
    return round(100 * float(np.abs(gaps).sum()) / len(confidence), 2)
