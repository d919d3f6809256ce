"""Claims a folder for one process, and writes files into it without ever losing one."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from cflat_jax.errors import ExperimentError
from cflat_jax.options import NonNegative, Options
from cflat_jax.storage.records import Saved
from cflat_jax.storage.results import Comparison, Results

PLOT_NAME = "comparison.png"
CHECKPOINTS = "checkpoints"
MANIFEST_NAME, REQUEST_NAME, CURVES_NAME = "run.json", "compare.json", "curves.jsonl"
LEARNED_NAME = "learned.zip"
_RESULTS = (Results.file_name, Comparison.file_name, PLOT_NAME)


class OutputOptions(Options):
    resume: bool = False
    """Continue what --out holds, or start afresh if it holds nothing yet."""
    overwrite: bool = False
    """Replace the results and checkpoints in that folder, once there are new ones."""
    checkpoints: bool = True
    """Save the model, which --resume and `cflat predict` need. Default: on."""
    checkpoint_seconds: NonNegative = 300
    """Time between checkpoints within a task."""
    tensorboard: bool = False
    """Write the training curves for TensorBoard too."""


def checkpoints_in(out: Path) -> list[Path]:
    """The newest first."""
    found = (path for path in out.glob(f"{CHECKPOINTS}/*") if re.fullmatch(r"\d{6,}", path.name))
    return sorted(found, key=lambda path: -int(path.name))


def runs_in(out: Path) -> list[Path]:
    """A comparison's run folders. Runs below any other folder are none of its business."""
    arms = ("*", "*/*", "trials/*/*", "controls/*/*")
    patterns = (f"{arm}/{run}" for arm in arms for run in ("seed-*", "order-*-seed-*"))
    found = (file for p in patterns for file in sorted(out.glob(f"{p}/{MANIFEST_NAME}")))
    return [file.parent for file in found] if (out / REQUEST_NAME).exists() else []


def work_in(out: Path) -> list[Path]:
    """What it would take training to make again."""
    own = [out / name for name in _RESULTS if (out / name).exists()] + checkpoints_in(out)
    return own + [path for run in runs_in(out) for path in work_in(run)]


def refuse_if_taken(out: Path, options: OutputOptions) -> None:
    if out.exists() and not out.is_dir():
        raise ExperimentError(f"--out {out} is a file. Choose a folder.")
    if (work := work_in(out)) and not (options.overwrite or options.resume):
        raise ExperimentError(
            f"{work[0]} already exists. Choose another --out, or pass --resume or --overwrite."
        )


def remove(checkpoint: Path) -> None:
    """Renames first, so that a crash leaves no half of it under a checkpoint's name."""
    doomed = checkpoint.with_name(".removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(doomed), ignore_errors=True)


def clear(out: Path) -> None:
    """Removes the work, and last of all what describes it."""
    for path in work_in(out):
        remove(path) if path.is_dir() else path.unlink()
    for place in (*runs_in(out), out):
        for name in (LEARNED_NAME, CURVES_NAME, MANIFEST_NAME, REQUEST_NAME):
            (place / name).unlink(missing_ok=True)


class Takeover:
    """Holds back writes that would replace earlier work, until new work is about to be saved."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], None]] = []

    def add(self, write: Callable[[], None], waits: bool = False) -> None:
        """Once one write waits, all later ones do."""
        if waits or self._waiting:
            self._waiting.append(write)
        else:
            write()

    def complete(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()


@contextlib.contextmanager
def claim(out: Path, options: OutputOptions) -> Iterator[None]:
    """Makes the folder and locks it. The system lifts the lock when the process dies."""
    lock = filelock.FileLock(out / ".lock", blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ExperimentError(
            f"Another process is running in {out}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise ExperimentError(
            f"Cannot write to {out} ({error.strerror}). Choose another --out."
        ) from None
    try:
        refuse_if_taken(out, options)
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExperimentError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole; make "
            "room, and pass --resume."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replaces the file in one step: a reader, or a crash, never meets half of it."""
    partial = path.with_name(f".{path.name}.partial")
    with explaining_failure(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def save(out: Path, record: Saved) -> None:
    write(out / record.file_name, record.model_dump_json(indent=2).encode() + b"\n")
