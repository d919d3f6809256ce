"""One training step for a Flax Linen `TrainState`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import optax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training.train_state import TrainState
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import hand_over
from cflat_jax.optim.batches.measuring import measure_call
from cflat_jax.optim.batches.parts import Division, Reduction

__all__ = ["train_step"]

State = TypeVar("State", bound=TrainState)


def train_step(
    state: State,
    loss_fn: Callable[..., Any],
    *args: Any,
    task: ArrayLike | None = None,
    has_aux: bool = False,
    share: float = 1.0,
    accumulate: int = 1,
    shards: int = 1,
    weight: Callable[..., ArrayLike] | None = None,
    reduction: Reduction = "mean",
    aux_reduction: Any = None,
    extra_args: Mapping[str, Any] | None = None,
) -> tuple[State, Any]:
    """Does what `jax.value_and_grad` and `state.apply_gradients` do, passing `grad_fn` on.

    `apply_gradients` cannot: its keywords never reach the optimizer. Call this inside `jax.jit`.

    `share` and the five arguments after it split the batch, as in `cflat_jax.value_and_grad`. The
    batch is the first of `args`.

    Args:
        state: A `TrainState`, or a subclass, with any Optax optimizer.
        loss_fn: `loss_fn(params, *args)` returns the loss, or `(loss, aux)`. It is evaluated up to
            four times with only `params` changed, so all passes share their dropout key.
        *args: Further arguments of `loss_fn`, such as the batch.
        task: The task's index from 0, if the optimizer is to know it.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. Return new BatchNorm statistics this way.
        extra_args: Further keywords for the optimizer, which also gets the loss as `value`.

    Returns:
        The new state, and what `loss_fn` returned at the unperturbed parameters. For `sam` with a
        share, it is at the perturbed ones.

    Examples:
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
    division = Division(share, accumulate, shards, weight, reduction, aux_reduction)
    # Flax's FP8 layers hand back their new scales as gradients, which no optimizer may see.
    has_scales = isinstance(state.params, Mapping) and OVERWRITE_WITH_GRADIENT in state.params
    if has_scales and not division.is_whole:
        raise ValueError("FP8 scales follow one pass a step, so the batch cannot be split.")
    params: Any = state.params["params"] if has_scales else state.params
    measured = measure_call(loss_fn, state.params, args, has_aux, division)
    scales = {}
    if has_scales:
        scales[OVERWRITE_WITH_GRADIENT] = measured.whole[OVERWRITE_WITH_GRADIENT]
        measured = measured.converted(
            lambda grads: grads["params"], lambda point: {**state.params, "params": point}
        )

    update = optax.with_extra_args_support(state.tx).update
    keywords = {"task": task, **(extra_args or {})}
    measured, (updates, opt_state) = hand_over(
        measured, update, state.opt_state, params, **keywords
    )
    params = optax.apply_updates(params, updates)
    if has_scales:
        params = {"params": params, **scales}
    new_state = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
    return new_state, measured.output(has_aux)
