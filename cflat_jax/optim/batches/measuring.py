"""Takes a loss's gradient, at once or in parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import Backward, Measured
from cflat_jax.optim.batches.parts import Part, Reduction, Rows, Split, with_own_keys
from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.trained import PyTree, is_float_array
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions

PartLoss: TypeAlias = Callable[[PyTree, PyTree, Any], tuple[jax.Array, PyTree]]
"""From the parameters, a part of the batch and its number, to the loss and auxiliary values.
The number is None for a batch in one piece."""
_ONLY_THE_BATCH = (
    "Only the batch is split into parts, and that is the first argument after the parameters. "
    "Put every array that has a row for each example into it, as in `(images, labels)`."
)


class _Output(NamedTuple):
    loss: jax.Array
    aux: PyTree
    fraction: jax.Array
    """The part's share of the batch's weight."""


_Evaluate: TypeAlias = Callable[[Part], tuple[Backward, _Output]]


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
        if is_part and len(args) > 1:
            error.add_note(_ONLY_THE_BATCH)
        raise
    if not has_aux:
        return output, None
    if not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError("With `has_aux=True`, `loss_fn` must return a pair: (loss, aux).")
    return output[0], output[1]


def measure_call(
    loss_fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...], has_aux: bool, split: Split
) -> Measured:
    """Measures a user's `loss_fn(params, *args)`, whose first argument is the batch."""

    def of_part(point: PyTree, part: PyTree, number: Any) -> tuple[jax.Array, PyTree]:
        if number is None:
            return call_loss(loss_fn, point, args, has_aux)
        own_args = (part, *with_own_keys(args[1:], number))
        return call_loss(loss_fn, point, own_args, has_aux, is_part=True)

    return measure(of_part, params, args, split)


def measure(
    loss_fn: PartLoss,
    params: PyTree,
    args: tuple[Any, ...],
    split: Split,
    reads_whole: bool = False,
) -> Measured:
    """Takes the loss and its gradients. `args` begin with the batch, and go to `split.weight`.

    With a share, an optimizer runs the rest's backward pass when it suits it, and the compiler
    drops the one behind `whole`. A caller that `reads_whole` itself has both use the same pass.
    """
    batch = args[0] if args else None
    if not split.is_whole:
        return _in_parts(loss_fn, params, batch, args[1:], split, reads_whole)

    def grad_fn(point: PyTree) -> PyTree:
        return _forward(loss_fn, point, batch, None)[1](1)

    loss, backward, aux = _forward(loss_fn, params, batch, None)
    return Measured.of_whole(loss, aux, backward(1), grad_fn)


def _in_parts(
    loss_fn: PartLoss,
    params: PyTree,
    batch: PyTree,
    args: tuple[Any, ...],
    split: Split,
    reads_whole: bool,
) -> Measured:
    rows = Rows.of(batch, split)

    def weight_of(part: PyTree) -> jax.Array:
        if split.weight is None:
            return jnp.asarray(len(jax.tree.leaves(part)[0]), float)
        return jnp.asarray(split.weight(part, *args), float)

    total_weight = weight_of(batch)

    def of_part(point: PyTree, part: Part) -> tuple[Backward, _Output]:
        fraction = weight_of(part.batch) / total_weight
        weight = fraction if split.reduction == "mean" else 1
        loss, pull_back, aux = _forward(loss_fn, point, part.batch, part.number)

        def backward(factor: ArrayLike) -> PyTree:
            grads = pull_back(factor * weight)
            if split.weight is None:
                return grads
            # The mean over a part that is all padding is 0/0.
            return jax.tree.map(lambda leaf: jnp.where(fraction == 0, 0, leaf), grads)

        return backward, _Output(loss, aux, fraction)

    def of_shard(point: PyTree, turns: Part) -> tuple[Backward, _Output]:
        return _in_turn(functools.partial(of_part, point), turns, _floats_of(point))

    def of_group(point: PyTree, group: Part) -> tuple[Backward, _Output]:
        return _side_by_side(functools.partial(of_shard, point), group)

    def total(grads: PyTree) -> PyTree:
        return grads if rows.shards == 1 else jax.tree.map(lambda leaf: leaf.sum(0), grads)

    def grad_fn(point: PyTree) -> PyTree:
        backwards = (of_group(point, group)[0] for group in groups)
        return functools.reduce(optax.tree.add, (total(backward(1)) for backward in backwards))

    groups = rows.groups(batch)
    backwards, outputs = zip(*(of_group(params, group) for group in groups), strict=True)

    # Scaled by this, the share of one shard stands for the whole batch.
    scale = float(rows.shards / rows.share)
    perturbed = backwards[0](scale)
    whole = optax.tree.scale(1 / scale, total(perturbed))
    rest: Backward | None = None
    if rows.share < 1:
        rest_now = total(backwards[1](1))
        whole = optax.tree.add(whole, rest_now)
        is_put_off = is_traced(rest_now) and not reads_whole

        def rest(factor: ArrayLike) -> PyTree:
            return total(backwards[1](factor)) if is_put_off else _scaled(rest_now, factor)

    shapes = jax.eval_shape(lambda: loss_fn(params, batch, jnp.int32(0)))
    return Measured(
        *_joined(outputs, shapes, rows, split),
        whole=whole,
        grad_fn=grad_fn,
        perturbed=perturbed,
        gradient_at=lambda point, turns: of_shard(point, turns)[0](scale),
        rows=groups[0] if rows.shards > 1 else _first(groups[0]),
        rest=rest,
        share=rows.share,
        shards=rows.shards,
    )


