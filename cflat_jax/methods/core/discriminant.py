"""Linear discriminant analysis: each class is a Gaussian, and all share one covariance."""

from typing import Any, NamedTuple, Self

import numpy as np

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
    """(features, axes). It makes the covariance within the classes the identity, along as many
    axes as the rows span."""
    whitened_means: Any
    variances: Any
    """Along those axes."""
    outer_precision: Any
    """One over the variance along all other axes, or 0 if there are none."""
    leniency: Any
    """Each class's distances are divided by it. The mean of a few images is itself far from the
    true one, so without it a small class would lose its images to large ones."""

    @classmethod
    def blank(cls, classes: int) -> Self:
        """Has the state's structure, and a row for each class."""
        row = np.zeros(0, np.float32)
        table = np.zeros((classes, 0), np.float32)
        one = np.ones((), np.float32)
        return cls(one, row, row, table, table[:0], table, row, one, row)

    @classmethod
    def fit(
        cls, features: np.ndarray, labels: np.ndarray, scenes: np.ndarray, by_length: bool
    ) -> Self:
        """`scenes` has the number of separate examples of each class.

        `by_length` suits embeddings. Columns with units of their own need the other way.
        """
        rows = _shortened(features.astype(np.float64), float(by_length))
        size = rows.shape[1]
        means = np.zeros((len(scenes), size))
        np.add.at(means, labels, rows)
        means /= np.maximum(np.bincount(labels, minlength=len(scenes)), 1)[:, None]
        centre = rows.mean(0)
        spreads = np.ones(size) if by_length else rows.std(0)
        spreads = np.where(spreads > _TINY * np.abs(centre), spreads, 1)

        residuals = (rows - means[labels]) / spreads
        centred_means = (means - centre) / spreads
        axes, scatter = _principal_axes(residuals, centred_means[np.unique(labels)])
        variances, least = _shrunk(scatter, len(rows) - len(set(labels)), size)
        whitening = axes / np.sqrt(variances)
        fields = {
            "length_power": by_length,
            "centre": centre,
            "spreads": spreads,
            # At unit length, the nearest mean is that with the highest cosine.
            "means": (_shortened(means, float(by_length)) - centre) / spreads,
            "whitening": whitening,
            "whitened_means": centred_means @ whitening,
            "variances": variances,
            "outer_precision": 1 / least if len(variances) < size else 0,
            # A new image is expected 1 + 1/n times as far off. All of that costs large classes
            # more than it gives a class of one.
            "leniency": 1 + 1 / (scenes + 0.5),
        }
        return cls(**{name: np.asarray(field, np.float32) for name, field in fields.items()})

    def scores(self, features: Any) -> tuple[Any, Any]:
        """Returns minus half the squared distances to the means: whitened, and plain."""
        rows = (_shortened(features, self.length_power) - self.centre) / self.spreads
        whitened = rows @ self.whitening
        outer = _squares(rows) - (whitened * whitened * self.variances).sum(1, keepdims=True)
        nearness = _nearness(whitened, self.whitened_means) - self.outer_precision * outer / 2
        return nearness / self.leniency, _nearness(rows, self.means)


def _squares(rows: Any) -> Any:
    return (rows * rows).sum(1, keepdims=True)


def _shortened(rows: Any, power: Any) -> Any:
    return rows * (_squares(rows) + _TINY**2) ** (-power / 2)


def _principal_axes(residuals: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns axes that span both, as columns, and the residuals' sum of squares along each."""
    if len(residuals) + len(means) >= residuals.shape[1]:
        scatter, axes = np.linalg.eigh(residuals.T @ residuals)
        return axes, np.maximum(scatter, 0)
    span, _ = np.linalg.qr(np.concatenate([residuals, means]).T)
    axes, scatter = _principal_axes(residuals @ span, means)
    return span @ axes, scatter


def _shrunk(scatter: np.ndarray, freedom: int, size: int) -> tuple[np.ndarray, float]:
    """Returns the variances along the axes, and that along one without any scatter.

    A round Gaussian counts for as many examples as there are features, so nothing is tuned.
    """
    variance = scatter.sum() / (size * max(freedom, 1))
    # With one image of each class, any round covariance ranks the classes alike.
    added = size * (variance if variance > _TINY else 1)
    return (scatter + added) / (freedom + size), added / (freedom + size)


def _nearness(rows: Any, means: Any) -> Any:
    return rows @ means.T - (_squares(rows) + _squares(means)[:, 0]) / 2
