"""Finds near copies by their features: shots of one scene, or a photo beside its edited version.

They teach little more than one image does, and a model that has seen one knows the others.
"""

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
"""A class may be all one scene, so its usual distance is at least this share of other classes'."""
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
    trees = []
    for members in _blocks(bank):
        rows = (bank.features[members] - centre) / spreads
        lengths = np.square(rows).sum(1)
        squares = np.maximum(lengths[:, None] + lengths - 2 * rows @ rows.T, 0)
        distances = scipy.spatial.distance.squareform(squares, checks=False)
        merges = scipy.cluster.hierarchy.linkage(distances, "single")
        trees.append((members, merges, np.percentile(distances, 75)))
    for members, merges, usual in trees:
        limit = _NEAR * max(usual, _LEAST_USUAL * np.median([tree[2] for tree in trees]))
        for scenes, gap in zip(found, gaps, strict=True):
            for group in _isolated_groups(merges, limit, gap):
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


def _isolated_groups(merges: np.ndarray, limit: float, gap: float) -> list[list[int]]:
    """Lists the clusters within the limit whose next neighbour is `gap` times as far off.

    The rows of a dense class are near each other too, but they pass into the rest without a gap.
    """
    count = len(merges) + 1
    joins_at = np.full(2 * count - 1, np.inf)
    joins_at[merges[:, :2].astype(int)] = merges[:, 2:3]
    clusters = [[row] for row in range(count)]
    groups = []
    for first, second, distance, _ in merges[merges[:, 2] <= limit]:
        clusters.append(clusters[int(first)] + clusters[int(second)])
        if joins_at[len(clusters) - 1] > gap * distance:
            groups.append(clusters[-1])
    return groups
