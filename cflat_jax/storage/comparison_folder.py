"""The folder of a comparison or of a table: a list of its runs, their folders, and the results."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from cflat_jax.config.schema import Values
from cflat_jax.errors import ExperimentError
from cflat_jax.storage import files
from cflat_jax.storage.contents import PLOT_NAME
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.storage.out_folder import OutFolder
from cflat_jax.storage.results import Comparison
from cflat_jax.storage.run_folder import RunFolder


def saved_baseline(folder: Path) -> str | None:
    """Returns the `--baseline` that the comparison in a folder was last given, if any."""
    try:
        return Request.load(folder / Request.file_name).options.get("baseline")
    except ExperimentError:  # Results can be shown without the description of their work.
        return None


class ComparisonFolder(OutFolder[Request]):
    kind = Request

    def __init__(self, out: str | os.PathLike[str] | None, options: Values) -> None:
        super().__init__(out, options)
        self._request: Request | None = None
        self._run_options = dict(self.saving)
        self.scratch = self.path and self.path / "cflat-in-progress"

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Encloses the runs. What they share outlasts only an interruption, for the resumption."""
        try:
            yield
        except Exception:
            self._remove_scratch()
            raise
        self._remove_scratch()

    def _remove_scratch(self) -> None:
        if self.target and self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def begun_runs(self) -> list[Manifest]:
        """Returns the descriptions of the runs that a resumed comparison has."""
        runs = self.contents.runs if self.contents and self.has_work else []
        return [run.load(Manifest) for run in runs if run.has(Manifest)]

    def run_folder(self, name: str) -> RunFolder:
        return RunFolder(self.path and self.path / name, self._run_options, self, self.scratch)

    def begin(self, request: Request) -> None:
        runs = self.saved.runs if self.saved else []
        self._request = request.model_copy(update={"runs": runs})
        self.describe(self._request)

    def list_runs(self, names: Iterable[str]) -> None:
        """Adds runs to the comparison's list, before they begin."""
        if self._request is not None:
            runs = list(dict.fromkeys([*self._request.runs, *names]))
            self._request = self._request.model_copy(update={"runs": runs})
            self.describe(self._request)

    def finish(self, comparison: Comparison, plot: bytes | None) -> None:
        if self.target is None:
            return
        self.take_over()
        files.save(self.target, comparison)
        if plot is not None:
            files.write(self.target / PLOT_NAME, plot)
