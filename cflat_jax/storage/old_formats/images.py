"""Works out what a run of format 1 has learned, since it kept nothing of its images."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cflat_jax.config.checking import check_group
from cflat_jax.data.reading import read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream
from cflat_jax.errors import ExperimentError
from cflat_jax.progress import Progress
from cflat_jax.storage.learned import Learned
from cflat_jax.storage.manifest import Manifest, data_checksum


def recovered(
    folder: Path,
    manifest: Manifest,
    kept: np.ndarray,
    sources: Sequence[SourceOptions],
    progress: Progress,
) -> tuple[Learned, list[str]]:
    """Returns what learned.zip would hold, and each task's domain if tasks are domains.

    `kept` are the indices of the run's exemplars, and `sources` the places where its data may be.
    """
    stream = _its_stream(manifest, sources, progress)
    if stream:
        return Learned.nothing().after(stream, kept), list(stream.domains)
    if len(kept):
        raise ExperimentError(
            f"{folder} has only the indices of its exemplars, and the data that it was trained on "
            f"is not at {sources[0].data!r:.200}, or has changed. Give it this once, as --old-data."
        )
    if manifest.config.get("setting") != "dil":
        return Learned.nothing(), []
    numbered = [f"domain {number + 1}" for number in range(len(manifest.tasks))]
    return Learned.nothing(), manifest.config.get("domains") or numbered


def _its_stream(
    manifest: Manifest, sources: Sequence[SourceOptions], progress: Progress
) -> TaskStream | None:
    options = check_group(StreamOptions, {"increment": 1} | manifest.config)
    for source in sources:
        with contextlib.suppress(ExperimentError, OSError):
            dataset = load_dataset(source, progress, options.setting == "dil")
            stream = build_stream(dataset, options)
            splits = stream.train, stream.test
            reading = read_through(splits, source.cache_bytes, progress, None, manifest.scale)
            if data_checksum(stream.class_names, reading.checksums) == manifest.data_checksum:
                return dataclasses.replace(stream, train=reading.splits[0], test=reading.splits[1])
    return None
