"""One training step for a Flax `nnx.Optimizer`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from cflat_jax.optim.core.parts import batch_among, gradients

__all__ = ["train_step"]


def train_step(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    loss_fn: Callable[..., Any],
    *args: Any,
    task: ArrayLike | None = None,
    has_aux: bool = False,
    accumulate: int = 1,
    shards: int = 1,
    **extra_args: Any,
) -> Any:
    """Does what `nnx.value_and_grad` and `optimizer.update` do, passing `grad_fn` on.

    The model and the optimizer change in place. BatchNorm statistics and random streams advance
    once, and all passes of the step share their dropout masks. Call this inside `nnx.jit`.

    Args:
        model: The model. The variables that `optimizer.wrt` selects are trained.
        optimizer: An `nnx.Optimizer` with any Optax optimizer.
        loss_fn: `loss_fn(model, *args)` returns the loss, or `(loss, aux)`.
        *args: Further arguments of `loss_fn`: the batch, and any `nnx.Rngs` or other modules.
        task: The task's index from 0, if the optimizer is to know it.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        accumulate: Take each gradient in this many parts of the batch, one after another. The
            batch is the first of `args`, with any array among them that has as many rows.
        shards: Perturb this many parts of it each along its own gradient (m-sharpness).
        **extra_args: Further keywords for the optimizer, which also gets the loss as `value`.

    Returns:
        What `loss_fn` returned at the unperturbed parameters.

    Example:
        >>> import cflat_jax.nnx, jax.numpy as jnp, optax
        >>> from flax import nnx
        >>> model, x = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), jnp.ones((8, 3))
        >>> tx = optax.chain(cflat_jax.cflat_turbo(), optax.sgd(0.01))
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> loss_fn = lambda model, x: jnp.mean((model(x) - 1) ** 2)
        >>> loss = cflat_jax.nnx.train_step(model, optimizer, loss_fn, x)
        >>> bool(loss_fn(model, x) < loss)
        True
    """
    if accumulate == shards == 1:
        output, grads, keywords = _at_once(model, optimizer.wrt, loss_fn, args, has_aux)
    else:
        parts = accumulate, shards
        output, grads, keywords = _in_parts(model, optimizer.wrt, loss_fn, args, has_aux, parts)
    takes_keywords = isinstance(optimizer.tx, optax.GradientTransformationExtraArgs)
    keywords |= {"task": task} | extra_args
    optimizer.update(model, grads, **(keywords if takes_keywords else {}))
    return output


def _at_once(model: Any, wrt: Any, loss_fn: Any, args: Any, has_aux: bool) -> tuple[Any, Any, Any]:
    # Taken before the first pass, which advances the random streams and the statistics.
    snapshot = _copy_modules((model, args))

    def perturbed_loss(params: nnx.State) -> jax.Array:
        copy, copied_args = _copy_modules(snapshot)
        nnx.update(copy, params)
        output = loss_fn(copy, *copied_args)
        return output[0] if has_aux else output

    trained = nnx.DiffState(0, wrt)
    output, grads = nnx.value_and_grad(loss_fn, argnums=trained, has_aux=has_aux)(model, *args)
    loss = output[0] if has_aux else output
    return output, grads, {"grad_fn": jax.grad(perturbed_loss), "value": loss}


def _in_parts(
    model: Any, wrt: Any, loss_fn: Any, args: Any, has_aux: bool, parts: tuple[int, int]
) -> tuple[Any, Any, Any]:
    """Each part starts from the step's first state. Statistics are averaged, and counts add up."""
    kept_model, kept_args = _copy_modules((model, args))
    batch, with_part = batch_among(kept_args)

    def changing(tree: Any) -> Any:
        return nnx.state(_modules_in(tree), nnx.Not(nnx.Any(nnx.Param, nnx.RngKey, wrt)))

    def is_count(leaf: Any) -> bool:
        return jnp.issubdtype(jnp.result_type(leaf), jnp.integer)

    def evaluate(params: nnx.State, part: Any, number: Any) -> tuple[jax.Array, Any]:
        copy, own_args = both = _copy_modules((kept_model, with_part(part, number)))
        nnx.update(copy, params)
        keys = nnx.state(modules := _modules_in(both), nnx.RngKey)
        nnx.update(modules, jax.tree.map(lambda key: _folded(key, number), keys))
        output = loss_fn(copy, *own_args)
        pairs = zip(before, jax.tree.leaves(changing(both)), strict=True)
        after = [new - old if is_count(old) else new for old, new in pairs]
        return output[0] if has_aux else output, (output, after)

    before, structure = jax.tree.flatten(changing((model, args)))
    params = nnx.state(kept_model, wrt)
    _, (output, after), grads, keywords = gradients(evaluate, params, batch, *parts)
    pairs = zip(before, after, strict=True)
    after = [old + new if is_count(old) else new.astype(old.dtype) for old, new in pairs]
    nnx.update(_modules_in((model, args)), jax.tree.unflatten(structure, after))
    return output, grads, keywords


def _folded(keys: jax.Array, number: Any) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), number).reshape(keys.shape)


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _modules_in(tree: Any) -> list[Any]:
    return [*filter(_is_stateful, jax.tree.leaves(tree, is_leaf=_is_stateful))]


def _copy_modules(tree: Any) -> Any:
    """Copies the variables of all NNX objects in `tree`, together, so that shared ones stay so."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_stateful)
    copies = iter(nnx.clone(_modules_in(tree)))
    return jax.tree.unflatten(structure, [next(copies) if _is_stateful(x) else x for x in leaves])
