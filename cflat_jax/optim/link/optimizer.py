"""Gives an optimizer's rule the interface of an Optax transformation."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import Measured
from cflat_jax.optim.core import precision, validation
from cflat_jax.optim.core.branching import is_traced, one_after
from cflat_jax.optim.core.step import Outcome, Step, zero_counters
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves, sharded_like
from cflat_jax.optim.core.vector import Vector, norm
from cflat_jax.optim.link import agreement
from cflat_jax.optim.link.ending import ended
from cflat_jax.optim.link.masks import Mask, trained_leaves
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions

GradFn = Callable[[PyTree], PyTree]
Rule = Callable[[Step, Any], Outcome]
_SHARDS = "cflat_jax_shards"
_CALL = "call `tx.update(grads, state, params, grad_fn=grad_fn)`"


class Optimizer(optax.GradientTransformationExtraArgs):
    """An Optax transformation that turns a gradient into a corrected gradient.

    As a link in a chain, call it as `update(grads, state, params, grad_fn=grad_fn)`. It ignores
    keywords that are meant for other links, and takes these:

    - `grad_fn(params)` returns the gradient at other parameters, with the batch, random key and
      scale that gave `grads`. It gets the whole tree, frozen leaves included.
    - `task` is an integer from 0, which may be traced. When it changes, the optimizer starts
      again. With None, it stays in the current task.
    - `check_gradient=False` skips the comparison of `grads` with `grad_fn` at the first step.

    `optax.tree.get(state, name)` reads a field of its state. Every state has these:

    - `grad_evals` counts the gradients since `init`, yours included. One on a share of the batch
      counts as that share. It stops at 2³¹ − 1, and is −1 after a failed comparison.
    - `task_step` counts the steps of the current task, and `last_task` is that task.

    `sam(rho="auto")` adds `steered_radius`, which is the radius of its next step. `msam` adds its
    `velocity`. `cflat_pp` adds its `threshold_level`, and whether its last step ran C-Flat as
    `last_fired`.
    """

    _mask: Mask = None

    def on_trained(self, base: optax.GradientTransformation) -> optax.GradientTransformation:
        """Restricts `base` to the leaves that this optimizer's `mask` selects.

        Frozen leaves already have a gradient of zero. This also keeps weight decay from moving
        them, and spares their moments.
        """

        def labels(params: PyTree) -> PyTree:
            trained = trained_leaves(params, self._mask)
            return trained.tree_of(trained.flags)

        return optax.partition({True: base, False: optax.set_to_zero()}, labels)


def transformation(
    rule: Rule,
    mask: Mask,
    initial_state: Callable[[TrainedLeaves], Any] = lambda _: zero_counters(),
    *,
    needs_task: bool = False,
    adaptive: bool = False,
    reads_gradient: bool = True,
) -> Optimizer:
    validation.one_of("adaptive", adaptive, (False, True))

    def init(params: PyTree) -> Any:
        trained = trained_leaves(params, mask)
        trained.warn_of_half_precision()
        return initial_state(trained)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        grad_fn: GradFn | None = None,
        task: ArrayLike | None = None,
        check_gradient: bool = True,
        flat_gradients: Measured | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, Any]:
        if params is None:
            raise ValueError(f"`params` is missing. This transformation perturbs them: {_CALL}.")
        if not callable(grad_fn):
            raise ValueError(
                f"`grad_fn` is missing or not a function: {_CALL}, where `grad_fn(params)` returns "
                "the gradients on the current batch. Or use `cflat_jax.value_and_grad`; with Flax, "
                "`cflat_jax.linen.train_step` or `cflat_jax.nnx.train_step`."
            )
        if task is None:
            _notice_missing_task(needs_task, extra_args)
        current = state.last_task if task is None else _task_index(task)
        is_replicated = flat_gradients is not None and flat_gradients.is_replicated
        trained = trained_leaves(params, mask, updates, is_replicated)

        def step_from(grads: PyTree, grad_fn: GradFn) -> Step:
            g = trained.take(grads, "`updates`")
            _refuse_manual_shards(g, state.grad_evals)
            index = jnp.where(current == state.last_task, state.task_step, 0)
            # A rule that ignores g must not have it computed for the sake of its norm.
            g_norm = norm(g) if reads_gradient else jnp.zeros((), trained.working_dtype)
            return Step(g, g_norm, _restrict(grad_fn, trained), trained, index, current, adaptive)

        if flat_gradients is None:
            step = step_from(updates, grad_fn)
            direction, after = _as_link(rule, step, state, check_gradient and reads_gradient)
        else:
            if flat_gradients.share < 1 and not reads_gradient:
                raise ValueError("This optimizer takes no further gradient, so it has no `share`.")
            if check_gradient:
                agreement.require_untouched(trained, updates, flat_gradients.whole)
            direction, after = _on_own_gradients(rule, step_from, flat_gradients, trained, state)
        return trained.put(direction, trained.without_frozen(updates)), after

    optimizer = Optimizer(init, update)
    optimizer._mask = mask
    return optimizer


def _apply(rule: Rule, step: Step, state: Any) -> tuple[Vector, Any]:
    with precision.needed_by(state):
        return ended(step, state, rule(step, state))


def _as_link(rule: Rule, step: Step, state: Any, is_checked: bool) -> tuple[Vector, Any]:
    """Corrects a gradient that the caller took, which may be rounded or not `grad_fn`'s at all."""
    if precision.is_raised_for(state):
        step = dataclasses.replace(step, is_rounded=precision.is_low_by_default())
    if not is_checked:
        return _apply(rule, step, state)
    is_refused = agreement.disagrees(step, state)
    # A compiled program cannot raise and stay pure, so a refused step counts as not finite. That
    # also has the further gradients wait for the check, and use the same memory.
    step = dataclasses.replace(step, g_norm=jnp.where(is_refused, jnp.nan, step.g_norm))
    direction, after = _apply(rule, step, state)
    grad_evals = jnp.where(is_refused, agreement.REFUSED, after.grad_evals)
    return direction, after._replace(grad_evals=grad_evals)


