"""What a folder holds of a run or a comparison, and which of its files are ours."""

import contextlib
import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Self, TypeVar

from cflat_jax.errors import ExperimentError
from cflat_jax.storage import checkpoints, curves, files, in_place, learned, products
from cflat_jax.storage.manifest import Description, Manifest, Request
from cflat_jax.storage.records import Saved
from cflat_jax.storage.results import Comparison, Results

Kind = TypeVar("Kind", bound=Saved)
PLOT_NAME = "comparison.png"

_TELLING_FIELDS = {
    Manifest.file_name: "config",
    Request.file_name: "options",
    Results.file_name: "accuracy_matrix",
    Comparison.file_name: "runs",
}
"""Beside a `format_version`, such a field tells our JSON file from a user's of the same name."""
_FILES = {
    Manifest.file_name: (Results.file_name, learned.FILE_NAME, curves.FILE_NAME),
    Request.file_name: (Comparison.file_name, PLOT_NAME),
}
"""The files that go with each description."""
_SIGNS = {
    learned.FILE_NAME: b"index.json",
    curves.FILE_NAME: b'{"format_version"',
    PLOT_NAME: b"Matplotlib",
}
"""Beside our description, such a file is ours if it is empty or has this near its start."""
_START_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Contents:
    """A folder as it was when it was read."""

    path: Path
    checkpoints: list[Path]
    """The newest comes first."""
    _records: dict[str, bytes]

    @classmethod
    def read(cls, path: Path) -> Self:
        found = (path / name for name in _TELLING_FIELDS)
        records = {file.name: file.read_bytes() for file in found if file.is_file()}
        return cls(path, checkpoints.listed(path), records)

    def has(self, kind: type[Saved]) -> bool:
        return kind.file_name in self._records

    def load(self, kind: type[Kind]) -> Kind:
        if not self.has(kind):
            raise ExperimentError(f"{self.path} has no {kind.file_name}. Restore a copy.")
        return kind.parse(self._records[kind.file_name], self.path / kind.file_name)

    @functools.cached_property
    def runs(self) -> list["Contents"]:
        """A comparison's runs. Runs below any other folder are none of its business."""
        names = self.load(Request).runs if self._is_ours(Request.file_name) else []
        return [Contents.read(self.path / name) for name in names]

    @property
    def work(self) -> list[Path]:
        """What it would take training to make again."""
        results = [kind.file_name for kind in (Results, Comparison) if self.has(kind)]
        of_runs = [path for run in self.runs for path in run.work]
        return [*(self.path / name for name in results), *self.checkpoints, *of_runs]

    def refuse_foreign(self, kind: type[Description]) -> None:
        """Refuses the folder if work of that kind would replace a file that we did not write."""
        for name in (kind.file_name, *_FILES[kind.file_name]):
            if os.path.lexists(self.path / name) and not self._is_ours(name):
                raise files.not_ours(self.path / name)
        if kind is Manifest and not self._is_ours(Manifest.file_name):
            numbered = checkpoints.numbered(self.path)
            if numbered:
                raise files.not_ours(numbered[0])

    def replace_with(self, description: Description | None) -> None:
        """Removes our work and all that was made from it, and describes the new work, if any.

        The old description goes last, so that a crash leaves no file of ours unrecognised.
        """
        descriptions = [name for name in _FILES if self._is_ours(name)]
        if any(self._is_ours(name) for name in _TELLING_FIELDS):
            for product in products.PRODUCTS:
                products.remove(self.path / product, product)
        for name in (*_FILES[Request.file_name], *_FILES[Manifest.file_name]):
            if self._is_ours(name):
                (self.path / name).unlink()
        if Manifest.file_name in descriptions:
            in_place.discard(self.path)
            curves.remove_events(self.path)
            for checkpoint in reversed(self.checkpoints):
                checkpoints.remove(checkpoint)
        for run in self.runs:
            run.replace_with(None)

        if description is not None:
            files.save(self.path, description)
        for name in descriptions:
            if description is None or name != description.file_name:
                (self.path / name).unlink()

    def _is_ours(self, name: str) -> bool:
        if name not in _TELLING_FIELDS:
            is_described = any(name in _FILES[each] and self._is_ours(each) for each in _FILES)
            return is_described and _has_sign(self.path / name)
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            content = json.loads(self._records[name])
            telling = {"format_version", _TELLING_FIELDS[name]}
            return isinstance(content, dict) and telling <= content.keys()
        return False


def _has_sign(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(_START_BYTES)
    return not start or _SIGNS[file.name] in start
