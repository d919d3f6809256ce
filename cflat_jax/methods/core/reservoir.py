"""A memory that holds a uniform sample of all the images that training has offered it."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import optax

from cflat_jax.data.batches import Batch, Extras
from cflat_jax.methods.core.abilities import KeepsImages, LearnsOnline
from cflat_jax.methods.core.classifier import ClassifierObjective, OneNetwork, Weights
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.methods.core.objectives import Outputs


class Slots(NamedTuple):
    """(steps, B) each, and -1 for none."""

    written: np.ndarray
    """Where each new image goes after its step."""
    read: np.ndarray
    """Where each image of the first draw comes from."""


class Reservoir(NamedTuple):
    """A uniform sample of all the images that training has offered it."""

    images: np.ndarray
    """The index of the image in each filled slot."""
    offers: np.ndarray
    """How many there have been. An image is offered in every epoch."""

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros((), np.int64))

    def through(
        self, batches: np.ndarray, slots: int, rng: np.random.Generator, draws: int = 2
    ) -> tuple[Self, Extras]:
        """Each step draws some batches, and then offers its own. Returns the end, and the draws.

        None of this depends on the network, so all of it is settled before the first step.
        """
        filled = min(len(self.images), slots)
        offers = int(self.offers)
        images = np.zeros(slots, np.int64)
        images[:filled] = self.images[:filled]
        drawn, read = np.full((2, draws, *batches.shape), -1, np.int32)
        written = np.full_like(batches, -1)
        for step, batch in enumerate(batches):
            for draw in range(draws):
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


class ReservoirObjective(ClassifierObjective):
    def replayed(
        self, params: Weights, stats: Any, drawn: Batch, key: jax.Array
    ) -> tuple[Outputs, Any]:
        """Does what `outputs` does, for a drawn batch. That is empty at the very first step."""
        has_any = drawn.valid.any()
        filled = drawn._replace(valid=drawn.valid | ~has_any)  # BatchNorm would divide by 0.
        outputs, after = self.outputs(params, stats, filled, key)
        return outputs, optax.tree.where(has_any, after, stats)


class WithReservoir(OneNetwork, KeepsImages, LearnsOnline):
    """A method whose state has a `Reservoir` called `reservoir`."""

    options_type: ClassVar[type[MemoryOptions]] = MemoryOptions
    learns_later = "any classes"
    learns_online = "without tasks"

    @property
    def slots(self) -> int:
        return self.options.memory or self.options.memory_per_class * self.num_classes

    def drawn(
        self, reservoir: Reservoir, batches: np.ndarray, key: jax.Array, draws: int
    ) -> tuple[Reservoir, Extras]:
        """Returns the reservoir after these batches, and what each step replays."""
        rng = np.random.default_rng(int(jax.random.bits(key)))
        return reservoir.through(batches, self.slots, rng, draws)

    def for_prediction(self, state: Any) -> Any:
        return state._replace(reservoir=Reservoir.empty())

    def kept_images(self, state: Any) -> np.ndarray:
        return state.reservoir.images

    def without_images(self, state: Any, is_dropped: np.ndarray) -> Any:
        return _with_images(state, state.reservoir.images[~is_dropped])

    def grown(self, state: Any, fresh: Any) -> Any:
        return _with_images(super().grown(state, fresh), np.arange(len(state.reservoir.images)))


def _with_images(state: Any, images: np.ndarray) -> Any:
    return state._replace(reservoir=state.reservoir._replace(images=images))
