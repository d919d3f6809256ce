"""A memory that holds a uniform sample of all the images that training has offered it."""

from typing import NamedTuple, Self

import numpy as np

from cflat_jax.data.batches import Extras


class Slots(NamedTuple):
    """(steps, B) each, and -1 for none."""

    written: np.ndarray
    """Where each new image goes after its step."""
    read: np.ndarray
    """Where each image of the first draw comes from."""


class Reservoir(NamedTuple):
    images: np.ndarray
    """The index of the image in each filled slot."""
    offers: np.ndarray
    """How many there have been. An image is offered in every epoch."""

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((), np.int64))

    def through(
        self, batches: np.ndarray, slots: int, rng: np.random.Generator
    ) -> tuple[Self, Extras]:
        """Each step draws two batches, and then offers its own. Returns the end, and the draws.

        None of this depends on the network, so all of it is settled before the first step.
        """
        filled = min(len(self.images), slots)
        offers = int(self.offers)
        images = np.zeros(slots, np.int64)
        images[:filled] = self.images[:filled]
        drawn, read = np.full((2, 2, *batches.shape), -1, np.int32)
        written = np.full_like(batches, -1)
        for step, batch in enumerate(batches):
            for draw in range(2):
                chosen = rng.choice(filled, min(filled, len(batch)), replace=False)
                read[draw, step, : len(chosen)] = chosen
                drawn[draw, step, : len(chosen)] = images[chosen]
            rows = np.flatnonzero(batch >= 0)
            lots = rng.integers(0, offers + rows + 1)
            wanted = np.where(filled + rows < slots, filled + rows, lots)
            # Of two images that take one slot, the later stays.
            for slot, row in dict(zip(wanted, rows, strict=True)).items():
                if slot < slots:
                    images[slot], written[step, row] = batch[row], slot
            filled = min(filled + len(rows), slots)
            offers = offers + len(rows)
        end = type(self)(images[:filled], np.array(offers, np.int64))
        return end, Extras(tuple(drawn), Slots(written, read[0]))
