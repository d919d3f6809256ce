"""A feed turns picks into views on the devices: from images kept there, or streamed by the host.

Training gets them in blocks: a `Batch` of uint8 views with a leading axis of steps. Blocks look the
same from either feed, so both drive one compiled program.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.backends.devices import Devices
from cflat_jax.backends.hosts import usable_cores
from cflat_jax.data.batches import Batch, Epochs, Picks
from cflat_jax.data.dataset import Split
from cflat_jax.data.images import views
from cflat_jax.data.images.pipeline import Jitter, Kernel, Pipeline, Window
from cflat_jax.data.inputs import Inputs, Vectors
from cflat_jax.data.reading import ahead, each_image
from cflat_jax.options import Count, Options, Trait

FeedName = Literal["device", "host"]
_BLOCK_STEPS = 256
_BLOCK_BYTES = 2**25


class FeedOptions(Options):
    feed: Annotated[Literal["auto", "device", "host"], Trait.FREE] = "auto"
    """Where the images are kept. device keeps them all on the devices, and host sends them batch by
    batch. auto chooses device if they fit, but on a CPU only if they are small."""
    eval_batch_size: Annotated[Count, Trait.FREE]
    """The most images at a time when testing and reading features. It changes results only by
    rounding. Default: 256 for images up to 64 px and 64 for larger ones, or fewer for small tasks,
    but never fewer than --batch-size."""


class _Rows(NamedTuple):
    """What the host sends for a batch."""

    source: Any
    """uint8 squares, vectors, or indices of the images on the device."""
    window: Window | None
    """None if the images are squares of the right size already."""
    jitter: Jitter
    labels: Any
    valid: Any


@dataclasses.dataclass(frozen=True)
class Feed(abc.ABC):
    split: Split
    pipeline: Inputs
    devices: Devices

    def block_length(self, batch_size: int) -> int:
        view_bytes = math.prod(self.pipeline.shape) * np.dtype(self.pipeline.dtype).itemsize
        batch_bytes = -(-batch_size // self.devices.count) * view_bytes
        return max(1, min(_BLOCK_STEPS, _BLOCK_BYTES // batch_bytes))

    def blocks(self, epochs: Epochs, skip: int = 0) -> Generator[Batch]:
        """Yields all steps but the first `skip`. The last block is filled up with zeros."""
        parts = range(1 + len(epochs.extras.indices))
        viewer = self._viewer(epochs)
        length = self.block_length(epochs.batch_size * len(parts))
        rows = self.devices.own_rows(epochs.batch_size)

        def load(first: int) -> tuple[list[_Rows], Any]:
            steps = range(first, min(first + length, epochs.steps))
            loaded = [self._load([epochs.picks(s, rows, part) for s in steps]) for part in parts]
            places = np.ix_(steps, rows % epochs.batch_size)
            notes = jax.tree.map(lambda note: note[places], epochs.extras.notes)
            return jax.tree.map(functools.partial(_filled_up, length), (loaded, notes))

        firsts = range(skip, epochs.steps, length)
        for first, block in zip(firsts, ahead(load, firsts, threads=1), strict=True):
            count = np.int32(min(length, epochs.steps - first))
            loaded, notes = self.devices.shard(block)
            main, *others = (_block(viewer, self.stored, part, count) for part in loaded)
            yield main._replace(others=tuple(others), notes=notes)

    def in_order(self, indices: np.ndarray, batch_size: int) -> Generator[Batch]:
        """Yields normalised test views."""
        epochs = Epochs(indices, batch_size)
        scaling = self.pipeline.scaling
        rows = self.devices.own_rows(batch_size)
        steps = range(epochs.steps)
        for block in ahead(lambda at: self._load([epochs.picks(at, rows)]), steps, threads=1):
            yield _batch(self._viewer(epochs), self.stored, self.devices.shard(block), scaling)

    @property
    def stored(self) -> jax.Array | None:
        """The images that the devices keep."""
        return None

    @abc.abstractmethod
    def _load(self, batches: Sequence[Picks]) -> _Rows:
        """Loads the rows, with a leading axis for the batches.

        It runs in a thread, and touches no device.
        """

    def _viewer(self, epochs: Epochs) -> "_Viewer":
        return _Viewer(self.pipeline.shape, self.pipeline.dtype, self.devices)


class VectorFeed(Feed):
    def _load(self, batches: Sequence[Picks]) -> _Rows:
        indices, valid, _ = _stacked(batches)
        vectors = np.array([[self.split.image(index) for index in batch] for batch in indices])
        return _Rows(vectors, None, Jitter(), self.split.labels[indices], valid)


class _ImageFeed(Feed):
    pipeline: Pipeline

    def _viewer(self, epochs: Epochs) -> "_Viewer":
        kernel = self.pipeline.kernel(training=epochs.seed is not None)
        plain = super()._viewer(epochs)
        return dataclasses.replace(plain, reach=self.pipeline.reach, kernel=kernel)


class HostFeed(_ImageFeed):
    """Decodes and resizes on the host's cores. Each host reads only its own rows."""

    def _load(self, batches: Sequence[Picks]) -> _Rows:
        # The cores share out the rows, since a block of large images may hold a single batch.
        picks = jax.tree.map(lambda *fields: np.concatenate(fields), *batches)
        count = len(picks.indices)
        size = min(-(-count // usable_cores()), len(batches[0].indices))

        def read(start: int) -> _Rows:
            return self._read(jax.tree.map(lambda field: field[start : start + size], picks))

        def by_batch(*parts: np.ndarray) -> np.ndarray:
            return np.concatenate(parts).reshape(len(batches), -1, *parts[0].shape[1:])

        return jax.tree.map(by_batch, *ahead(read, range(0, count, size)))

    def _read(self, picks: Picks) -> _Rows:
        pipeline = self.pipeline
        indices = picks.indices.tolist()
        images = {index: self.split.image(index) for index in set(indices)}
        sizes = np.array([images[index].shape[:2] for index in indices])
        windows, jitter = pipeline.draw(sizes, picks.draws)
        kernel = pipeline.kernel(training=picks.draws is not None)
        squares = [
            views.cut_on_host(images[index], Window(*window), pipeline.image_size, kernel)
            for index, *window in zip(indices, *windows, strict=True)
        ]
        return _Rows(np.stack(squares), None, jitter, self.split.labels[indices], picks.valid)


class DeviceFeed(_ImageFeed):
    """Every device keeps all images as uint8, so the host sends only indices and draws.

    Images keep their size, in the corner of a canvas that holds the largest. But where training
    sees no more than the test view, and that takes less room, it is kept instead.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        size = self.pipeline.image_size
        return len(self.split), *((size, size) if self._keeps_views else self._canvas), 3

    @functools.cached_property
    def stored(self) -> jax.Array:
        stored = np.zeros(self.shape, np.uint8)

        def read(index: int) -> np.ndarray:
            image = self.split.image(index)
            return views.centre_on_host(image, self.pipeline) if self._keeps_views else image

        for index, image in enumerate(each_image(read, len(stored))):
            stored[index, : image.shape[0], : image.shape[1]] = image
        return cast(jax.Array, self.devices.replicate(stored))

    def _load(self, batches: Sequence[Picks]) -> _Rows:
        indices, valid, draws = _stacked(batches)
        window, jitter = self.pipeline.draw(self._sizes[indices], draws)
        labels = self.split.labels[indices]
        sources = indices.astype(np.int32)
        return _Rows(sources, None if self._keeps_views else window, jitter, labels, valid)

    @property
    def _sizes(self) -> np.ndarray:
        assert self.split.sizes is not None
        return self.split.sizes

    @functools.cached_property
    def _canvas(self) -> list[int]:
        return self._sizes.max(0, initial=1).tolist()

    @functools.cached_property
    def _keeps_views(self) -> bool:
        is_smaller = self.pipeline.image_size**2 <= math.prod(self._canvas)
        return is_smaller and not self.pipeline.crops_at_random


def make_feed(name: FeedName, split: Split, inputs: Inputs, devices: Devices) -> Feed:
    if isinstance(inputs, Vectors):
        return VectorFeed(split, inputs, devices)
    return (DeviceFeed if name == "device" else HostFeed)(split, inputs, devices)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _filled_up(length: int, array: np.ndarray) -> np.ndarray:
    if len(array) == length:
        return array
    filled = np.zeros((length, *array.shape[1:]), array.dtype)
    filled[: len(array)] = array
    return filled


@dataclasses.dataclass(frozen=True)
class _Viewer:
    shape: tuple[int, ...]
    dtype: type
    devices: Devices
    reach: int = 0
    kernel: Kernel = "bicubic"

    def __call__(self, stored: jax.Array | None, block: _Rows, step: Any) -> jax.Array:
        """Returns one step's views."""

        def view(row: _Rows) -> jax.Array:
            image = row.source if stored is None else stored[row.source]
            if row.window is not None:
                image = views.cut_on_device(image, row.window, self.shape[0], self.kernel)
            return views.jittered(image, row.jitter, self.reach)

        rows = jax.tree.map(lambda field: field[step], block)
        return self.devices.by_rows(jax.vmap(view)(rows))


@functools.partial(jax.jit, static_argnames="viewer")
def _block(viewer: _Viewer, stored: jax.Array | None, block: _Rows, count: Any) -> Batch:
    # Step by step, since resizing holds a batch of whole images in float32.
    images = jnp.zeros((*block.valid.shape, *viewer.shape), viewer.dtype)
    images = jax.lax.fori_loop(
        0, count, lambda step, done: done.at[step].set(viewer(stored, block, step)), images
    )
    return viewer.devices.by_rows(Batch(images, block.labels, block.valid), axis=1)


@functools.partial(jax.jit, static_argnames="viewer")
def _batch(viewer: _Viewer, stored: jax.Array | None, block: _Rows, scaling: Any) -> Batch:
    images = views.normalised(viewer(stored, block, 0), scaling)
    return viewer.devices.by_rows(Batch(images, block.labels[0], block.valid[0]))
