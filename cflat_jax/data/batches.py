"""Which images form each batch. All have one shape, so a short last one needs no compilation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from cflat_jax.data.images.pipeline import DRAWS


class Batch(NamedTuple):
    """The images of one step, with their labels."""

    images: jax.Array
    """The normalised images as float32 (B, H, W, 3), or vectors as (B, features)."""
    labels: jax.Array
    """The labels as int32 (B,), numbered in the order of learning."""
    valid: jax.Array
    """For each row, False if it only pads a short batch by repeating another."""
    others: tuple["Batch", ...] = ()
    """Further batches of the same size, if the phase has `Extras`."""
    notes: Any = None
    """This step's rows of the `Extras`' notes."""


class Extras(NamedTuple):
    """What the steps of a phase get besides their batches. Every array begins (steps, B)."""

    indices: tuple[np.ndarray, ...]
    """Of further batches, which are augmented afresh. -1 is padding, after the real images."""
    notes: Any
    """A tree of arrays, passed on as they are."""


class Picks(NamedTuple):
    """Some rows of a batch, before any image is read."""

    indices: np.ndarray
    valid: np.ndarray
    draws: np.ndarray | None
    """(rows, `DRAWS`) for augmentation, or None for test views."""


@dataclasses.dataclass(frozen=True)
class Epochs:
    """Passes over some images. A batch follows from the seed, its epoch and its position alone."""

    indices: np.ndarray
    batch_size: int
    count: int = 1
    seed: tuple[int, ...] | None = None
    """None keeps the order, and takes test views."""
    extras: Extras = Extras((), None)  # noqa: RUF009  It is immutable.
    is_shuffled: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.indices) // self.batch_size)

    @property
    def steps(self) -> int:
        return self.count * self.steps_per_epoch

    def members(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        return self._order(epoch)[position * self.batch_size :][: self.batch_size]

    def picks(self, step: int, rows: np.ndarray, part: int = 0) -> Picks:
        """Part 0 is the step's own batch, and the others are its extras."""
        members = self.extras.indices[part - 1][step] if part else self.members(step)
        count = int((members >= 0).sum())
        sources = rows % max(count, 1)
        draws = None
        if self.seed is not None:
            epoch, position = divmod(step, self.steps_per_epoch)
            rng = np.random.default_rng([1 + position, *self.seed, epoch])
            draws = rng.random((part + 1, self.batch_size, DRAWS))[part, sources]
        return Picks(np.maximum(members[sources], 0), rows < count, draws)

    @functools.cached_property
    def _order(self) -> Callable[[int], np.ndarray]:
        indices = np.asarray(self.indices)
        seed = self.seed
        if seed is None or not self.is_shuffled:
            return lambda epoch: indices
        return functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([0, *seed, epoch]).permutation(indices)
        )
