"""The one owner of a frozen network's features. It reads no image twice."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Protocol, TypeAlias

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.training.inference import Reader

Rows: TypeAlias = dict[int, np.ndarray]
"""Features by the fingerprints of their images."""
_SAVE_SECONDS = 20


class Store(Protocol):
    """Keeps features for other processes, and for this one after a kill."""

    def locked(self) -> contextlib.AbstractContextManager[object]: ...

    def unseen(self) -> Rows:
        """Returns the rows that this object has neither given nor taken before."""

    def add(self, rows: Rows) -> None: ...


@dataclasses.dataclass(frozen=True)
class Features:
    """What one network makes of the images that it has been shown."""

    rows: Rows = dataclasses.field(default_factory=dict)
    store: Store | None = None

    def of(
        self, reader: Reader, network: Callable[[Batch], jax.Array], indices: np.ndarray
    ) -> list[np.ndarray]:
        """Returns the features of the reader's images at `indices`."""
        fingerprints = reader.feed.split.fingerprints
        assert fingerprints is not None
        wanted = fingerprints[indices].tolist()
        places = dict(zip(wanted, indices.tolist(), strict=True))
        if places.keys() - self.rows.keys():
            # A process that has to wait here then finds what the other one has read.
            with self.store.locked() if self.store else contextlib.nullcontext():
                self.rows.update(self.store.unseen() if self.store else {})
                missing = [index for mark, index in places.items() if mark not in self.rows]
                self._read(reader, network, np.array(missing, int), fingerprints)
        return [self.rows[mark] for mark in wanted]

    def _read(
        self,
        reader: Reader,
        network: Callable[[Batch], jax.Array],
        indices: np.ndarray,
        fingerprints: np.ndarray,
    ) -> None:
        unsaved: Rows = {}
        saved_at = time.monotonic()
        for batch, features in reader.each(network, indices):
            marks = fingerprints[batch].tolist()
            unsaved.update(zip(marks, features.astype(np.float32), strict=True))
            if time.monotonic() - saved_at > _SAVE_SECONDS or batch[-1] == indices[-1]:
                if self.store:
                    self.store.add(unsaved)
                self.rows.update(unsaved)
                unsaved = {}
                saved_at = time.monotonic()
