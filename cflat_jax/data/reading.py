"""Reads images in threads, ahead of their use. Pillow releases the GIL."""

import collections
import concurrent.futures
import dataclasses
import math
import zlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cflat_jax.backends.hosts import usable_cores
from cflat_jax.data.dataset import Dataset, Split, place_of
from cflat_jax.data.fingerprints import crc_of, fingerprint
from cflat_jax.data.images.pixels import Extent, Range, Scale, settle
from cflat_jax.errors import ExperimentError, OutOfMemory
from cflat_jax.progress import Progress
from cflat_jax.wording import counted, some_of

T = TypeVar("T")
_AT_A_TIME = 64


def ahead(make: Callable[[int], T], positions: range, threads: int | None = None) -> Generator[T]:
    """Yields `make` at each position, in order, with each thread up to one position ahead."""
    if len(positions) < 2:
        yield from map(make, positions)
        return
    threads = threads or usable_cores()
    under_way: collections.deque[concurrent.futures.Future[T]] = collections.deque()
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        for position in positions:
            under_way.append(pool.submit(make, position))
            if len(under_way) > threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def each_image(read: Callable[[int], T], count: int) -> Generator[T]:
    """Does as `ahead` does, for work so small that a thread takes many positions at a time."""
    at_a_time = min(_AT_A_TIME, 1 + count // (4 * usable_cores()))

    def some(start: int) -> list[T]:
        return [read(index) for index in range(start, min(start + at_a_time, count))]

    for results in ahead(some, range(0, count, at_a_time)):
        yield from results


class Reading(NamedTuple):
    splits: list[Split]
    """With their sizes and scale, and in memory where they fit."""
    checksums: list[int]
    """Of each one's labels and pixels."""
    scale: Scale
    is_nearly_black: bool


def read_through(
    splits: Sequence[Split],
    cache_bytes: float,
    progress: Progress,
    pixel_range: Range | None = None,
    trained_scale: Scale | None = None,
) -> Reading:
    """Decodes every image, so that a broken file stops the run before it trains.

    The last two arguments go into `settle`.
    """

    def read_all(scale: Scale) -> Any:
        with progress.bar("reading images", sum(map(len, splits))) as advance:
            scaled = (dataclasses.replace(split, scale=scale) for split in splits)
            return zip(*[_read(split, cache_bytes, advance) for split in scaled], strict=True)

    try:
        read, checksums, each = read_all((trained_scale or Scale()).unsettled())
    except ExperimentError:
        _refuse_unreadable(splits, progress)
        raise
    extents = [extent for of_split in each for extent in of_split]
    _refuse_dark_fourth_band(read, each)
    scale = settle(extents, pixel_range, trained_scale)
    if not scale.keeps_values(extents):
        read, checksums, _ = read_all(scale)
    return Reading(list(read), list(checksums), scale, scale.is_nearly_black(extents))


def _failures(split: Split, progress: Progress) -> dict[int, str]:
    """Returns the message of each image file that cannot be read, by its index."""
    if not (split and isinstance(split.origins[0], str)):
        return {}

    def failure(index: int) -> str | None:
        try:
            split.values(index)
        except OutOfMemory:
            raise
        except ExperimentError as error:
            return str(error)
        return None

    found: dict[int, str] = {}
    with progress.bar("checking images", len(split)) as advance:
        for index, message in enumerate(each_image(failure, len(split))):
            found |= {index: message} if message else {}
            advance()
    return found


def _refuse_unreadable(splits: Sequence[Split], progress: Progress) -> None:
    if messages := [text for split in splits for text in _failures(split, progress).values()]:
        remedy = f"To go on without {counted(len(messages), 'file')}, give --skip-unreadable."
        raise ExperimentError((" " if len(messages) == 1 else "\n").join([*messages, remedy]))


def without_unreadable(dataset: Dataset, progress: Progress) -> Dataset:
    sides = dataset.train, dataset.test or Split.empty()
    failures = [_failures(split, progress) for split in sides]
    if not any(failures):
        return dataset
    kept = (~np.isin(np.arange(len(s)), [*bad]) for s, bad in zip(sides, failures, strict=True))
    notes = [f"left out: {message}" for bad in failures for message in bad.values()]
    return dataclasses.replace(dataset.where(*kept), notes=(*dataset.notes, *notes))


def _refuse_dark_fourth_band(splits: Sequence[Split], extents: Sequence[list[Extent]]) -> None:
    faint = [
        place_of(origin)
        for split, of_split in zip(splits, extents, strict=True)
        for origin, extent in zip(split.origins, of_split, strict=False)  # Vectors have none.
        if extent.is_faint
    ]
    if 2 * len(faint) > sum(map(len, splits)):
        raise ExperimentError(
            f"These images would all be blank, whatever their labels: {some_of(faint, 3)}. Their "
            "fourth band is dark, and is read as transparency. If it holds something else, such "
            "as infrared, keep only three bands."
        )


def _read(
    split: Split, cache_bytes: float, on_image: Callable[[], None]
) -> tuple[Split, int, list[Extent]]:
    def read(index: int) -> tuple[np.ndarray | None, tuple[int, ...], int, Extent | None]:
        values = split.values(index)
        is_vector = values.ndim == 1
        image = values if is_vector else split.scale.rgb(values)
        facts = (
            np.atleast_2d(image).shape[:2],
            fingerprint(image),
            None if is_vector else Extent.of(values),
        )
        return image if image.nbytes <= share else None, *facts

    # An image far above its share means that the split will not fit, so it is dropped at once.
    share = 4 * cache_bytes / max(len(split), 1)
    kept: list[Any] = []
    sizes: list[tuple[int, ...]] = []
    extents: list[Extent] = []
    fingerprints = np.zeros(len(split), np.int64)
    checksum = zlib.crc32(split.labels.astype("<i4").tobytes())
    total = 0.0
    for image, size, mark, extent in each_image(read, len(split)):
        total += math.inf if image is None else image.nbytes
        checksum = zlib.crc32(crc_of(mark).to_bytes(4), checksum)
        fingerprints[len(sizes)] = mark
        sizes.append(size)
        extents += [extent] if extent else []
        if total <= cache_bytes:
            kept.append(image)
        else:
            kept.clear()
        on_image()
    split = Split.of(kept, split.labels, split.origins) if kept else split
    facts: Any = {"sizes": np.array(sizes, int).reshape(-1, 2), "fingerprints": fingerprints}
    return dataclasses.replace(split, **facts), checksum, extents
