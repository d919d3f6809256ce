"""Paths as users type them, and the folder for downloads and compiled programs."""

import os
import unicodedata
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, ~ is expanded if it names a user, and otherwise stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def printable(path: str) -> str:
    """Escapes any bytes that are no text. Otherwise the path still leads to its file."""
    return os.fsencode(path).decode(errors="backslashreplace")


def readable(name: str) -> str:
    """Spells a file's name alike everywhere. macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", printable(name))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cflat_jax"
