"""Runs a function over images without training: for features, tests and predictions."""

import dataclasses
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.feeds import Feed
from cflat_jax.progress import Progress


@dataclasses.dataclass(frozen=True)
class Reader:
    feed: Feed
    batch_size: int
    progress: Progress

    def each(
        self, function: Callable[[Batch], Any], indices: np.ndarray
    ) -> Generator[tuple[np.ndarray, Any]]:
        """Applies `function` to test views. Yields a batch's indices, and its rows in NumPy."""
        starts = range(0, len(indices), self.batch_size)
        batches = self.feed.in_order(indices, self.batch_size)
        with self.progress.bar("  reading features", len(starts)) as advance:
            for start, batch in zip(starts, batches, strict=True):
                of_batch = indices[start : start + self.batch_size]
                leaves, structure = jax.tree.flatten(self.feed.devices.gather(function(batch)))
                yield (
                    of_batch,
                    jax.tree.unflatten(structure, [leaf[: len(of_batch)] for leaf in leaves]),
                )
                advance()
