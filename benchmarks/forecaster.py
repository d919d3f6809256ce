"""SAMformer (Ilbert et al., ICML 2024) on ETTh1's hourly readings (Zhou et al., AAAI 2021)."""

import csv
import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.radius.problem import Problem, Rows, Splits, regression
from cflat_jax.errors import ExperimentError, reading_file

_PAST = 512
_MONTH = 720
_COLUMNS = ("HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT")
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


def readings(file: Path) -> np.ndarray:
    """Returns the file's seven columns, as (hours, 7)."""
    with reading_file(file, "Give ETTh1.csv as CSV in UTF-8."):
        lines = file.read_text("utf-8-sig").splitlines()
    above = next((n for n, line in enumerate(lines) if _COLUMNS[0] in line.upper()), len(lines))
    head = "".join(lines[above : above + 1])
    table = csv.DictReader(lines[above:], delimiter=max(",;\t", key=head.count))
    table.fieldnames = [name.strip().upper() for name in table.fieldnames or ()]
    if not set(_COLUMNS) <= set(table.fieldnames):
        raise ExperimentError(f"A line of {file} has to name the columns {', '.join(_COLUMNS)}.")
    hours = []
    for row in table:
        cells = [(row[name] or "").strip().replace(",", ".") for name in _COLUMNS]
        try:
            hours += [np.asarray_chkfinite(cells, np.float32)] if any(cells) else []
        except ValueError:
            line = above + table.line_num
            message = f"Line {line} of {file} should have seven numbers, but has {cells}."
            raise ExperimentError(message) from None
    return np.array(hours)


def forecasting(file: Path, horizon: int) -> Problem:
    """Twelve months train, and four each validate and test."""
    series = readings(file)
    if len(series) < 20 * _MONTH:
        raise ExperimentError(f"{file} has {len(series):,} hours, where {20 * _MONTH:,} are used.")
    trained = series[: 12 * _MONTH]
    series = (series - trained.mean(0)) / trained.std(0)

    def windows(first_month: int, end_month: int) -> Rows:
        hours = series[max(0, first_month * _MONTH - _PAST) : end_month * _MONTH]
        both = np.lib.stride_tricks.sliding_window_view(hours, _PAST + horizon, axis=0)
        return both[..., :_PAST], both[..., _PAST:]

    data = Splits(windows(0, 12), windows(12, 16), windows(16, 20))
    return regression(Forecaster(horizon), data, steps=2500)
