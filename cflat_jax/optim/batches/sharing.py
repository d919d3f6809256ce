"""Chooses the rows of a batch that form its share."""

import dataclasses
import math
import warnings
from fractions import Fraction
from typing import Self

import jax
import jax.numpy as jnp

from cflat_jax.optim.batches.parts import Division, Rows
from cflat_jax.optim.core.trained import PyTree

_MOST = Fraction(1, 2)
"""A further gradient on a share can take two passes over it, so a larger one would save nothing."""
_GOLDEN = 2654435761
"""2³² over the golden ratio. Its multiples are spread evenly, with no short period."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The batch is a number of equal runs, and the share is one block from each.

    Every shard and every device has whole runs, so no row has to move. A block's rows are
    neighbours, which keeps pairs and groups together.
    """

    runs: int
    run_length: int
    length: int

    @classmethod
    def of(cls, batch: PyTree, rows: Rows, division: Division) -> Self | None:
        """Returns None where a share would save nothing."""
        share = float(division.share)
        devices = _devices_along_rows(jax.tree.leaves(batch)[0])
        runs = math.lcm(rows.shards, math.gcd(devices, rows.size))
        if not division.keeps_neighbours:
            runs = math.lcm(runs, math.gcd(max(1, round(rows.size * share)), rows.size))
        run_length = rows.size // runs
        blocks = cls(runs, run_length, max(1, round(run_length * share)))
        saves = blocks.fraction <= _MOST
        taken = blocks.fraction if saves else 1
        if taken > 1.5 * share:
            warnings.warn(
                f"A share of {share:g} becomes {float(taken):.2g}. It needs whole rows, at most "
                f"half of the {run_length} that each device or shard has.",
                stacklevel=2,
            )
        return blocks if saves else None

    @property
    def fraction(self) -> Fraction:
        return Fraction(self.length, self.run_length)

    def as_parts(self, rows: Rows) -> Rows:
        """Takes the share in as few turns as need no more memory than those of `rows`."""
        fewest = min(math.ceil(self.fraction * rows.accumulate), self.length)
        turns = next(n for n in range(fewest, self.length + 1) if self.length % n == 0)
        return Rows(rows.shards, turns, self.runs * self.length)

    def take(self, batch: PyTree, step: jax.Array) -> PyTree:
        """Each round of steps takes every block once.

        The rounds begin at scattered blocks. Otherwise a cache's refreshes, or the epochs of
        unshuffled data, could meet the same block every time.
        """
        count = math.ceil(1 / self.fraction)
        first = (jnp.uint32(step // count) * jnp.uint32(_GOLDEN)) >> 16
        block = (jnp.int32(first) + step % count) % count

        def of_array(array: jax.Array) -> jax.Array:
            by_run = jnp.reshape(array, (self.runs, self.run_length, *jnp.shape(array)[1:]))
            # A last block that would be short begins earlier.
            blocks = jax.lax.dynamic_slice_in_dim(
                by_run, block * self.length, self.length, axis=1, allow_negative_indices=False
            )
            return jax.lax.collapse(blocks, 0, 2)

        return jax.tree.map(of_array, batch)


def _devices_along_rows(array: jax.Array) -> int:
    """How an array lies along automatic mesh axes is not known yet, so all of them count."""
    sharding = jax.typeof(array).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    axes = [*mesh.auto_axes, *jax.tree.leaves(sharding.spec[0])]
    return math.prod(mesh.shape[axis] for axis in axes)
