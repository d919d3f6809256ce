"""Where a run or a comparison is saved, if anywhere. Of several hosts, only the first writes."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from cflat_jax.backends.devices import is_first_host, on_all_hosts
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.config import check_group
from cflat_jax.results import Saved
from cflat_jax.storage import curves, folder
from cflat_jax.storage.folder import OutputOptions
from cflat_jax.storage.manifest import Manifest, Request

Kind = TypeVar("Kind", bound=Saved)


@dataclasses.dataclass(frozen=True)
class Output:
    folder: Path | None
    options: OutputOptions

    @classmethod
    def take(
        cls, out: str | os.PathLike[str] | None, options: Mapping[str, Any]
    ) -> tuple[Self, dict[str, Any]]:
        """Checks the options about saving, and returns the others."""
        own = check_group(OutputOptions, options)
        if own.resume and own.overwrite:
            raise ExperimentError("Give either --resume or --overwrite, not both.")
        if out is None and (own.resume or own.tensorboard):
            raise ExperimentError("--resume and --tensorboard need --out, the run's folder.")
        if own.tensorboard:
            curves.tensorboard_writer()
        output = cls(None if out is None else Path(out).expanduser(), own)
        output.refuse_if_taken()
        return output, {k: v for k, v in options.items() if k not in OutputOptions.model_fields}

    def below(self, *names: str) -> Self:
        return dataclasses.replace(self, folder=self.folder and self.folder.joinpath(*names))

    def refuse_if_taken(self) -> None:
        if self.folder is not None:
            folder.refuse_if_taken(self.folder, self.options)

    def saved(self, kind: type[Kind]) -> Kind | None:
        """When resuming, the folder's file of that kind."""
        if self.folder and self.options.resume and (self.folder / kind.file_name).exists():
            return kind.load(self.folder)
        return None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            failure = None
            try:
                if self.folder is not None and is_first_host():
                    stack.enter_context(folder.claim(self.folder, self.options))
            except ExperimentError as error:
                failure = error
            if any(on_all_hosts(failure is not None)):
                raise failure or ExperimentError("Process 0 cannot use --out. See its message.")
            yield

    def begin(self, description: Manifest | Request) -> None:
        """Starts afresh, in a claimed folder."""
        if self.folder is None or not is_first_host():
            return
        other = Request if isinstance(description, Manifest) else Manifest
        if (self.folder / other.file_name).exists() and not self.options.overwrite:
            raise ExperimentError(
                f"{self.folder} holds a {'comparison' if other is Request else 'single run'}. "
                "Choose another --out."
            )
        if self.options.overwrite:
            folder.clear(self.folder)
            (self.folder / other.file_name).unlink(missing_ok=True)
        folder.save(self.folder, description)

    def save(self, record: Saved) -> None:
        if self.folder is not None and is_first_host():
            folder.save(self.folder, record)
