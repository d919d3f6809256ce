"""Works out what older runs did not keep of their images: a whole table, or a column of it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cflat_jax.config.checking import check_group
from cflat_jax.data.dataset import Split
from cflat_jax.data.fingerprints import fingerprint
from cflat_jax.data.reading import each_image, read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError
from cflat_jax.progress import Progress
from cflat_jax.storage.learned import as_kept
from cflat_jax.storage.manifest import Manifest, data_checksum


def recovered(
    folder: Path,
    manifest: Manifest,
    kept: np.ndarray,
    sources: Sequence[SourceOptions],
    progress: Progress,
) -> tuple[Table, list[str]]:
    """Returns what learned.zip would hold, and each task's domain if tasks are domains.

    `kept` are the indices of the run's exemplars, and `sources` the places where its data may be.
    """
    stream = _its_stream(manifest, sources, progress)
    if stream:
        return Table.empty().after(stream, kept), list(stream.domains)
    if len(kept):
        raise ExperimentError(
            f"{folder} has only the indices of its exemplars, and the data that it was trained on "
            f"is not at {sources[0].data!r:.200}, or has changed. Give it this once, as --old-data."
        )
    if manifest.config.get("setting") != "dil":
        return Table.empty(), []
    numbered = [f"domain {number + 1}" for number in range(len(manifest.tasks))]
    return Table.empty(), manifest.config.get("domains") or numbered


def with_exemplars_traced(table: Table, images: Split, shape: tuple[int, ...]) -> Table:
    """Finds the rows of exemplars that were stored smaller, where `images` has their originals."""
    stored = table.exemplars.fingerprints
    assert stored is not None and images.fingerprints is not None
    if table.holds(stored).all():
        return table
    rows = np.flatnonzero(table.holds(images.fingerprints))
    smaller = each_image(lambda at: fingerprint(as_kept(images.image(rows[at]), shape)), len(rows))
    originals = dict(zip(smaller, images.fingerprints[rows].tolist(), strict=True))
    traced = np.array([originals.get(mark, mark) for mark in stored.tolist()], np.int64)
    exemplars = dataclasses.replace(table.exemplars, fingerprints=traced)
    return dataclasses.replace(table, exemplars=exemplars)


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
