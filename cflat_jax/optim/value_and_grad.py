"""The call that owns the loss."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import hand_over
from cflat_jax.optim.batches.measuring import measure_call
from cflat_jax.optim.batches.parts import Division, Reduction
from cflat_jax.optim.core.trained import PyTree, is_float_array
from cflat_jax.optim.link.stepping import is_climber


def value_and_grad(
    optimizer: optax.GradientTransformation,
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    share: float = 1.0,
    accumulate: int = 1,
    shards: int = 1,
    weight: Callable[..., ArrayLike] | None = None,
    reduction: Reduction = "mean",
    aux_reduction: PyTree = None,
    axis_name: PyTree = None,
) -> Callable[..., tuple[Any, PyTree, Any]]:
    """Works like `jax.value_and_grad`, with the gradient corrected by one of our optimizers.

    Hand that gradient to any Optax chain. `share`, `accumulate` and `shards` split the batch along
    the first axis of its arrays. Each part then gets its own fold of any random key among the
    further arguments, and the last three settings say how the parts add up.

    Args:
        optimizer: One of this package's optimizers, such as `cflat_jax.cflat_turbo()`.
        loss_fn: `loss_fn(params, batch, *args)` returns the loss. `params` is any tree, such as an
            Equinox model. Its floating-point arrays are trained; its other leaves get None.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        share: Take the further gradients on this much of the batch, which is another block of
            rows at each step. The gradient that counts is still the whole batch's, so the loss
            keeps its meaning. With a quarter, SAM costs 1.25 gradients a step, and C-Flat 2. More
            than a half would save nothing, and counts as 1.
        accumulate: Take each gradient in this many parts, one after another, to save memory. This
            and `shards` change a loss whose rows belong together, as with in-batch negatives.
        shards: Perturb this many parts each along its own gradient (m-sharpness).
        weight: `weight(batch, *args)` returns what the loss divides by, such as the number of
            unmasked tokens. The default is the number of rows.
        reduction: Whether the loss is a "mean" or a "sum" over the batch.
        aux_reduction: The same for the auxiliary values, or a tree of such words that is a prefix
            of theirs. By default, integers are summed and floats are averaged. A value with a row
            for each example comes back whole, in the batch's order.
        axis_name: For parameters that a `shard_map` has split, the axis's name or their partition
            specs.

    Returns:
        A function `(state, params, batch, *args, task=None, **keywords)`, where `state` comes from
        `optimizer.init(params)` and `task` is the index of the task from 0. Other keywords go to
        `loss_fn`. It returns what `loss_fn` gives at `params`, the corrected gradient, and the new
        state. `sam` with a share passes over the whole batch only at its perturbed weights, so it
        returns what `loss_fn` gives there.

    Examples:
        >>> import cflat_jax, jax.numpy as jnp
        >>> turbo = cflat_jax.cflat_turbo()
        >>> loss_fn = lambda w, x: jnp.mean((x @ w - 1) ** 2)
        >>> loss_and_grad = cflat_jax.value_and_grad(turbo, loss_fn)
        >>> params, batch = jnp.zeros(3), jnp.ones((8, 3))
        >>> state = turbo.init(params)
        >>> for _ in range(20):
        ...     loss, grads, state = loss_and_grad(state, params, batch)
        ...     params = params - 0.05 * grads
        >>> bool(loss < 1e-3)
        True
    """
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            "The first argument must be an optimizer, such as `cflat_jax.sam()`, and the loss "
            f"comes second. Got {optimizer!r:.80}."
        )
    division = Division(share, accumulate, shards, weight, reduction, aux_reduction)

    def loss_and_grad(
        state: Any, params: PyTree, *args: Any, task: ArrayLike | None = None, **keywords: Any
    ) -> tuple[Any, PyTree, Any]:
        climbs = is_climber(_own(state))
        if not any(map(is_float_array, jax.tree.leaves(params))):
            raise ValueError("`params` holds no floating-point array, so nothing can be trained.")
        call = loss_fn, params, args, has_aux, division, keywords
        measured = measure_call(*call, share_comes_first=climbs)
        measured, (grads, state) = hand_over(
            measured, optimizer.update, state, params, task=task, axis_name=axis_name
        )
        return measured.output(has_aux), grads, state

    return loss_and_grad


def _own(state: Any) -> Any:
    """A chain would return updates. Taken for gradients, they would lead uphill."""
    while hasattr(state, "inner_state"):  # As under `optax.inject_hyperparams`.
        state = state.inner_state
    if not hasattr(state, "grad_evals"):
        raise TypeError(
            "`cflat_jax.value_and_grad` takes one of this package's optimizers alone, not a chain. "
            "Call its result as `loss_and_grad(state, params, batch)`, with the state from that "
            "optimizer's `init`, and hand the gradient to your chain."
        )
    return state
