"""Means with their intervals, and differences between runs that share class order and seed."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from cflat_jax.report.cells import Number

if TYPE_CHECKING:  # `cflat_jax.compare_optimizers` has to work with JAX and Optax alone.
    from cflat_jax.storage.results import Results


def order_of(run: Results) -> Hashable:
    return run.config.get("order_seed"), *run.class_names


def repeat_of(run: Results) -> Hashable:
    return order_of(run), run.config["seed"]


def pairs(runs: Sequence[Results], baseline: Sequence[Results]) -> list[tuple[Results, Results]]:
    """A run without a partner is left out."""
    return [(a, b) for a, b in itertools.product(runs, baseline) if repeat_of(a) == repeat_of(b)]


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half of Student's 95% interval. One sample has none."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        from scipy.special import stdtrit

        count = len(samples)
        if count == 1:
            return cls(samples[0], None)
        spread = np.std(samples, ddof=1) / count**0.5
        return cls(float(np.mean(samples)), stdtrit(count - 1, 0.975) * spread)

    @classmethod
    def over(cls, runs: Sequence[Results], values: Sequence[float]) -> Self:
        """The seeds of one class order are not independent, so with several each is one sample."""
        by_order: dict[Hashable, list[float]] = {}
        for run, value in zip(runs, values, strict=True):
            by_order.setdefault(order_of(run), []).append(value)
        means = [float(np.mean(values_of_order)) for values_of_order in by_order.values()]
        return cls.of(means if len(means) > 1 else values)

    @classmethod
    def of_gap(cls, paired: Sequence[tuple[Results, Results]], metric: str) -> Self:
        gaps = [getattr(a, metric) - getattr(b, metric) for a, b in paired]
        return cls.over([a for a, _ in paired], gaps)

    @property
    def is_noise(self) -> bool:
        """Whether the interval of a difference holds zero."""
        return self.margin is not None and abs(self.mean) <= self.margin + 1e-9

    @property
    def verdict(self) -> str:
        """Of a difference."""
        if self.margin is None:
            return "needs more seeds"
        if self.is_noise:
            return "within noise"
        return "better" if self.mean > 0 else "worse"

    def cell(self, style: str = "+.2f") -> Number:
        if self.margin is None:
            return Number(self.mean, style)
        return Number(self.mean, style, interval=(self.mean - self.margin, self.mean + self.margin))
