"""Reads images in threads, ahead of their use. Pillow releases the GIL."""

import contextlib
import dataclasses
import math
import os
import zlib
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import numpy as np

from cflat_jax.data.dataset import Split

T = TypeVar("T")
_AT_A_TIME = 64


def ahead(make: Callable[[int], T], positions: range, threads: int = 16) -> Generator[T]:
    """`make` at each position, in order, with each thread up to one position ahead."""
    if len(positions) < 2:
        yield from map(make, positions)
        return
    import grain  # Slow to import, and a wrong option should be refused quickly.

    threads = min(os.cpu_count() or 1, threads)
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)

    def attempt(position: int) -> tuple[Any, Exception | None]:
        try:
            return make(position), None
        except Exception as error:  # Grain would add its own notes to the message.
            return None, error

    results = iter(grain.MapDataset.source(positions).map(attempt).to_iter_dataset(reading))
    with contextlib.closing(results):
        for value, error in results:
            if error is not None:
                raise error
            yield value


def each_image(read: Callable[[int], T], count: int) -> Generator[T]:
    """`ahead` for work so small that a thread takes many positions at a time."""

    def some(start: int) -> list[T]:
        return [read(index) for index in range(start, min(start + _AT_A_TIME, count))]

    for results in ahead(some, range(0, count, _AT_A_TIME)):
        yield from results


def read_through(
    split: Split, cache_bytes: float, on_image: Callable[[], None]
) -> tuple[Split, int]:
    """Decodes every image once, so that a broken file stops the run before it trains.

    Returns the split with its sizes, in memory if it fits in `cache_bytes`; and a checksum of all
    its content.
    """

    def read(index: int) -> tuple[np.ndarray | None, tuple[int, ...], int]:
        image = split.image(index)
        return image if image.nbytes <= share else None, image.shape, zlib.crc32(image.tobytes())

    # An image far above its share means that the split will not fit, so it is dropped at once.
    share, kept, sizes = 4 * cache_bytes / len(split), list[Any](), []
    checksum, total = zlib.crc32(split.labels.astype("<i4").tobytes()), 0.0
    for image, shape, own_checksum in each_image(read, len(split)):
        total += math.inf if image is None else image.nbytes
        checksum = zlib.crc32(own_checksum.to_bytes(4), checksum)
        sizes.append(shape[:2])
        if total <= cache_bytes:
            kept.append(image)
        else:
            kept.clear()
        on_image()
    split = Split.of(kept, split.labels) if kept else split
    return dataclasses.replace(split, sizes=np.array(sizes)), checksum
