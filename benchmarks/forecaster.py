"""SAMformer (Ilbert et al., ICML 2024) on ETTh1's hourly readings (Zhou et al., AAAI 2021)."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.radius.problem import Problem, Rows, Splits, regression

_PAST = 512
_MONTH = 720
_Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.glorot_uniform())


class Forecaster(nn.Module):
    """Takes windows of (channels, hours). Its one head attends across the channels."""

    horizon: int

    @nn.compact
    def __call__(self, past: jax.Array) -> jax.Array:
        gain = self.param("gain", nn.initializers.ones, (past.shape[1], 1))
        shift = self.param("shift", nn.initializers.zeros, (past.shape[1], 1))
        mean = past.mean(-1, keepdims=True)
        deviation = jnp.sqrt(past.var(-1, keepdims=True) + 1e-5)
        x = gain * (past - mean) / deviation + shift
        query, key, value = (_Dense(16)(x) for _ in range(3))
        attention = jax.nn.softmax(query @ key.mT / 4)
        x = x + _Dense(_PAST)(attention @ value)
        return (_Dense(self.horizon)(x) - shift) / gain * deviation + mean


def forecasting(file: Path, horizon: int) -> Problem:
    """Twelve months train, and four each validate and test."""
    series = np.loadtxt(file, np.float32, delimiter=",", skiprows=1, usecols=range(1, 8))
    trained = series[: 12 * _MONTH]
    series = (series - trained.mean(0)) / trained.std(0)

    def windows(first_month: int, end_month: int) -> Rows:
        hours = series[max(0, first_month * _MONTH - _PAST) : end_month * _MONTH]
        both = np.lib.stride_tricks.sliding_window_view(hours, _PAST + horizon, axis=0)
        return both[..., :_PAST], both[..., _PAST:]

    data = Splits(windows(0, 12), windows(12, 16), windows(16, 20))
    return regression(Forecaster(horizon), data, steps=2500)
