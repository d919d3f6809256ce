"""Paths as users type them, and the folder for downloads and compiled programs."""

import os
import re
import unicodedata
from pathlib import Path

from cflat_jax.errors import ExperimentError

_ADDRESS = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+:)/(/?)")
"""A `Path` made of gs://bucket has lost its second slash."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, ~ is expanded if it names a user, and otherwise stays as it is."""
    address = _ADDRESS.match(os.fspath(path))
    if address and (address[2] or not Path(address[1]).exists()):
        raise ExperimentError(
            f"{path} is an address, but only paths on this machine work. Download it, or mount "
            "its bucket as a folder, for example with gcsfuse."
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111


def printable(path: str) -> str:
    """Escapes any bytes that are no text. Otherwise the path still leads to its file."""
    return os.fsencode(path).decode(errors="backslashreplace")


def readable(name: str) -> str:
    """Spells a file's name alike everywhere. macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", printable(name))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cflat_jax"