def _on_own_gradients(
    rule: Rule,
    step_from: Callable[[PyTree, GradFn], Step],
    gradients: Measured,
    trained: TrainedLeaves,
    before: Any,
) -> tuple[Vector, Any]:
    """Corrects the gradient of the perturbed rows, shard by shard, and adds that of the rest."""
    axis = _SHARDS if gradients.shards > 1 else None

    def of_shard(grads: PyTree, rows: PyTree) -> tuple[Vector, Any]:
        step = step_from(grads, lambda params: gradients.gradient_at(params, rows))
        step = dataclasses.replace(step, share=gradients.share, shard_axis=axis)
        return _apply(rule, step, before)

    if axis is None:
        direction, state = of_shard(gradients.perturbed, gradients.rows)
    else:
        outcomes = jax.vmap(of_shard, axis_name=axis)(gradients.perturbed, gradients.rows)
        direction, state = jax.tree.map(_pooled, outcomes)
        state = jax.tree.map(sharded_like, state, before)
    if gradients.rest is not None:
        # Coming last, this gradient can go on to the base optimizer without waiting in memory.
        rest = trained.take(gradients.rest(one_after(state.task_step)), "`updates`")
        direction = rest + float(gradients.share) * direction
    return direction, state


def _pooled(leaf: jax.Array) -> jax.Array:
    """Averages over the shards. They start from one state, and agree on all that is not a float."""
    return leaf.mean(0) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.max(0)


def _restrict(grad_fn: GradFn, trained: TrainedLeaves) -> Callable[[Vector], Vector]:
    """Returns `grad_fn` as a function of the trained leaves' perturbation."""

    def gradient_at(epsilon: Vector) -> Vector:
        point = trained.put(epsilon, trained.params, adds=True)
        return trained.take(grad_fn(point), "The result of `grad_fn`")

    # The cache of `jit` has the user's loss traced once, however many branches evaluate it.
    staged = jax.jit(with_fast_convolutions(gradient_at))
    return lambda epsilon: staged(epsilon) if is_traced(epsilon) else gradient_at(epsilon)


def _notice_missing_task(is_needed: bool, keywords: Iterable[str]) -> None:
    """Other keywords are for other links of the chain, so one like `task_id` cannot be an error."""
    if is_needed:
        raise ValueError(
            "`task` is missing. With `num_tasks` set, pass the task's index from 0, as `task=t`."
        )
    for name in keywords:
        if "task" in name.lower():
            warnings.warn(
                f"`update` got `{name}`, but no `task`. Only a new `task` restarts the optimizer.",
                stacklevel=3,
            )


def _task_index(task: ArrayLike) -> jax.Array:
    is_integer = jnp.shape(task) == () and jnp.issubdtype(jnp.result_type(task), jnp.integer)
    if not is_integer or (not is_traced(task) and int(task) < 0):  # type: ignore[arg-type]
        raise ValueError(f"`task` must be one integer, counted from 0, but got {task!r}.")
    return jnp.asarray(task).astype(jnp.int32)


def _refuse_manual_shards(gradient: Vector, counter: jax.Array) -> None:
    """Inside `shard_map`, devices that share one state have to see one gradient."""
    shared, *varying = (jax.typeof(x).manual_axis_type.varying for x in (counter, *gradient.pieces))
    if axes := frozenset().union(*varying) - shared:
        raise ValueError(
            f"The gradients differ along the `shard_map` axes {sorted(axes)}, so each device "
            "would measure its own norm. Replicate the parameters and differentiate "
            "`jax.lax.pmean(loss)`, or shard the parameters under `jax.jit` instead."
        )
