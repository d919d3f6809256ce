"""Turns scores into probabilities, and tells known images from unknown ones."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from cflat_jax.storage.results import Calibration

STRICTNESS = 0.05
"""The share of each class's own images that are taken for unknown, unless the user asks."""
_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_BINS = 10
_FEW = 5
"""What all classes have in common counts for as much as this many images of one."""
_LONE_SHORTFALL = 0.2
"""A class of one image cannot be measured. For the probe, its distances are this much longer."""
_LENGTH_MARGIN = 4


class HeldOut(NamedTuple):
    """Images that the model has not seen. A class that one cannot have scores minus infinity."""

    truth: np.ndarray
    own_scores: np.ndarray
    """Each one's score for its true class."""
    sampled_truth: np.ndarray
    sampled_scores: np.ndarray
    """All the scores of some of them."""

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray) -> "HeldOut":
        return cls(truth, scores[np.arange(len(truth)), truth], truth, scores)


def calibrated(held: HeldOut, lengths: np.ndarray | None = None) -> Calibration | None:
    """`lengths` are those of the known examples, if they are vectors."""
    count = len(held.truth)
    scores = held.sampled_scores
    if count < 2 or not (np.isfinite(held.own_scores).all() and np.isfinite(scores.max(1)).all()):
        return None
    centres, spreads, deviations = _usual_scores(held.own_scores, held.truth, scores.shape[1])
    # A new image falls below the k-th lowest of n with probability k / (n + 1).
    shares = [share for share in _SHARES if share * (count + 1) >= 1]
    shortfalls = np.quantile(deviations, shares, method="weibull").tolist()
    span = None
    if lengths is not None:
        span = float(lengths.min()) / _LENGTH_MARGIN, float(lengths.max()) * _LENGTH_MARGIN
    return Calibration(
        temperature=_temperature(scores, held.sampled_truth),
        images=count,
        centres=centres.tolist(),
        spreads=spreads.tolist(),
        shortfalls=list(zip(shares, shortfalls, strict=True)),
        lengths=span,
    )


def lengths_of(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors.astype(np.float64), axis=1)


def _usual_scores(
    scores: np.ndarray, truth: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each class's centre and spread, and each score's deviation from those of the others.

    A class with few images leans on what all classes have in common, and gets a wider spread.
    """
    scores = scores.astype(np.float64)
    counts = np.bincount(truth, minlength=classes)
    means = np.bincount(truth, scores, classes) / np.maximum(counts, 1)
    residuals = scores - means[truth]
    squares = np.bincount(truth, residuals**2, classes)
    freedom = len(scores) - np.count_nonzero(counts)
    within = (squares.sum() / freedom if freedom else scores.var()) or 1e-12
    overall = means[counts > 0].mean()
    # A few classes may be alike by chance, while one that was not measured is not.
    between = max(means[counts > 0].var(), within)

    def expected(n: np.ndarray, mean: np.ndarray, sum_of_squares: np.ndarray) -> np.ndarray:
        trust = n * between / (n * between + within)
        variance = (sum_of_squares + _FEW * within) / (np.maximum(n - 1, 0) + _FEW - 2)
        spread = np.sqrt(variance + (1 - trust) * between)
        return np.array([overall + trust * (mean - overall), spread])

    others = counts[truth] - 1
    shift = residuals / np.maximum(others, 1)
    left = np.maximum(squares[truth] - residuals * (residuals + shift), 0)
    centre, spread = expected(others, means[truth] - shift, left)
    centres, spreads = expected(counts, means, squares)
    centres[counts == 0] -= _LONE_SHORTFALL * abs(overall)
    return centres, spreads, (scores - centre) / spread


def least_images(strictness: float) -> int:
    """With fewer held-out images, no threshold can be expected to refuse so small a share."""
    share = max(share for share in _SHARES if share <= strictness)
    return round(np.ceil(1 / share - 1))


def thresholds(calibration: Calibration | None, strictness: float) -> np.ndarray | None:
    """Returns what an image has to score for some class to be known, or None if that is unclear."""
    if calibration is None:
        return None
    if calibration.threshold is not None:
        return np.array(calibration.threshold) if strictness == STRICTNESS else None
    if not calibration.shortfalls or strictness < calibration.shortfalls[0][0]:
        return None
    deviation = np.interp(strictness, *np.transpose(calibration.shortfalls))
    return np.array(calibration.centres) + deviation * np.array(calibration.spreads)


def _temperature(scores: np.ndarray, truth: np.ndarray) -> float:
    """Minimises the cross-entropy, with all classes equally likely.

    As in Platt's scaling, the true class gets (n + 1) / (n + 2), so that a few images without a
    mistake do not make the model certain.
    """
    count = len(truth)
    weights = 1 / np.maximum(np.bincount(truth)[truth], _FEW)
    gaps = scores.astype(np.float64) - scores.max(1, keepdims=True)
    is_rival = np.isfinite(gaps)
    is_rival[np.arange(count), truth] = False
    rivals = np.where(is_rival, gaps, 0).sum(1) / np.maximum(is_rival.sum(1), 1)
    targets = ((count + 1) * gaps[np.arange(count), truth] + rivals) / (count + 2)
    unit = -gaps[np.isfinite(gaps)].mean() or 1.0

    def cross_entropy(log_temperature: float) -> float:
        temperature = unit * np.exp(log_temperature)
        losses = scipy.special.logsumexp(gaps / temperature, 1) - targets / temperature
        return np.average(losses, weights=weights)

    best = scipy.optimize.minimize_scalar(cross_entropy, bounds=(-8, 8), method="bounded")
    return float(unit * np.exp(best.x))


def probabilities(scores: np.ndarray, calibration: Calibration) -> np.ndarray:
    return scipy.special.softmax(scores.astype(np.float64) / calibration.temperature, axis=1)


def calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the mean gap between probability and accuracy in ten bins, in points."""
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    gaps = np.bincount(bins, confidence - is_correct)
    return round(100 * float(np.abs(gaps).sum()) / len(confidence), 2)
