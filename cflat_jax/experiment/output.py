"""Where a run or a comparison is saved, if anywhere. Of several hosts, only the first writes."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from cflat_jax.backends.devices import is_first_host, on_all_hosts
from cflat_jax.errors import ExperimentError
from cflat_jax.config.schema import check_group
from cflat_jax.paths import user_path
from cflat_jax.storage.records import Saved
from cflat_jax.storage import curves, folder
from cflat_jax.storage.folder import OutputOptions, Takeover
from cflat_jax.storage.manifest import Description, Manifest, Request

Kind = TypeVar("Kind", bound=Saved)


@dataclasses.dataclass(frozen=True)
class Output:
    folder: Path | None
    options: OutputOptions
    takeover: Takeover = dataclasses.field(default_factory=Takeover)
    """Shared by a comparison and its runs."""
    callback: curves.Callback | None = None

    @classmethod
    def at(
        cls, out: str | os.PathLike[str] | None, saving: Mapping[str, Any], kind: type[Description]
    ) -> Self:
        """Checks the options about saving, and that the folder can take work of that kind."""
        own = check_group(OutputOptions, saving)
        if own.resume and own.overwrite:
            raise ExperimentError("Give either --resume or --overwrite, not both.")
        if out is None and (own.resume or own.tensorboard):
            raise ExperimentError("--resume and --tensorboard need --out, the run's folder.")
        if own.tensorboard:
            curves.tensorboard_writer()
        output = cls(None if out is None else user_path(out), own)
        output.refuse_if_taken()
        other = Request if kind is Manifest else Manifest
        if output.folder and (output.folder / other.file_name).exists() and not own.overwrite:
            raise ExperimentError(
                f"{output.folder} holds a {'comparison' if other is Request else 'single run'}. "
                "Choose another --out."
            )
        return output

    def watched(self, callback: curves.Callback | None) -> Self:
        if callback is not None and not callable(callback):
            raise ExperimentError(f"callback must be a function of one row, not {callback!r:.80}.")
        return dataclasses.replace(self, callback=callback)

    def below(self, name: str) -> Self:
        return dataclasses.replace(self, folder=self.folder and self.folder / name)

    def refuse_if_taken(self) -> None:
        if self.folder is not None:
            folder.refuse_if_taken(self.folder, self.options)

    def saved(self, kind: type[Kind]) -> Kind | None:
        """When resuming, the folder's file of that kind."""
        if self.folder and self.options.resume and (self.folder / kind.file_name).exists():
            return kind.load(self.folder)
        return None

    @contextlib.contextmanager
    def claimed(self, writes: bool = True) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            failure = None
            try:
                if writes and self.folder is not None and is_first_host():
                    stack.enter_context(folder.claim(self.folder, self.options))
            except ExperimentError as error:
                failure = error
            if any(on_all_hosts(failure is not None)):
                raise failure or ExperimentError("Process 0 cannot use --out. See its message.")
            yield

    def begin(self, description: Description) -> None:
        """Describes the work in its claimed folder. Earlier work stays until the first save."""
        if (out := self.folder) is None or not is_first_host():
            return
        saving = self.options.model_dump(exclude={"resume", "overwrite"}, exclude_defaults=True)

        def write() -> None:
            if self.options.overwrite:
                folder.clear(out)
            folder.save(out, description.model_copy(update={"saving": saving}))

        self.takeover.add(write, waits=self.options.overwrite and bool(folder.work_in(out)))

    def save(self, record: Saved) -> None:
        if self.folder is not None and is_first_host():
            self.takeover.complete()
            folder.save(self.folder, record)
