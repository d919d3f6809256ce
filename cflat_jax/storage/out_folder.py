"""The folder that a run or a comparison writes to: who may write there, and when."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Generic, TypeVar, cast

from cflat_jax.backends.hosts import is_first_host, on_all_hosts
from cflat_jax.config.checking import check_group
from cflat_jax.config.schema import SavingOptions, Values
from cflat_jax.errors import ExperimentError
from cflat_jax.paths import user_path
from cflat_jax.storage import curves, files
from cflat_jax.storage.contents import Contents
from cflat_jax.storage.manifest import Description, Manifest, Request
from cflat_jax.storage.results import Comparison, Results

Kind = TypeVar("Kind", bound=Description)


class OutFolder(Generic[Kind]):
    """It is read once, when it is made. Of several hosts, only the first writes to it.

    Attributes:
        path: None if nothing is to be saved. All methods then work, but write nothing.
        saving: The options about saving, over those with which resumed work began.
        saved: The description that the folder holds, if it is being resumed.
        has_work: Whether that comes with results or checkpoints, which bind the options.
    """

    kind: ClassVar[type[Description]]

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        options: Values,
        parent: "OutFolder[Request] | None" = None,
    ) -> None:
        """Refuses a folder that cannot take this work. `parent` is a comparison's, around a run."""
        self.path = None if out is None else user_path(out)
        self.saving = check_group(SavingOptions, options)
        self.saved: Kind | None = None
        self.has_work = False
        self.contents = Contents.read(self.path) if self.path else None
        self._parent = parent
        self._waiting: Kind | None = None

        self._check_options()
        if self.contents:
            if self.saving.resume and self.contents.has(self.kind):
                self.saved = cast(Kind, self.contents.load(self.kind))
                self.saving = check_group(SavingOptions, {**self.saved.saving, **options})
                self.has_work = bool(self.contents.work)
            self._check_contents(self.contents)
        if self.saving.tensorboard:
            curves.tensorboard_writer()

    def _check_options(self) -> None:
        if self.saving.resume and self.saving.overwrite:
            raise ExperimentError("Give either --resume or --overwrite, not both.")
        if self.path is None and (self.saving.resume or self.saving.tensorboard):
            raise ExperimentError("--resume and --tensorboard need --out, the run's folder.")

    def _check_contents(self, contents: Contents) -> None:
        if contents.path.is_file():
            raise ExperimentError(f"--out {contents.path} is a file. Choose a folder.")
        contents.refuse_foreign(self.kind)
        if self.saving.overwrite:
            return
        if contents.work and not self.saving.resume:
            raise ExperimentError(
                f"{contents.work[0]} already exists. Choose another --out, or pass --resume or "
                "--overwrite."
            )
        if self.kind is Manifest and (contents.has(Request) or contents.has(Comparison)):
            raise ExperimentError(f"{contents.path} holds a comparison. Choose another --out.")
        if self.kind is Request and (contents.has(Manifest) or contents.has(Results)):
            raise ExperimentError(f"{contents.path} holds a single run. Choose another --out.")

    @property
    def target(self) -> Path | None:
        """The path, on the host that writes to it."""
        return self.path if is_first_host() else None

    @contextlib.contextmanager
    def claimed(self, again: str = "pass --resume") -> Iterator[None]:
        """Encloses all writing, and keeps other processes out meanwhile.

        `again` says how to go on after the disk has been full.
        """
        with contextlib.ExitStack() as stack:
            failure = None
            try:
                if self.target:
                    stack.enter_context(files.locked(self.target))
                    self._refuse_if_changed(self.target)
            except ExperimentError as error:
                failure = error
            if any(on_all_hosts(failure is not None)):
                raise failure or ExperimentError("Process 0 cannot use --out. See its message.")
            try:
                yield
            except files.NoRoom as error:
                again = "give the same command again" if self.is_waiting else again
                raise ExperimentError(f"{error} Then {again}.") from None

    def _refuse_if_changed(self, path: Path) -> None:
        """Planning takes time, and comes before the lock."""
        if Contents.read(path) != self.contents:
            raise ExperimentError(
                f"Another process has just written to {path}. Give the command again."
            )

    @property
    def is_waiting(self) -> bool:
        """Whether earlier work still stands in the folder, until there is new work to save."""
        return self._waiting is not None

    def describe(self, description: Kind) -> None:
        """Says what the folder is to hold. That waits for the first save if it replaces work."""
        if not (self.target and self.contents):
            return
        saving = self.saving.model_dump(exclude={"resume", "overwrite"}, exclude_defaults=True)
        self._waiting = description.model_copy(update={"saving": saving})
        replaces_work = self.saving.overwrite and bool(self.contents.work)
        if not (replaces_work or (self._parent and self._parent.is_waiting)):
            self.take_over()

    def take_over(self) -> None:
        """Writes a description that is waiting, in place of any work that is to be overwritten."""
        if self._parent:
            self._parent.take_over()
        if self._waiting is None or self.path is None:
            return
        if self.saving.overwrite:
            Contents.read(self.path).replace_with(self._waiting)
            self.saving = self.saving.model_copy(update={"overwrite": False})
        else:
            files.save(self.path, self._waiting)
        self._waiting = None
