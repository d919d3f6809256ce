"""A linear discriminant on a frozen backbone. The order of the tasks does not matter to it."""

import jax
import numpy as np

from cflat_jax.methods.core.bank import Bank
from cflat_jax.methods.core.discriminant import Discriminant
from cflat_jax.methods.core.near_copies import scenes_of, sizes_of
from cflat_jax.methods.core.refitting import Refitting
from cflat_jax.models.identity import Identity

_SMALL_CLASS = 100


class Probe(Refitting):
    draws_at_random = False

    def blank(self, key: jax.Array) -> Discriminant:
        return Discriminant.blank(self.num_classes)

    def fit(self, bank: Bank, like: Discriminant) -> Discriminant:
        by_length = bool(like.length_power)
        return Discriminant.fit(bank.features, bank.labels, self._scenes(bank), by_length)

    def _scenes(self, bank: Bank) -> np.ndarray:
        """Counts each class's separate examples. The exact number matters only in a small one."""
        counts = np.bincount(bank.labels, minlength=self.num_classes)
        small = bank.rows(counts[bank.labels] <= _SMALL_CLASS)
        if not len(small.labels):
            return counts
        shares = 1 / sizes_of(scenes_of(small), small.labels)
        scenes = np.bincount(small.labels, shares, self.num_classes)
        return np.where(counts <= _SMALL_CLASS, scenes, counts)

    def tuned(self, bank: Bank, like: Discriminant) -> Discriminant:
        """Users' vectors may be a table's rows, whose columns have units of their own."""
        if not isinstance(self.backbone, Identity):
            return like
        ways = [like._replace(length_power=power) for power in (1, 0)]
        return max(ways, key=lambda way: self._hits(bank, way))

    def _hits(self, bank: Bank, like: Discriminant) -> int:
        learned = np.unique(bank.labels)
        return sum(
            int((learned[scores.classifier[:, learned].argmax(1)] == labels).sum())
            for labels, scores in self.held_out(bank, like)
        )
