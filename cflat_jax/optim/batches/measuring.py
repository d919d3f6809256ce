"""Takes a loss's gradient, at once or in parts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import Measured, Share
from cflat_jax.optim.batches.parts import Division, Part, Reduction, Rows, with_own_keys
from cflat_jax.optim.batches.sharing import Blocks
from cflat_jax.optim.core.trained import PyTree, floats_of, with_floats
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions

PartLoss: TypeAlias = Callable[[PyTree, PyTree, Any], tuple[jax.Array, PyTree]]
"""From the parameters, a part of the batch and its number, to the loss and auxiliary values.
The number is None for a batch in one piece."""
_OF_PARTS = (
    "The loss was given a part of the batch, so it has to accept fewer rows. Only the batch is "
    "split into parts, and that is the first argument after the parameters. Put every array that "
    "has a row for each example into it, as in `(images, labels)`."
)


class _Output(NamedTuple):
    loss: jax.Array
    aux: PyTree
    fraction: jax.Array
    """The part's share of the batch's weight."""


def call_loss(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...],
    has_aux: bool,
    is_part: bool = False,
) -> tuple[jax.Array, PyTree]:
    """Returns a user's loss and auxiliary values, which are None without `has_aux`."""
    try:
        output = loss_fn(params, *args)
    except (TypeError, ValueError) as error:
        if is_part:
            error.add_note(_OF_PARTS)
        raise
    if not has_aux:
        return output, None
    if not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError("With `has_aux=True`, `loss_fn` must return a pair: (loss, aux).")
    return output[0], output[1]


def measure_call(
    loss_fn: Callable[..., Any],
    params: PyTree,
    args: tuple[Any, ...],
    has_aux: bool,
    division: Division,
    keywords: dict[str, Any] | None = None,
    share_comes_first: bool = False,
) -> Measured:
    """Measures a user's `loss_fn(params, *args, **keywords)`. The batch is the first of `args`."""
    named = keywords or {}

    def of_part(point: PyTree, part: PyTree, number: Any) -> tuple[jax.Array, PyTree]:
        if number is None:
            return call_loss(functools.partial(loss_fn, **named), point, args, has_aux)
        own_args, own_named = with_own_keys((args[1:], named), number)
        own_loss = functools.partial(loss_fn, **own_named)
        return call_loss(own_loss, point, (part, *own_args), has_aux, is_part=True)

    if division.weight is not None:
        division = dataclasses.replace(division, weight=functools.partial(division.weight, **named))
    return measure(of_part, params, args, division, share_comes_first)


def measure(
    loss_fn: PartLoss,
    params: PyTree,
    args: tuple[Any, ...],
    division: Division,
    share_comes_first: bool = False,
) -> Measured:
    """Takes the loss and its gradients. `args` begin with the batch, and go to `division.weight`.

    An optimizer for which the `share_comes_first` reads neither, so they are left out.
    """
    batch = args[0] if args else None
    in_parts = _InParts(loss_fn, args, division)
    share = in_parts.share() if division.share < 1 else None

    def in_one_piece(point: PyTree, _: None) -> tuple[PyTree, Any]:
        return _gradient(loss_fn, point, batch, None)

    evaluate: Any = in_one_piece
    join: Any = tuple
    rows = None
    if division.count > 1:
        evaluate = functools.partial(in_parts.of_shard, scale=division.shards)
        join = functools.partial(in_parts.join, params)
        rows = _by_shard(Rows.of(batch, division).cut(batch))

    def at(point: PyTree) -> tuple[PyTree, PyTree, Any]:
        """Returns the whole batch's gradient, those of the shards, and the outputs."""
        if division.shards == 1:
            grads, outputs = evaluate(point, rows)
            return grads, grads, outputs
        grads, outputs = jax.vmap(functools.partial(evaluate, point))(rows)
        return jax.tree.map(lambda leaf: leaf.mean(0), grads), grads, outputs

    if share and share_comes_first:
        whole, by_shard, loss, aux = floats_of(params), None, None, None
    else:
        whole, by_shard, outputs = at(params)
        loss, aux = join(outputs)
    further = by_shard, evaluate, rows, join, int(division.shards), share
    return Measured(loss, aux, whole, lambda point: at(point)[0], *further)


