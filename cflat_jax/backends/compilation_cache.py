"""Keeps compiled programs for later runs."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from cflat_jax.paths import cache_folder

_MOST_BYTES = 2**31


@contextlib.contextmanager
def reusing_compiled_programs() -> Iterator[None]:
    """Turns on JAX's own cache for a while, unless the user has chosen its folder."""
    settings = _own_settings()
    before = {name: getattr(jax.config, name) for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


def _own_settings() -> dict[str, Any]:
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return {}
    # Only the first host writes to it. Later it would skip compiling, and leave the others waiting.
    if jax.process_count() > 1:
        return {}
    try:
        # Programs from this folder are run, so only its owner may write to it.
        folder = cache_folder() / "compiled"
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # Without a home folder, a run only compiles for longer.
        return {}
    if not os.access(folder, os.W_OK):
        return {}
    return {"jax_compilation_cache_dir": str(folder), "jax_compilation_cache_max_size": _MOST_BYTES}


def _apply(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if settings:
        compilation_cache.reset_cache()  # JAX reads them only once.
