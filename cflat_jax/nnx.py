"""One training step for a Flax `nnx.Optimizer`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import Measured, hand_over
from cflat_jax.optim.batches.measuring import call_loss, measure
from cflat_jax.optim.batches.parts import Division, Reduction, with_own_keys

__all__ = ["train_step"]


def train_step(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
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
) -> Any:
    """Does what `nnx.value_and_grad` and `optimizer.update` do, passing `grad_fn` on.

    The model and the optimizer change in place. BatchNorm statistics and random streams advance
    once, and all passes of the step share their dropout masks. Call this inside `nnx.jit`.

    `share` and the five arguments after it split the batch, as in `cflat_jax.value_and_grad`. The
    batch is the first of `args`.

    Args:
        model: The model. The variables that `optimizer.wrt` selects are trained.
        optimizer: An `nnx.Optimizer` with any Optax optimizer.
        loss_fn: `loss_fn(model, *args)` returns the loss, or `(loss, aux)`.
        *args: Further arguments of `loss_fn`: the batch, and any `nnx.Rngs` or other modules.
        task: The task's index from 0, if the optimizer is to know it.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        extra_args: Further keywords for the optimizer, which also gets the loss as `value`.

    Returns:
        What `loss_fn` returned at the unperturbed parameters. For `sam` with a share, it is at the
        perturbed ones, as are the new statistics.

    Examples:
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
    division = Division(share, accumulate, shards, weight, reduction, aux_reduction)
    functional = None if division.is_whole else _InParts(model, optimizer.wrt, args)
    if functional:
        measured = functional.measure(loss_fn, has_aux, division)
    else:
        measured = _at_once(model, optimizer.wrt, loss_fn, args, has_aux)
    measured = measured.converted(nnx.as_pure, lambda params: params)

    def update(grads: nnx.State, _: Any, params: nnx.State, **keywords: Any) -> None:
        """`nnx.Optimizer` takes variables, and hands bare arrays on to its transformation."""
        variables = jax.tree.map(lambda v, g: v.replace(g), params, grads, is_leaf=_is_variable)
        takes_keywords = isinstance(optimizer.tx, optax.GradientTransformationExtraArgs)
        optimizer.update(model, variables, **(keywords if takes_keywords else {}))

    params = nnx.state(model, optimizer.wrt)
    keywords = {"task": task, **(extra_args or {})}
    measured, _ = hand_over(measured, update, optimizer.opt_state, params, **keywords)
    if functional:
        measured = functional.advanced(measured)
    return measured.output(has_aux)


def _at_once(
    model: nnx.Module, wrt: Any, loss_fn: Callable[..., Any], args: tuple[Any, ...], has_aux: bool
) -> Measured:
    """Runs the first pass on the modules themselves, so that they may change in any way."""
    # Taken before that pass, which advances the random streams and the statistics.
    snapshot = _copy_modules((model, args))

    def perturbed_loss(params: nnx.State) -> jax.Array:
        copy, copied_args = _copy_modules(snapshot)
        nnx.update(copy, params)
        return call_loss(loss_fn, copy, copied_args, has_aux)[0]

    trained = nnx.DiffState(0, wrt)
    output, grads = nnx.value_and_grad(loss_fn, argnums=trained, has_aux=has_aux)(model, *args)
    loss, aux = output if has_aux else (output, None)
    return Measured.of_whole(loss, aux, grads, jax.grad(perturbed_loss))


class _InParts(NamedTuple):
    """Starts each pass from the step's first state. Statistics are averaged, and counts add up."""

    model: nnx.Module
    wrt: Any
    args: tuple[Any, ...]

    def measure(self, loss_fn: Callable[..., Any], has_aux: bool, division: Division) -> Measured:
        """Its `aux` is the loss's, and what the pass has changed in the modules."""
        kept_model, kept_args = _copy_modules((self.model, self.args))
        before = jax.tree.leaves(self._changing((self.model, self.args[1:])))

        def evaluate(params: nnx.State, part: Any, number: Any) -> tuple[jax.Array, Any]:
            is_part = number is not None
            copies = _copy_modules((kept_model, kept_args[1:]))
            if is_part:
                copies = _with_own_streams(copies, number)
            copy, further_args = copies
            nnx.update(copy, params)
            loss, aux = call_loss(loss_fn, copy, (part, *further_args), has_aux, is_part)
            pairs = zip(before, jax.tree.leaves(self._changing(copies)), strict=True)
            return loss, (aux, [new - old if _is_count(old) else new for old, new in pairs])

        division = dataclasses.replace(division, aux_reduction=(division.aux_reduction, None))
        return measure(evaluate, nnx.state(kept_model, self.wrt), kept_args, division)

    def advanced(self, measured: Measured) -> Measured:
        """Makes those changes to the modules, and leaves the loss's own `aux`."""
        aux, changes = measured.aux
        modules = _modules_in((self.model, self.args[1:]))
        before, structure = jax.tree.flatten(self._changing(modules))
        pairs = zip(before, changes, strict=True)
        after = [old + new if _is_count(old) else new.astype(old.dtype) for old, new in pairs]
        nnx.update(modules, jax.tree.unflatten(structure, after))
        return dataclasses.replace(measured, aux=aux)

    def _changing(self, tree: Any) -> nnx.State:
        return nnx.state(_modules_in(tree), nnx.Not(nnx.Any(nnx.Param, nnx.RngKey, self.wrt)))


def _is_count(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.integer)


def _with_own_streams(tree: Any, number: jax.Array) -> Any:
    """Folds `number` into all random keys. Those of modules change in place, to stay shared."""
    modules = _modules_in(tree)
    nnx.update(modules, with_own_keys(nnx.state(modules, nnx.RngKey), number))
    return jax.tree.map(
        lambda node: node if _is_stateful(node) else with_own_keys(node, number),
        tree,
        is_leaf=_is_stateful,
    )


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _is_stateful(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _modules_in(tree: Any) -> list[Any]:
    return [*filter(_is_stateful, jax.tree.leaves(tree, is_leaf=_is_stateful))]


def _copy_modules(tree: Any) -> Any:
    """Copies the variables of all NNX objects in `tree`, together, so that shared ones stay so."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_stateful)
    copies = iter(nnx.clone(_modules_in(tree)))
    return jax.tree.unflatten(structure, [next(copies) if _is_stateful(x) else x for x in leaves])
