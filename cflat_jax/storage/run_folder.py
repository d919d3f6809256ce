"""The folder of one run: its description, curves, checkpoints, kept images and results."""

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from cflat_jax.config.schema import Values
from cflat_jax.data.table import Table
from cflat_jax.progress import Progress
from cflat_jax.storage import checkpoints, curves, files, learned
from cflat_jax.storage.checkpoints import Checkpoint, History
from cflat_jax.storage.curves import Curves
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.storage.out_folder import OutFolder
from cflat_jax.storage.results import Results
from cflat_jax.training.phases import Row, Snapshot


class RunFolder(OutFolder[Manifest]):
    kind = Manifest

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        options: Values | None = None,
        parent: OutFolder[Request] | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`scratch` is where the runs of a comparison leave what they share."""
        super().__init__(out, options or {}, parent)
        self.scratch = scratch
        self._rows: list[Row] = []
        self._curves: Curves | None = None
        self._damaged: list[Path] = []

    @functools.cached_property
    def results(self) -> Results | None:
        """Those of a resumed run that is finished already."""
        if self.contents and self.saving.resume and self.contents.has(Results):
            return self.contents.load(Results)
        return None

    @property
    def begun(self) -> Manifest | None:
        """The description of the work that is being resumed, to which a plan has to keep."""
        if self.saved is None and self.results and self.contents:
            return self.contents.load(Manifest)  # Results without it cannot be checked.
        return self.saved if self.has_work else None

    @property
    def checkpoint_seconds(self) -> float:
        """The time between checkpoints, which is infinite if this process saves none."""
        return self.saving.checkpoint_seconds if self._keeps_model else math.inf

    @property
    def _keeps_model(self) -> bool:
        return self.target is not None and self.saving.checkpoints

    def newest_checkpoint(self, progress: Progress) -> Checkpoint:
        """Returns the newest that is whole. Later ones give way at the next save."""
        assert self.contents
        listed = self.contents.checkpoints
        checkpoint = Checkpoint.newest(listed, progress)
        self._damaged = listed[: listed.index(checkpoint.path)]
        return checkpoint

    def begin(self, manifest: Manifest, rows: Sequence[Row]) -> None:
        """Describes the run, and starts its curves with the rows that it has so far."""
        self._rows = list(rows)
        self.describe(manifest)

    def take_over(self) -> None:
        was_waiting = self.is_waiting
        super().take_over()
        if was_waiting and self.path:
            self._curves = Curves(self.path, self._rows, self.saving.tensorboard)

    def add_row(self, row: Row) -> None:
        if self._curves:
            self._curves.add(row)
        else:
            self._rows.append(row)

    def save_checkpoint(
        self, history: History, state: object, phases: Sequence[Snapshot] = ()
    ) -> None:
        """`state` is the method's before the task under way, and `phases` are that task's."""
        if not (self.path and self._keeps_model):
            return
        self._remove_damaged()
        checkpoints.save(
            self.path, history, state, phases, before_commit=self.take_over, scratch=self.scratch
        )

    def finish(self, results: Results, table: Table, shape: tuple[int, ...]) -> None:
        """Saves the results last, since they say that the run is finished."""
        if self.target is None:
            return
        self.take_over()
        if self._keeps_model:
            learned.save(self.target, table, shape)
        files.save(self.target, results)
        self._remove_damaged()
        for spare in checkpoints.listed(self.target)[1:]:
            checkpoints.remove(spare)

    def adopt(self, twin: Path, manifest: Manifest, results: Results) -> None:
        """Takes the files of a finished run that this one would only repeat."""
        if self.target is None:
            return
        self.begin(manifest, curves.read(twin))
        self.take_over()
        with files.explaining_failure(self.target):
            for checkpoint in checkpoints.numbered(self.target):
                checkpoints.remove(checkpoint)
            if self._keeps_model and checkpoints.listed(twin):
                checkpoints.link(twin, self.target)
                files.link(twin / learned.FILE_NAME, self.target / learned.FILE_NAME)
        files.save(self.target, results)

    def _remove_damaged(self) -> None:
        while self._damaged:
            checkpoints.remove(self._damaged.pop())

    def close(self) -> None:
        if self._curves:
            self._curves.close()
