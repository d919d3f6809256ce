"""Finds near copies by their features: shots of one scene, or a photo beside its edited version.

They teach little more than one image does, and a model that has seen one knows the others.
"""

from collections.abc import Iterator

import numpy as np
import scipy.cluster.hierarchy
import scipy.spatial.distance

from cflat_jax.data.fingerprints import may_repeat
from cflat_jax.methods.core.bank import Bank

_LEAST_FEATURES = 16
"""With fewer, unrelated rows often lie close together."""
_NEAR = 0.35
"""As a share of the squared distance that is usual within a class."""
_LEAST_USUAL = 0.4
"""A small class may be all one scene, so its usual distance is at least this share of others'."""
_ONE_SCENE = 20
_ROUNDING = 1e-9
_CLEAR_GAP = 2.0
_SLIGHT_GAP = 1.4
_MANY = 1 / 3
_MOST_ROWS = 2000
"""Time and memory grow with the square of the rows that are compared at once."""


def scenes_of(bank: Bank) -> np.ndarray:
    """Gives each row a number, which near copies within a class share.

    The numbers follow from the rows' content, whatever their order and their classes' order.
    """
    if may_repeat(bank.features):
        order = np.argsort(bank.fingerprints, kind="stable")
        return np.argsort(order)
    # The gap that sets copies apart may be slighter once the data has proved to be full of them.
    scenes, with_slight_gap = _grouped(bank, (_CLEAR_GAP, _SLIGHT_GAP))
    if (sizes_of(scenes, bank.labels) > 1).mean() > _MANY:
        return with_slight_gap
    return scenes


def sizes_of(scenes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns, for each row, how many rows its scene has."""
    pairs = np.stack([scenes, labels], 1)
    _, places, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    return counts[places]


def _grouped(bank: Bank, gaps: tuple[float, ...]) -> list[np.ndarray]:
    """For each gap, returns the lowest fingerprint in each row's group."""
    found = [bank.fingerprints.copy() for _ in gaps]
    if bank.features.shape[1] < _LEAST_FEATURES:
        return found
    centre = bank.features.mean(0, np.float64)
    spreads = np.maximum(bank.features.std(0, np.float64), 1e-12)

    def distances(members: np.ndarray) -> np.ndarray:
        rows = (bank.features[members] - centre) / spreads
        lengths = np.square(rows).sum(1)
        squares = np.maximum(lengths[:, None] + lengths - 2 * rows @ rows.T, 0)
        return scipy.spatial.distance.squareform(squares, checks=False)

    blocks = _blocks(bank)
    usual = [np.percentile(distances(members), 75) for members in blocks]
    for members, own in zip(blocks, usual, strict=True):
        least = _LEAST_USUAL * np.median(usual) if len(members) <= _ONE_SCENE else 0
        for group, gap_around in _clusters(distances(members), _NEAR * max(own, least)):
            for scenes, gap in zip(found, gaps, strict=True):
                if gap_around > gap:
                    scenes[members[group]] = bank.fingerprints[members[group]].min()
    return found


def _blocks(bank: Bank) -> list[np.ndarray]:
    """Returns the rows of each class of two or more. A large one is cut along its widest column."""
    blocks = []
    for label in np.unique(bank.labels):
        members = np.flatnonzero(bank.labels == label)
        rows = bank.features[members]
        members = members[np.argsort(rows[:, rows.std(0).argmax()], kind="stable")]
        if len(members) > 1:
            blocks += np.array_split(members, -(-len(members) // _MOST_ROWS))
    return blocks


def _clusters(distances: np.ndarray, limit: float) -> Iterator[tuple[list[int], float]]:
    """Yields those whose mean distance is within the limit, with the larger after the smaller.

    Each comes with its gap: the distance to its next neighbour, over the longest step within it.
    The rows of a dense class are near each other too, but they pass into the rest without a gap.
    """
    merges = scipy.cluster.hierarchy.linkage(distances, "single")
    squares = scipy.spatial.distance.squareform(distances)
    joins_at = np.full(2 * len(squares) - 1, np.inf)
    joins_at[merges[:, :2].astype(int)] = merges[:, 2:3]
    clusters = [[row] for row in range(len(squares))]
    totals = [0.0] * len(squares)
    for first, second, step, size in merges[merges[:, 2] <= limit]:
        parts = clusters[int(first)], clusters[int(second)]
        clusters.append(parts[0] + parts[1])
        totals.append(totals[int(first)] + totals[int(second)] + squares[np.ix_(*parts)].sum())
        if totals[-1] <= limit * size * (size - 1) / 2:
            yield clusters[-1], joins_at[len(clusters) - 1] / max(step, _ROUNDING)
