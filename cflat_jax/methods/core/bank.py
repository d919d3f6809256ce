"""The frozen features of every image learned, from which a classifier can be made anew."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cflat_jax.training.trainer import Trainer


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scales each row to unit length, in float64. A row of zeros stays as it is."""
    rows = rows.astype(np.float64)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


class Bank(NamedTuple):
    """The frozen features of every image learned, each with its label."""

    features: np.ndarray
    labels: np.ndarray
    fingerprints: np.ndarray
    is_whole: np.ndarray
    """False once it has been stripped, or if the run began before it kept one. It stays empty."""

    @classmethod
    def empty(cls, feature_size: int, is_whole: bool = True) -> Self:
        features = np.zeros((0, feature_size), np.float32)
        return cls(features, np.zeros(0, np.int32), np.zeros(0, np.int64), np.array(is_whole))

    def stripped(self) -> Self:
        return self.empty(self.features.shape[1], is_whole=False)

    def rows(self, chosen: np.ndarray) -> Self:
        return self._replace(
            features=self.features[chosen],
            labels=self.labels[chosen],
            fingerprints=self.fingerprints[chosen],
        )

    def after(self, trainer: Trainer, indices: np.ndarray, features: np.ndarray) -> Self:
        """Gives up the images that the task withdraws, and adds those at `indices`."""
        if not self.is_whole:
            return self
        withdrawn = trainer.fingerprints[trainer.withdrawn.indices]
        kept = self.rows(~np.isin(self.fingerprints, withdrawn))
        return kept._replace(
            features=np.concatenate([kept.features, features], dtype=np.float32),
            labels=np.concatenate([kept.labels, trainer.labels[indices]]),
            fingerprints=np.concatenate([kept.fingerprints, trainer.fingerprints[indices]]),
        )

    def without(self, labels: Sequence[int]) -> Self:
        return self.rows(~np.isin(self.labels, labels))
