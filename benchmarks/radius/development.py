"""The problems on which the rule and its constants were chosen."""

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.radius import problem
from benchmarks.radius.problem import Perceptron, Problem, Splits


def _digits() -> Splits:
    digits = load_digits()
    return Splits.of((np.float32(digits.images / 16), digits.target), train=600, validation=600)


def clean_digits() -> Problem:
    return problem.classification(Perceptron((128, 10)), _digits(), rate=3e-3)


def wrong_digits() -> Problem:
    data = problem.with_wrong_labels(_digits(), 0.36)
    return problem.classification(Perceptron((128, 128, 10)), data, rate=3e-3)


def rare_digit(label: int, kept: float) -> Problem:
    data = problem.one_against_the_rest(_digits(), label, kept)
    return problem.rare_class(Perceptron((64, 2)), data, rate=3e-3)


def digit_halves() -> Problem:
    return problem.matching(Perceptron((128, 32)), _digits(), rate=3e-3)


def digit_policy() -> Problem:
    return problem.policy(Perceptron((64, 10)), _digits(), tries=5, batch_size=64, rate=3e-3)


def waves(scale: float, noise: float) -> Problem:
    """A smooth function of eight inputs, with a deviation of about `scale`."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(3000, 8))
    smooth = np.sin(inputs @ rng.normal(0, 0.35, (8, 4))).sum(1, keepdims=True)
    targets = scale * (smooth / smooth.std() + rng.normal(0, noise, smooth.shape))
    data = Splits.of((np.float32(inputs), np.float32(targets)), train=1000, validation=1000)
    return problem.regression(Perceptron((64, 64, 1)), data, rate=3e-3)


def teacher() -> Problem:
    """A random network's classes, with so many rows that nothing is learned by heart."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(70_000, 16))
    logits = np.tanh(inputs @ rng.normal(0, 0.5, (16, 32))) @ rng.normal(size=(32, 10))
    data = Splits.of((np.float32(inputs), logits.argmax(1)), train=50_000, validation=10_000)
    return problem.classification(Perceptron((64, 64, 10)), data, rate=3e-3)
