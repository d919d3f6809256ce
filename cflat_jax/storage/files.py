"""Writes a file without ever losing one, and locks a folder for one process."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from cflat_jax.errors import ExperimentError
from cflat_jax.storage.records import Saved

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NoRoom(ExperimentError):
    """The disk is full. Whoever knows how to go on adds that to the message."""


def not_ours(path: Path) -> ExperimentError:
    return ExperimentError(
        f"{path} is not as cflat wrote it, so it will not be replaced. Move it, or choose another "
        "--out."
    )


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"Cannot write {path}: {error.strerror or error}."
        if error.errno in NO_ROOM:
            raise NoRoom(f"{problem} What was saved before is whole; make room.") from None
        raise ExperimentError(f"{problem} Choose another --out.") from None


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


def link(source: Path, target: Path) -> None:
    """Gives a file a second name, in one step. Where the system has no hard links, it is copied."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def save(folder: Path, record: Saved) -> None:
    write(folder / record.file_name, record.to_json())


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and locks it. The system lifts the lock when the process dies."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    with explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ExperimentError(
                f"Another process is running in {folder}. Wait for it, or choose another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()