def _joined(outputs: Sequence[_Output], shapes: Any, rows: Rows, split: Split) -> tuple[Any, Any]:
    """Returns the whole batch's loss and auxiliary values, which are to have `shapes`."""
    fractions = [output.fraction for output in outputs]

    def subtree(how: Reduction | None, whole: PyTree, *groups: PyTree) -> PyTree:
        return jax.tree.map(
            lambda shape, *values: rows.join(list(values), fractions, shape, how), whole, *groups
        )

    return jax.tree.map(
        subtree,
        (split.reduction, split.aux_reduction),
        tuple(shapes),
        *((output.loss, output.aux) for output in outputs),
        is_leaf=lambda node: node is None,
    )


def _in_turn(evaluate: _Evaluate, turns: Part, like: PyTree) -> tuple[Backward, _Output]:
    """Sums the gradients over the first axis, one after another, and stacks the outputs."""
    if len(turns.number) == 1:
        return _only(evaluate, turns)

    def add(total: PyTree, part: Part) -> tuple[PyTree, _Output]:
        grads, output = with_fast_convolutions(_at_once(evaluate))(part)
        return optax.tree.add(total, grads), output

    total, outputs = jax.lax.scan(add, optax.tree.zeros_like(like), turns)
    return functools.partial(_scaled, total), outputs


def _side_by_side(evaluate: _Evaluate, group: Part) -> tuple[Backward, _Output]:
    """Maps over the first axis. The gradient of a single shard has no such axis."""
    if len(group.number) == 1:
        return _only(evaluate, group)
    grads, outputs = jax.vmap(_at_once(evaluate))(group)
    return functools.partial(_scaled, grads), outputs


def _only(evaluate: _Evaluate, parts: Part) -> tuple[Backward, _Output]:
    backward, output = evaluate(_first(parts))
    return backward, jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), output)


def _first(parts: Part) -> Part:
    return jax.tree.map(lambda leaf: leaf[0], parts)


def _at_once(evaluate: _Evaluate) -> Callable[[Part], tuple[PyTree, _Output]]:
    def both_passes(part: Part) -> tuple[PyTree, _Output]:
        backward, output = evaluate(part)
        return backward(1), output

    return both_passes


def _scaled(grads: PyTree, factor: ArrayLike) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(factor, leaf.dtype) * leaf, grads)


def _floats_of(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if is_float_array(leaf) else None, params)


def _forward(loss_fn: PartLoss, params: PyTree, *args: Any) -> tuple[jax.Array, Backward, PyTree]:
    """Is `jax.vjp` by the floating-point arrays of any tree. Its other leaves get None."""

    def of_floats(floats: PyTree) -> tuple[jax.Array, PyTree]:
        merged = jax.tree.map(lambda old, new: old if new is None else new, params, floats)
        loss, aux = loss_fn(merged, *args)
        if not isinstance(loss, jax.Array | float) or jnp.ndim(loss):
            raise TypeError(
                "`loss_fn` must return one number, or with `has_aux=True` a pair of that and "
                f"anything else. Its loss is {jax.tree.map(jnp.shape, loss)} in shape."
            )
        return loss, aux

    loss, pull_back, aux = jax.vjp(of_floats, _floats_of(params), has_aux=True)
    return loss, lambda factor: pull_back(jnp.full_like(loss, factor))[0], aux
