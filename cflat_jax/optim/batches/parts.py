"""Cuts a batch into parts, and joins what the loss returns for them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.trained import PyTree

Reduction: TypeAlias = Literal["mean", "sum"]


@dataclasses.dataclass(frozen=True)
class Division:
    """How a batch is taken in parts. `cflat_jax.value_and_grad` explains the fields."""

    share: float = 1.0
    accumulate: int = 1
    shards: int = 1
    weight: Callable[..., ArrayLike] | None = None
    reduction: Reduction = "mean"
    aux_reduction: PyTree = None
    keeps_neighbours: bool = True
    """Otherwise the share is spread over the batch, alike on any number of devices."""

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
        """The number of parts."""
        return self.accumulate * self.shards


class Part(NamedTuple):
    batch: PyTree
    number: jax.Array
    """Tells the parts of one step apart, so that each can have its own random key."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Where each row of a batch goes.

    A cut array has the axes (shards, accumulate, rows, …). A shard is a run of neighbouring rows,
    so it stays on its device. Within it, the turns take rows from everywhere, so that every device
    has some of each.
    """

    shards: int
    accumulate: int
    size: int

    @classmethod
    def of(cls, batch: PyTree, division: Division) -> "Rows":
        shards = int(division.shards)
        accumulate = int(division.accumulate)
        sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
        if len(sizes) != 1 or sizes == {()}:
            raise ValueError(
                "To be split, the batch must hold only arrays with one number of rows. It is the "
                f"first argument after the parameters, and its arrays begin with {sorted(sizes)}."
            )
        ((size,),) = sizes
        if size == 0 or size % (shards * accumulate):
            raise ValueError(f"{size} rows cannot be split into {shards * accumulate} parts.")
        return cls(shards, accumulate, size)

    def cut(self, batch: PyTree) -> Part:
        def of_array(array: jax.Array) -> jax.Array:
            per_turn = self.size // (self.shards * self.accumulate)
            shape = (self.shards, per_turn, self.accumulate, *jnp.shape(array)[1:])
            return jnp.swapaxes(jnp.reshape(array, shape), 1, 2)

        parts = jax.tree.map(of_array, batch)
        return Part(parts, self._numbers(like=jax.tree.leaves(parts)[0]))

    def _numbers(self, like: jax.Array) -> jax.Array:
        numbers = jnp.arange(self.shards * self.accumulate).reshape(self.shards, self.accumulate)
        # With explicit mesh axes, all that `vmap` maps over has to be sharded alike.
        sharding = jax.typeof(like).sharding
        if shard_axis := sharding.spec[0]:
            numbers = jax.sharding.reshard(numbers, sharding.update(spec=jax.P(shard_axis)))
        return numbers

    def join(
        self, values: jax.Array, fractions: jax.Array, whole: Any, how: Reduction | None
    ) -> jax.Array:
        """Makes one value from those of all parts, with the shape that `whole` has.

        `fractions` are the parts' shares of the batch's weight.
        """
        if values.shape[2:] != whole.shape:
            if whole.shape[:1] != (self.size,) or values.shape[3:] != whole.shape[1:]:
                raise ValueError(
                    f"An auxiliary value of shape {whole.shape} changes with the batch's size, so "
                    "its first axis must have one entry for each example."
                )
            return jnp.swapaxes(values, 1, 2).reshape(whole.shape)

        is_integer = jnp.issubdtype(values.dtype, jnp.integer)
        if how == "sum" or (how is None and is_integer):
            return values.sum((0, 1))
        mean = _weighted_mean(values, fractions)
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
