"""Gives an optimizer's rule the interface of an Optax transformation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.cpu_convolutions import with_fast_convolutions
from cflat_jax.optim.core.geometry import Vector, norm
from cflat_jax.optim.core.step import Anchor, Outcome, Step, zero_counters
from cflat_jax.optim.core.trained import Mask, PyTree, TrainedLeaves

_SHARDS = "cflat_jax_shards"


class Shards(NamedTuple):
    """Parts of a batch that are each perturbed along their own gradient."""

    grads: PyTree
    batches: Any
    """Like `grads`, with a leading axis for the shards."""
    grad_fn: Callable[[PyTree, Any], PyTree]
    """Of the parameters and one of `batches`."""


def transformation(
    rule: Callable[[Step, Any], Outcome],
    mask: Mask,
    initial_state: Callable[[TrainedLeaves], Any] = lambda _: zero_counters(),
    *,
    needs_task: bool = False,
    adaptive: bool = False,
) -> optax.GradientTransformationExtraArgs:
    validation.one_of("adaptive", adaptive, (False, True))

    def init(params: PyTree) -> Any:
        trained = TrainedLeaves.of(params, mask)
        trained.warn_of_half_precision()
        return initial_state(trained)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        grad_fn: Callable[[PyTree], PyTree] | None = None,
        task: ArrayLike | None = None,
        shards: Shards | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, Any]:
        del extra_args  # Meant for other links of the chain.
        call = "call `tx.update(grads, state, params, grad_fn=grad_fn)`"
        if params is None:
            raise ValueError(f"`params` is missing. This transformation perturbs them: {call}.")
        if not callable(grad_fn):
            raise ValueError(
                f"`grad_fn` is missing or not a function: {call}, where `grad_fn(params)` returns "
                "the gradients on the current batch. With Flax, use `cflat_jax.linen.train_step` "
                "or `cflat_jax.nnx.train_step`."
            )
        if task is None and needs_task:
            raise ValueError(
                "`task` is missing. With `num_tasks` set, pass the task's index from 0: "
                "`tx.update(grads, state, params, grad_fn=grad_fn, task=t)`."
            )

        trained = TrainedLeaves.of(params, mask, updates)
        current = state.last_task if task is None else _task_index(task)

        def corrected(grads: PyTree, grad_fn: Any, axis: str | None = None) -> Outcome:
            gradient = trained.take(grads, "`updates`")
            _refuse_manual_shards(gradient, state.grad_evals)
            step = Step(
                origin=Anchor(trained.take(params, "`params`"), gradient, norm(gradient)),
                gradient_at=_restrict(grad_fn, trained),
                epsilon=max((float(jnp.finfo(kind).eps) for kind in trained.dtypes), default=0.0),
                index=jnp.where(current == state.last_task, state.task_step, 0),
                task=current,
                state=state,
                adaptive=adaptive,
                shard_axis=axis,
            )
            return rule(step, state)

        direction, after = _over(shards, corrected) if shards else corrected(updates, grad_fn)
        return trained.put(direction, updates), after

    return optax.GradientTransformationExtraArgs(init, update)


def _over(shards: Shards, corrected: Callable[..., Outcome]) -> Outcome:
    """The shards start from one state and decide together. Their results are averaged."""

    def of_one(grads: PyTree, batch: Any) -> Outcome:
        return corrected(grads, lambda params: shards.grad_fn(params, batch), _SHARDS)

    each = jax.vmap(of_one, axis_name=_SHARDS)(shards.grads, shards.batches)
    return jax.tree.map(
        lambda x: x.mean(0) if jnp.issubdtype(x.dtype, jnp.floating) else x[0], each
    )


def _restrict(
    grad_fn: Callable[[PyTree], PyTree], trained: TrainedLeaves
) -> Callable[[Vector], Vector]:
    """`grad_fn` as a function of the trained leaves alone."""

    def gradient_at(point: Vector) -> Vector:
        return trained.take(grad_fn(trained.put(point, trained.params)), "The result of `grad_fn`")

    # The cache of `jit` has the user's loss traced once, however many branches evaluate it.
    staged = jax.jit(with_fast_convolutions(gradient_at))

    def dispatch(point: Vector) -> Vector:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in point)
        return staged(point) if is_traced else gradient_at(point)

    return dispatch


def _task_index(task: ArrayLike) -> jax.Array:
    is_integer = jnp.shape(task) == () and jnp.issubdtype(jnp.result_type(task), jnp.integer)
    if not is_integer or (not isinstance(task, jax.core.Tracer) and int(task) < 0):  # type: ignore[arg-type]
        raise ValueError(f"`task` must be one integer, counted from 0, but got {task!r}.")
    return jnp.asarray(task).astype(jnp.int32)


def _refuse_manual_shards(gradient: Vector, counter: jax.Array) -> None:
    """Inside `shard_map`, devices that share one state have to see one gradient."""

    def varying_axes(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    if axes := frozenset().union(*map(varying_axes, gradient)) - varying_axes(counter):
        raise ValueError(
            f"The gradients differ along the `shard_map` axes {sorted(axes)}, so each device "
            "would measure its own norm. Replicate the parameters and differentiate "
            "`jax.lax.pmean(loss)`, or shard the parameters under `jax.jit` instead."
        )
