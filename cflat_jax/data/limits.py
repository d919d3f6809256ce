"""Sizes beyond which input is refused before it is read. All lie far above real use."""

from pathlib import Path

from cflat_jax.errors import ExperimentError

IMAGE_PIXELS = 160_000_000
EXPANDED_BYTES = 32 * 2**30
"""Of an archive's contents, which are held in memory."""
LIST_FILE_BYTES = 2**28
EXPANSION_RATIO = 500
"""Images compress by far less; a run of zeros by a thousand."""
_ALWAYS_ALLOWED_BYTES = 2**28


def check_expansion(file: Path, expanded_bytes: int) -> None:
    allowed = max(_ALWAYS_ALLOWED_BYTES, EXPANSION_RATIO * file.stat().st_size)
    limit = min(allowed, EXPANDED_BYTES)
    if expanded_bytes > limit:
        raise ExperimentError(
            f"{file} expands to {expanded_bytes >> 20:,} MiB, beyond its limit of "
            f"{limit >> 20:,} MiB. Give the images as a folder, which is streamed."
        )
