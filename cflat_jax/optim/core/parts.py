"""Gradients of a batch in parts: one after another for memory, or side by side for m-sharpness."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.trained import PyTree
from cflat_jax.optim.core.transformation import Shards


class Gradients(NamedTuple):
    loss: jax.Array
    aux: Any
    grads: PyTree
    keywords: dict[str, Any]
    """For `update`."""


def gradients(
    loss_fn: Callable[[PyTree, Any, Any], tuple[jax.Array, Any]],
    params: PyTree,
    batch: Any,
    accumulate: int = 1,
    shards: int = 1,
) -> Gradients:
    """Of the mean of `loss_fn(params, part, number)` over the parts of `batch`.

    `number` is None for a batch in one piece. The parts' auxiliary values are joined: those with a
    row for each example in the batch's order, integers by their sum, and others by their mean.
    """
    validation.positive_integer(accumulate=accumulate, shards=shards)
    if accumulate == shards == 1:
        (loss, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch, None)
        grad_fn = jax.grad(lambda point: loss_fn(point, batch, None)[0])
        return Gradients(loss, aux, grads, {"grad_fn": grad_fn, "value": loss})

    def of_shard(point: PyTree, shard: Any) -> tuple[PyTree, Any]:
        def add(total: PyTree, part: Any) -> tuple[PyTree, Any]:
            output, grads = jax.value_and_grad(loss_fn, has_aux=True)(point, *part)
            return optax.tree.add_scale(total, 1 / accumulate, grads), output

        return jax.lax.scan(add, optax.tree.zeros_like(point), shard)

    def of_all(point: PyTree) -> tuple[PyTree, Any]:
        return jax.vmap(of_shard, (None, 0))(point, parts)

    def mean(each: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.mean(0), each)

    parts = _split(batch, shards, accumulate), jnp.arange(shards * accumulate).reshape(shards, -1)
    each, outputs = of_all(params)
    loss, aux = jax.tree.map(_joined, outputs, jax.eval_shape(loss_fn, params, batch, 0))
    keywords = {"grad_fn": lambda point: mean(of_all(point)[0]), "value": loss}
    if shards > 1:
        keywords["shards"] = Shards(each, parts, lambda point, shard: of_shard(point, shard)[0])
    return Gradients(loss, aux, mean(each), keywords)


def _split(batch: Any, shards: int, accumulate: int) -> Any:
    """(shards, accumulate, rows, …). A device's rows stay on it, and it has some of every turn."""
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()} or min(sizes)[0] % (shards * accumulate):
        raise ValueError(
            f"To be split into {shards * accumulate} parts, the batch's arrays need one number of "
            f"rows that this divides. They have {sorted(sizes)}."
        )
    return jax.tree.map(
        lambda x: jnp.reshape(x, (shards, -1, accumulate, *x.shape[1:])).swapaxes(1, 2), batch
    )


def _joined(parts: jax.Array, whole: Any) -> jax.Array:
    if parts.shape[2:] != whole.shape:
        if parts.shape[3:] != whole.shape[1:]:
            raise ValueError(f"An auxiliary value of shape {whole.shape} needs its examples first.")
        return parts.swapaxes(1, 2).reshape(whole.shape)
    is_count = jnp.issubdtype(parts.dtype, jnp.integer)
    return parts.sum((0, 1), parts.dtype) if is_count else parts.mean((0, 1))


def batch_among(args: tuple[Any, ...]) -> tuple[Any, Callable[[Any, Any], tuple[Any, ...]]]:
    """The first argument, and any array with as many rows; and what puts a part in their place.

    Each part gets its own fold of an argument that is a random key.
    """
    rows = [jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(args[:1])[:1]]

    def is_key(arg: Any) -> bool:
        return hasattr(arg, "dtype") and jnp.issubdtype(arg.dtype, jax.dtypes.prng_key)

    batch = {at: a for at, a in enumerate(args) if not at or getattr(a, "shape", ())[:1] in rows}

    def with_part(part: Any, number: Any) -> tuple[Any, ...]:
        if number is None:
            return args
        own = (jax.random.fold_in(a, number) if is_key(a) and not a.shape else a for a in args)
        return tuple(part.get(at, arg) for at, arg in enumerate(own))

    return batch, with_part
