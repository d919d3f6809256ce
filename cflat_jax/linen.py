"""One training step for a Flax Linen `TrainState`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training.train_state import TrainState
from jax.typing import ArrayLike

from cflat_jax.optim.core.parts import batch_among, gradients

__all__ = ["train_step"]

State = TypeVar("State", bound=TrainState)


def train_step(
    state: State,
    loss_fn: Callable[..., Any],
    *args: Any,
    task: ArrayLike | None = None,
    has_aux: bool = False,
    accumulate: int = 1,
    shards: int = 1,
    **extra_args: Any,
) -> tuple[State, Any]:
    """Does what `jax.value_and_grad` and `state.apply_gradients` do, passing `grad_fn` on.

    `apply_gradients` cannot: its keywords never reach the optimizer. Call this inside `jax.jit`.

    Args:
        state: A `TrainState`, or a subclass, with any Optax optimizer.
        loss_fn: `loss_fn(params, *args)` returns the loss, or `(loss, aux)`. It is evaluated up to
            four times with only `params` changed, so all passes share their dropout key.
        *args: Further arguments of `loss_fn`, such as the batch.
        task: The task's index from 0, if the optimizer is to know it.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Return new BatchNorm statistics this way.
        accumulate: Take each gradient in this many parts of the batch, one after another. The
            batch is the first of `args`, with any array among them that has as many rows.
        shards: Perturb this many parts of it each along its own gradient (m-sharpness).
        **extra_args: Further keywords for the optimizer, which also gets the loss as `value`.

    Returns:
        The new state, and what `loss_fn` returned at the unperturbed parameters.

    Example:
        >>> import cflat_jax.linen, flax.linen as nn, jax, jax.numpy as jnp, optax
        >>> from flax.training.train_state import TrainState
        >>> model, x = nn.Dense(1), jnp.ones((8, 3))
        >>> state = TrainState.create(
        ...     apply_fn=model.apply,
        ...     params=model.init(jax.random.key(0), x),
        ...     tx=optax.chain(cflat_jax.cflat_turbo(), optax.sgd(0.01)),
        ... )
        >>> loss_fn = lambda params, x: jnp.mean((model.apply(params, x) - 1) ** 2)
        >>> state, loss = cflat_jax.linen.train_step(state, loss_fn, x)
        >>> bool(loss_fn(state.params, x) < loss)
        True
    """
    # Flax's FP8 layers hand back their new scales as gradients, which no optimizer may see.
    has_scales = isinstance(state.params, Mapping) and OVERWRITE_WITH_GRADIENT in state.params
    if has_scales and accumulate * shards != 1:
        raise ValueError("FP8 scales follow one pass a step. Leave out `accumulate` and `shards`.")
    batch, with_part = batch_among(args)

    def evaluate(params: Any, part: Any, number: Any) -> tuple[jax.Array, Any]:
        output = loss_fn(params, *with_part(part, number))
        return output[0] if has_aux else output, output

    _, output, grads, keywords = gradients(evaluate, state.params, batch, accumulate, shards)
    params: Any
    params, scales, of_all = state.params, {}, keywords["grad_fn"]
    if has_scales:
        scales = {OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        params, grads = params["params"], grads["params"]
        keywords["grad_fn"] = lambda point: of_all({**state.params, "params": point})["params"]
    tx, keywords = optax.with_extra_args_support(state.tx), keywords | {"task": task} | extra_args
    updates, opt_state = tx.update(grads, state.opt_state, params, **keywords)
    params = optax.apply_updates(params, updates)
    params = {"params": params} | scales if has_scales else params
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state), output
