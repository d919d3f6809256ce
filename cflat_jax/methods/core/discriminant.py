"""Linear discriminant analysis: each class is a Gaussian, and all share one covariance."""

from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

_TINY = 1e-12


class Discriminant(NamedTuple):
    """It scores NumPy and JAX arrays alike."""

    length_power: Any
    """1 if each row is scaled to unit length, and 0 if each column is scaled instead."""
    centre: Any
    spreads: Any
    """The columns' units."""
    means: Any
    """(classes, features), centred and in those units."""
    whitening: Any
    """(features, features). It makes the covariance within the classes the identity."""
    whitened_means: Any

    @classmethod
    def blank(cls, classes: int) -> Self:
        """Has the state's structure, and a row for each class."""
        row = np.zeros(0, np.float32)
        table = np.zeros((classes, 0), np.float32)
        return cls(np.ones((), np.float32), row, row, table, table[:0], table)

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, classes: int, by_length: bool) -> Self:
        """`by_length` suits embeddings. Columns with units of their own need the other way."""
        rows = _shortened(features.astype(np.float64), float(by_length))
        size = rows.shape[1]
        counts = np.bincount(labels, minlength=classes)
        means = np.zeros((classes, size))
        np.add.at(means, labels, rows)
        means /= np.maximum(counts, 1)[:, None]
        centre = rows.mean(0)
        spreads = np.ones(size) if by_length else rows.std(0)
        spreads = np.where(spreads > _TINY * np.abs(centre), spreads, 1)

        residuals = (rows - means[labels]) / spreads
        covariance = _shrunk_covariance(residuals, len(rows) - len(set(labels)))
        factor = scipy.linalg.cholesky(covariance, overwrite_a=True)
        whitening = scipy.linalg.solve_triangular(factor, np.eye(size))
        whitened_means = (means - centre) / spreads @ whitening
        # At unit length, the nearest mean is that with the highest cosine.
        plain_means = (_shortened(means, float(by_length)) - centre) / spreads
        fields = by_length, centre, spreads, plain_means, whitening, whitened_means
        return cls(*(np.asarray(field, np.float32) for field in fields))

    def scores(self, features: Any) -> tuple[Any, Any]:
        """Returns minus half the squared distances to the means: whitened, and plain."""
        rows = (_shortened(features, self.length_power) - self.centre) / self.spreads
        return _nearness(rows @ self.whitening, self.whitened_means), _nearness(rows, self.means)


def _shortened(rows: Any, power: Any) -> Any:
    squared_lengths = (rows * rows).sum(1, keepdims=True) + _TINY**2
    return rows * squared_lengths ** (-power / 2)


def _shrunk_covariance(residuals: np.ndarray, freedom: int) -> np.ndarray:
    """A round Gaussian counts for as many examples as there are features, so nothing is tuned."""
    size = residuals.shape[1]
    scatter = residuals.T @ residuals
    variance = np.trace(scatter) / (size * max(freedom, 1))
    # With one image of each class, any round covariance ranks the classes alike.
    scatter[np.diag_indices(size)] += size * (variance if variance > _TINY else 1)
    return scatter / (freedom + size)


def _nearness(rows: Any, means: Any) -> Any:
    return rows @ means.T - ((rows * rows).sum(1, keepdims=True) + (means * means).sum(1)) / 2
