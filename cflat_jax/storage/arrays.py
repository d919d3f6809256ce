"""Writes and reads a checkpoint's arrays through Orbax, in a folder of any name."""

import contextlib
import errno
import functools
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cflat_jax.errors import reason_for

_FOLDER, _STORE, _OWN_STORE = "arrays", "manifest.ocdbt", "ocdbt.process_0"
_PLAIN_PATH = re.compile(r"[\w /.:=,+-]*", re.ASCII)


def _unless_orphaned(hook: Any, unraisable: Any) -> None:
    """After one read or write has failed, the others end later and would each print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        hook(unraisable)


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    import orbax.checkpoint as ocp  # Slow to import.

    # All arrays are whole on this host, so it waits for no other.
    this = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It would print tracebacks of errors that we explain.
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    except Exception:
        sys.unraisablehook = functools.partial(_unless_orphaned, sys.unraisablehook)
        raise
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _links(targets: dict[str, Path]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, target in targets.items():
            Path(folder, name).symlink_to(target.absolute())
        yield Path(folder)


@contextlib.contextmanager
def _plainly_named(checkpoint: Path) -> Iterator[Path]:
    """Orbax takes a bracket for a pattern, and TensorStore a backslash for a slash."""
    if _PLAIN_PATH.fullmatch(checkpoint.absolute().as_posix()):
        yield checkpoint.absolute() / _FOLDER
    else:
        with _links({"checkpoint": checkpoint}) as folder:
            yield folder / "checkpoint" / _FOLDER


def _pieced_together(checkpoint: Path) -> contextlib.AbstractContextManager[Path]:
    """Format 1 was saved under any name. With a bracket, the process's own store was never merged;
    with a backslash, it went to the path with a slash."""
    astray = Path(str(checkpoint.absolute()).replace("\\", "/")).with_name(".partial")
    places = checkpoint / _FOLDER, astray / f"{_FOLDER}.orbax-checkpoint-tmp"
    parts = [*places[0].glob("*"), *(p for place in places for p in (place / _OWN_STORE).glob("*"))]
    return _links({part.name: part for part in parts})


def write(checkpoint: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        with _plainly_named(checkpoint) as path, _orbax() as checkpointer:
            checkpointer.save(path, arrays)
    except ValueError as error:  # How TensorStore reports the system's errors.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from None
        raise OSError(reason_for(error)) from None


def read(checkpoint: Path, like: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    opened = _plainly_named if (checkpoint / _FOLDER / _STORE).exists() else _pieced_together
    with opened(checkpoint) as path, _orbax() as checkpointer:
        return checkpointer.restore(path, args=ocp.args.StandardRestore(like))