class _InParts(NamedTuple):
    """A loss, and the batch that is to be split."""

    loss_fn: PartLoss
    args: tuple[Any, ...]
    division: Division

    def of_shard(self, point: PyTree, turns: Part, scale: float) -> tuple[PyTree, _Output]:
        """Sums the gradients of the turns, one after another, and stacks their outputs."""
        of_part = functools.partial(self._of_part, point, scale)
        if len(turns.number) == 1:
            grads, output = of_part(_first(turns))
            return grads, _with_leading_axis(output)

        def add(total: PyTree, part: Part) -> tuple[PyTree, _Output]:
            grads, output = with_fast_convolutions(of_part)(part)
            return optax.tree.add(total, grads), output

        return jax.lax.scan(add, optax.tree.zeros_like(floats_of(point)), turns)

    def _of_part(self, point: PyTree, scale: float, part: Part) -> tuple[PyTree, _Output]:
        fraction = self._weight_of(part.batch) / self._weight_of(self.args[0])
        factor = scale * self._counted(fraction)
        grads, (loss, aux) = _gradient(self.loss_fn, point, *part, factor=factor)
        # The mean over a part that is all padding is 0/0. An optimizer sees to that in its share.
        if self.division.weight is not None and self.division.count > 1:
            grads = jax.tree.map(lambda leaf: jnp.where(fraction == 0, 0, leaf), grads)
        return grads, _Output(loss, aux, fraction)

    def _counted(self, fraction: jax.Array) -> ArrayLike:
        """Returns the factor with which a part's loss enters the batch's."""
        return fraction if self.division.reduction == "mean" else 1

    def _weight_of(self, part: PyTree) -> jax.Array:
        if self.division.weight is None:
            return jnp.asarray(len(jax.tree.leaves(part)[0]), float)
        return jnp.asarray(self.division.weight(part, *self.args[1:]), float)

    def share(self) -> Share | None:
        batch = self.args[0] if self.args else None
        rows = Rows.of(batch, self.division)
        blocks = Blocks.of(batch, rows, self.division)
        if blocks is None:
            return None
        scale = float(rows.shards / blocks.fraction)

        def rows_at(step: jax.Array) -> Part:
            return _by_shard(blocks.as_parts(rows).cut(blocks.take(batch, step)))

        def evaluate(point: PyTree, turns: Part) -> tuple[PyTree, jax.Array]:
            grads, output = self.of_shard(point, turns, scale)
            return grads, scale * jnp.sum(self._counted(output.fraction) * output.loss)

        return Share(blocks.fraction, rows_at, evaluate)

    def join(self, params: PyTree, outputs: _Output) -> tuple[Any, Any]:
        """Returns the whole batch's loss and auxiliary values."""
        batch, division = self.args[0], self.division
        rows = Rows.of(batch, division)
        shapes = jax.eval_shape(lambda: self.loss_fn(params, batch, jnp.int32(0)))
        if rows.shards == 1:
            outputs = _with_leading_axis(outputs)

        def subtree(how: Reduction | None, whole: PyTree, parts: PyTree) -> PyTree:
            return jax.tree.map(
                lambda shape, values: rows.join(values, outputs.fraction, shape, how), whole, parts
            )

        return jax.tree.map(
            subtree,
            (division.reduction, division.aux_reduction),
            tuple(shapes),
            (outputs.loss, outputs.aux),
            is_leaf=lambda node: node is None,
        )


def _by_shard(parts: Part) -> Part:
    """A single shard has no axis of its own."""
    return _first(parts) if len(parts.number) == 1 else parts


def _first(parts: Part) -> Part:
    return jax.tree.map(lambda leaf: leaf[0], parts)


def _with_leading_axis(output: _Output) -> _Output:
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), output)


def _gradient(
    loss_fn: PartLoss, params: PyTree, *args: Any, factor: ArrayLike = 1
) -> tuple[PyTree, tuple[jax.Array, PyTree]]:
    """Differentiates by the floating-point arrays of any tree. Its other leaves get None."""

    def of_floats(floats: PyTree) -> tuple[jax.Array, PyTree]:
        loss, aux = loss_fn(with_floats(params, floats), *args)
        if not isinstance(loss, jax.Array | float) or jnp.ndim(loss):
            raise TypeError(
                "`loss_fn` must return one number, or with `has_aux=True` a pair of that and "
                f"anything else. Its loss is {jax.tree.map(jnp.shape, loss)} in shape."
            )
        return loss, aux

    loss, pull_back, aux = jax.vjp(of_floats, floats_of(params), has_aux=True)
    return pull_back(jnp.full_like(loss, factor))[0], (loss, aux)
