"""Features on the disk while they are being read: for `embed`, and for a comparison's workers."""

import contextlib
import dataclasses
import uuid
from pathlib import Path

import filelock
import numpy as np

from cflat_jax.errors import reading_file
from cflat_jax.storage import files
from cflat_jax.training.features import Rows


@dataclasses.dataclass(frozen=True)
class FeatureFolder:
    """Each file has some rows of one network. None is changed once it is there."""

    path: Path
    network: str
    """A digest of the weights, and of how images are prepared for them."""
    _seen: set[Path] = dataclasses.field(default_factory=set)

    def locked(self) -> contextlib.AbstractContextManager[object]:
        with files.explaining_failure(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.path / f"{self.network}.lock")

    def unseen(self) -> Rows:
        rows: Rows = {}
        for file in {*self.path.glob(f"{self.network}-*.npz")} - self._seen:
            with reading_file(file, "Delete it."), np.load(file) as part:
                rows.update(zip(part["fingerprints"].tolist(), part["features"], strict=True))
            self._seen.add(file)
        return rows

    def add(self, rows: Rows) -> None:
        file = self.path / f"{self.network}-{uuid.uuid4().hex}.npz"
        with files.replacing(file) as stream:
            np.savez(stream, fingerprints=[*rows], features=[*rows.values()])
        self._seen.add(file)
