"""Cuts a batch into parts, and joins what the loss returns for them."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.trained import PyTree

Reduction: TypeAlias = Literal["mean", "sum"]


@dataclasses.dataclass(frozen=True)
class Split:
    """How a batch is taken in parts. `cflat_jax.value_and_grad` explains the fields."""

    share: float = 1.0
    accumulate: int = 1
    shards: int = 1
    weight: Callable[..., ArrayLike] | None = None
    reduction: Reduction = "mean"
    aux_reduction: PyTree = None

    def __post_init__(self) -> None:
        validation.share(share=self.share)
        validation.positive_integer(accumulate=self.accumulate, shards=self.shards)
        validation.one_of("reduction", self.reduction, ("mean", "sum"))
        for reduction in jax.tree.leaves(self.aux_reduction):
            validation.one_of("aux_reduction", reduction, ("mean", "sum"))
        if self.weight is not None and not callable(self.weight):
            raise ValueError(f"`weight` must be a function of the batch, but got {self.weight!r}.")

    @property
    def is_whole(self) -> bool:
        return self.share == self.accumulate == self.shards == 1

    @property
    def count(self) -> int:
        """The most parts that a batch can have."""
        return self.accumulate * self.shards * (2 if self.share < 1 else 1)


class Part(NamedTuple):
    batch: PyTree
    number: jax.Array
    """Tells the parts of one step apart, so that each can have its own random key."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Where each row of a batch goes.

    The rows form one or two groups: the share that is perturbed, and any rest. An array of a group
    has the axes (shards, accumulate, rows, …). A shard is a run of neighbouring rows, so it stays
    on its device. Within it, the turns and the share take rows from everywhere, so that every
    device has some of each.
    """

    shards: int
    accumulate: int
    blocks: int
    share: Fraction
    """A turn's rows are cut into `blocks`, and the share takes this much of each."""

    @classmethod
    def of(cls, batch: PyTree, split: Split) -> "Rows":
        shards = int(split.shards)
        accumulate = int(split.accumulate)
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
        if len(sizes) != 1 or sizes == {()}:
            raise ValueError(
                "To be split, the batch must hold only arrays with one number of rows. It is the "
                f"first argument after the parameters, and its arrays begin with {sorted(sizes)}."
            )
        ((size,),) = sizes
        if size == 0 or size % (shards * accumulate):
            raise ValueError(f"{size} rows cannot be split into {shards * accumulate} parts.")
        per_turn = size // (shards * accumulate)
        perturbed = max(1, round(per_turn * float(split.share)))
        blocks = math.gcd(perturbed, per_turn)
        return cls(shards, accumulate, blocks, Fraction(perturbed, per_turn))

    @property
    def size(self) -> int:
        return self.shards * self.accumulate * self.blocks * self.share.denominator

    def groups(self, batch: PyTree) -> list[Part]:
        """Returns the share's parts, and then those of any rest."""
        leaves, structure = jax.tree.flatten(batch)
        groups = []
        for index, arrays in enumerate(zip(*map(self._cut, leaves), strict=True)):
            numbers = self._numbers(index, like=arrays[0])
            groups.append(Part(jax.tree.unflatten(structure, arrays), numbers))
        return groups

    def _numbers(self, group: int, like: jax.Array) -> jax.Array:
        size = self.shards * self.accumulate
        numbers = group * size + jnp.arange(size).reshape(self.shards, self.accumulate)
        # With explicit mesh axes, all that `vmap` maps over has to be sharded alike.
        sharding = jax.typeof(like).sharding
        if shard_axis := sharding.spec[0]:
            numbers = jax.sharding.reshard(numbers, sharding.update(spec=jax.P(shard_axis)))
        return numbers

    def _cut(self, array: jax.Array) -> list[jax.Array]:
        """Returns the groups of an array that has a row for each example."""
        tail = jnp.shape(array)[1:]
        shape = (self.shards, self.blocks, self.share.denominator, self.accumulate, *tail)
        blocks = jnp.moveaxis(jnp.reshape(array, shape), 3, 1)
        groups = [blocks]
        if self.share < 1:
            groups = jnp.split(blocks, [self.share.numerator], axis=3)
        return [jax.lax.collapse(group, 2, 4) for group in groups]

    def _uncut(self, groups: list[jax.Array]) -> jax.Array:
        """Undoes `_cut`."""
        tail = groups[0].shape[3:]
        blocks = [
            group.reshape(*group.shape[:2], self.blocks, group.shape[2] // self.blocks, *tail)
            for group in groups
        ]
        return jnp.moveaxis(jnp.concatenate(blocks, 3), 1, 3).reshape(self.size, *tail)

    def join(
        self, groups: list[jax.Array], fractions: list[jax.Array], whole: Any, how: Reduction | None
    ) -> jax.Array:
        """Makes one value from those of all parts, with the shape that `whole` has.

        `fractions` are the parts' shares of the batch's weight.
        """
        if groups[0].shape[2:] != whole.shape:
            if whole.shape[:1] != (self.size,) or groups[0].shape[3:] != whole.shape[1:]:
                raise ValueError(
                    f"An auxiliary value of shape {whole.shape} changes with the batch's size, so "
                    "its first axis must have one entry for each example."
                )
            return self._uncut(groups)

        values = jnp.concatenate(groups, 1)
        is_integer = jnp.issubdtype(values.dtype, jnp.integer)
        if how == "sum" or (how is None and is_integer):
            return values.sum((0, 1))
        mean = _weighted_mean(values, jnp.concatenate(fractions, 1))
        if is_integer:
            mean = jnp.round(mean)
        return mean if values.dtype == bool else mean.astype(values.dtype)


def _weighted_mean(values: jax.Array, fractions: jax.Array) -> jax.Array:
    """Averages over the first two axes. A part of no weight may hold anything, such as 0/0."""
    fractions = jnp.expand_dims(fractions, range(2, values.ndim))
    counts = fractions != 0
    # Measured from one of the values, the mean of equal values is exact. Otherwise statistics
    # that are frozen would drift by rounding, step after step.
    largest = jnp.where(counts, values, -jnp.inf).max((0, 1))
    base = jnp.where(jnp.isfinite(largest), largest, 0)
    return base + jnp.where(counts, fractions * (values - base), 0).sum((0, 1))


def with_own_keys(args: PyTree, number: jax.Array) -> PyTree:
    """Gives part `number` its own fold of every random key in `args`."""

    def folded(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.vmap(jax.random.fold_in, (0, None))(leaf.ravel(), number).reshape(leaf.shape)
        if leaf.dtype == jnp.uint32 and leaf.shape[-1:] == raw_key.shape:
            return jax.random.key_data(folded(jax.random.wrap_key_data(leaf)))
        return leaf

    raw_key = jax.eval_shape(jax.random.PRNGKey, 0)
    return jax.tree.map(folded, args)
