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
from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.precision import Subtracts
from cflat_jax.optim.core.step import Rule, zero_counters
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves
from cflat_jax.optim.link import agreement
from cflat_jax.optim.link.masks import Mask, trained_leaves
from cflat_jax.optim.link.stepping import Stepping

GradFn = Callable[[PyTree], PyTree]
_CALL = "call `tx.update(grads, state, params, grad_fn=grad_fn)`"


class Optimizer(optax.GradientTransformationExtraArgs):
    """An Optax transformation that turns a gradient into a corrected gradient.

    As a link in a chain, call it as `update(grads, state, params, grad_fn=grad_fn)`. It ignores
    keywords that are meant for other links, and takes these:

    - `grad_fn(params)` returns the gradient at other parameters, with the batch, random key and
      scale that gave `grads`. It gets the whole tree, frozen leaves included.
    - `task` is an integer from 0, which may be traced. When it changes, the optimizer starts
      again. With None, it stays in the current task.
    - `value` is the loss at `params`. Only `rho="auto"` needs it.
    - `axis_name` is for parameters that a `shard_map` has split. It is the axis's name, or the
      parameters' partition specs if some leaves are whole. Norms then cover all devices.
    - `check_gradient=False` skips the comparison of `grads` with `grad_fn` at the first step.

    `optax.tree.get(state, name)` reads a field of its state. Every state has these:

    - `grad_evals` counts the gradients since `init`, including yours and the comparison's two. One
      on a share of the batch counts as that share. It stops at 2³¹ − 1, and is −1 after a failed
      comparison.
    - `task_step` counts the steps of the current task, and `last_task` is that task.

    `rho="auto"` adds `steered_radius`, which is the radius of the next step. `msam` adds its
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
    subtracts: Subtracts = "never",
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
        value: ArrayLike | None = None,
        axis_name: PyTree = None,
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
        trained = dataclasses.replace(
            trained_leaves(params, mask, updates),
            is_replicated=flat_gradients is not None and flat_gradients.is_replicated,
            axis_name=axis_name,
        )
        stepping = Stepping(rule, trained, state, current, adaptive, reads_gradient, subtracts)
        if flat_gradients is None:
            direction, after = stepping.as_link(updates, grad_fn, value, check_gradient)
        else:
            if flat_gradients.share and not reads_gradient:
                raise ValueError("This optimizer takes no further gradient, so it has no `share`.")
            if check_gradient:
                agreement.require_untouched(trained, updates, flat_gradients.whole)
            direction, after = stepping.on_own_gradients(flat_gradients)
        return trained.put(direction, trained.without_frozen(updates)), after

    optimizer = Optimizer(init, update)
    optimizer._mask = mask
    return optimizer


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
