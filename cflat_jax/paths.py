"""Paths as users type them, and the folder for downloads and compiled programs."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """As in a shell, ~ is expanded if it names a user, and otherwise stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cflat_jax"
