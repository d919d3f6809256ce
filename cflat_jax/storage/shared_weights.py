"""A frozen backbone's arrays in a file of their own, which a comparison's checkpoints share.

Each checkpoint has a hard link to it. So the disk holds it once, and a run can still be moved away.
"""

import contextlib
from pathlib import Path

import filelock
import numpy as np

from cflat_jax.storage import files


def write(file: Path, arrays: list[np.ndarray], scratch: Path) -> None:
    """The file's name has to follow from the arrays. `scratch` lies in the comparison's folder."""
    scratch.mkdir(exist_ok=True)
    with filelock.FileLock(scratch / "weights.lock"):
        for other in scratch.parent.rglob(file.name):
            with contextlib.suppress(FileNotFoundError):  # Its run has just replaced it.
                files.link(other, file)
                return
        with files.replacing(file) as stream:
            np.savez(stream, *arrays)


def read(file: Path) -> list[np.ndarray]:
    with np.load(file) as content:
        return list(content.values())
