"""Writes and reads checkpoints' arrays through Orbax, which also removes the older checkpoints."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cflat_jax.errors import reason_for
from cflat_jax.storage.files import NO_ROOM
from cflat_jax.storage.old_formats.arrays import scattered_parts

DIGITS = 6
_ITEM = "arrays"
KEPT = 2
"""One is a spare, in case the newest is damaged later."""
_PLAIN_PATH = re.compile(r"[\w /.:=,+-]*", re.ASCII)


def write(folder: Path, number: int, arrays: dict[str, np.ndarray]) -> None:
    """Adds the checkpoint of that number to the folder of checkpoints."""
    import orbax.checkpoint as ocp  # Slow to import.

    options = ocp.CheckpointManagerOptions(
        max_to_keep=KEPT,
        step_format_fixed_length=DIGITS,
        create=False,
        enable_async_checkpointing=False,
        lightweight_initialize=True,
        multiprocessing_options=_alone(),
    )
    handlers = {_ITEM: ocp.StandardCheckpointHandler(multiprocessing_options=_alone())}
    try:
        with (
            _quietly(),
            _plainly_named(folder) as path,
            ocp.CheckpointManager(path, options=options, item_handlers=handlers) as manager,
        ):
            manager.save(number, args=ocp.args.Composite(arrays=ocp.args.StandardSave(arrays)))
    except ValueError as error:  # How TensorStore reports the system's errors.
        for code in NO_ROOM:
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from None
        raise OSError(reason_for(error)) from None


def read(checkpoint: Path, like: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    parts = scattered_parts(checkpoint / _ITEM)
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=_alone())
    with (
        _quietly(),
        _links(parts) if parts else _plainly_named(checkpoint / _ITEM) as path,
        ocp.Checkpointer(handler, multiprocessing_options=_alone()) as checkpointer,
    ):
        return checkpointer.restore(path, args=ocp.args.StandardRestore(like))


def forget_paths(run: Path) -> None:
    """Orbax notes a checkpoint's absolute path in a file of which it needs only the presence."""
    for file in run.rglob("commit_success.txt"):
        file.write_text("")


def _alone() -> Any:
    """All arrays are whole on this host, so Orbax is to wait for no other."""
    import orbax.checkpoint as ocp

    this = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Orbax would log tracebacks of errors that we explain."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _links(targets: list[Path]) -> Iterator[Path]:
    """Yields a folder with a link to each target. Of two with one name, the later counts."""
    with tempfile.TemporaryDirectory() as folder:
        for name, target in {target.name: target for target in targets}.items():
            Path(folder, name).symlink_to(target.absolute())
        yield Path(folder)


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax takes a bracket for a pattern, and TensorStore a backslash for a slash."""
    if _PLAIN_PATH.fullmatch(folder.absolute().as_posix()):
        yield folder.absolute()
    else:
        with _links([folder]) as links:
            yield links / folder.name
