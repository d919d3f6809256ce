"""Replaces a finished run within its own folder, so that a kill leaves the old one or the new.

The new run is made in a hidden folder, which takes its final name once the run is whole. That
name is the commit: readers prefer it, until its files have replaced the old ones.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from cflat_jax.storage import checkpoints, curves, files, learned
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.results import Results

_WHOLE = ".cflat-next"
_UNFINISHED = ".cflat-next.partial"


def newest(run: Path) -> Path:
    """Returns the folder from which to read the run."""
    return run / _WHOLE if (run / _WHOLE).is_dir() else run


def discard(run: Path) -> None:
    """Removes what an update has left, for a run that is itself to go."""
    for name in (_WHOLE, _UNFINISHED):
        shutil.rmtree(run / name, ignore_errors=True)


@contextlib.contextmanager
def updating(run: Path) -> Iterator[Path]:
    """Yields a folder for the new run, which replaces the old one if it gets finished."""
    unfinished = run / _UNFINISHED
    with files.locked(run):
        shutil.rmtree(unfinished, ignore_errors=True)
        _move_in(run)
        try:
            yield unfinished
            if (unfinished / Results.file_name).exists():
                unfinished.rename(run / _WHOLE)
                _move_in(run)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)


def _move_in(run: Path) -> None:
    """It can be cut off and repeated, since the new run stays whole until the end."""
    new = run / _WHOLE
    if not new.is_dir():
        return
    with files.explaining_failure(run):
        for checkpoint in checkpoints.numbered(run):
            checkpoints.remove(checkpoint)
        checkpoints.link(new, run)
        for name in (learned.FILE_NAME, curves.FILE_NAME, Manifest.file_name, Results.file_name):
            files.link(new / name, run / name)
        shutil.rmtree(new.rename(run / _UNFINISHED))
