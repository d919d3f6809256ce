"""Reads an optimizer's `mask`: a tree of booleans, a function that gives one, or an NNX filter."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from cflat_jax.optim.core.trained import PyTree, TrainedLeaves, aligned, is_float_array

Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None

_EXPECTED = (
    "`mask` must be a tree of Python booleans (True = trained) shaped like `params` or a prefix "
    "of it, or a function from `params` to one."
)


def trained_leaves(params: PyTree, mask: Mask, grads: PyTree = None) -> TrainedLeaves:
    """A leaf is trained if `mask` selects it, it holds floats, and its gradient is not None."""
    _refuse_masked_nodes(params)
    selected = _selected_leaves(params, mask)
    gradients = aligned(params if grads is None else grads, params, "`updates`")
    flags = []
    for (path, leaf), is_selected, gradient in zip(
        jax.tree.leaves_with_path(params), selected, gradients, strict=True
    ):
        holds_floats = is_float_array(leaf) or isinstance(leaf, float)
        is_trained = is_selected and holds_floats and gradient is not None
        if is_trained and jnp.iscomplexobj(leaf):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} has dtype {leaf.dtype}, but only real "
                "floating-point leaves can be perturbed. Exclude it with `mask`."
            )
        flags.append(is_trained)
    return TrainedLeaves(params, tuple(flags))


def _refuse_masked_nodes(params: PyTree) -> None:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "`params` contains a MaskedNode, so this transformation is inside `optax.masked`, "
            "`partition` or `selective_transform`, where `grad_fn` cannot get the whole model. Put "
            "it first in the chain, and choose the trained leaves with its own `mask` argument."
        )


def _selected_leaves(params: PyTree, mask: Mask) -> list[bool]:
    count = len(jax.tree.leaves(params))
    # `optax.tree.map_params` initialises with a leafless placeholder, which no mask would match.
    if mask is None or count == 0:
        return [True] * count
    flags = _by_nnx_filter(params, mask) if _is_nnx_filter(mask) else _by_tree(params, mask)
    if not any(flags):
        raise ValueError(f"`mask` is {mask!r:.200}, which selects no parameter. True = trained.")
    return flags


def _by_tree(params: PyTree, mask: Mask) -> list[bool]:
    # A tree of booleans can be callable too, if it is shaped like a model.
    if callable(mask) and all(callable(leaf) for leaf in jax.tree.leaves(mask)):
        mask = mask(params)
    entries, structure = jax.tree.flatten(mask, is_leaf=lambda node: node is None)
    try:
        subtrees = structure.flatten_up_to(params)  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_EXPECTED} {error}") from None

    flags = []
    for entry, subtree in zip(entries, subtrees, strict=True):
        leaves = jax.tree.leaves(subtree)
        # A mask made from an Equinox model's arrays has None where the model has anything else.
        is_gap = entry is None and not any(map(is_float_array, leaves))
        if not is_gap:
            _require_boolean(entry)
        flags += [bool(entry)] * len(leaves)
    return flags


def _require_boolean(entry: Any) -> None:
    is_scalar = getattr(entry, "shape", None) == () and not isinstance(entry, jax.core.Tracer)
    if not (isinstance(entry, bool) or (is_scalar and entry.dtype == bool)):
        raise ValueError(
            f"{_EXPECTED} It holds {entry!r:.80}. If `optax.inject_hyperparams` made that, give it "
            "static_args='mask'."
        )


def _is_nnx_filter(mask: Any) -> bool:
    kinds = mask.__mro__ if isinstance(mask, type) else [type(mask)]
    return any(
        kind.__module__.startswith(("flax.nnx.filterlib", "flax.nnx.variablelib")) for kind in kinds
    )


def _reads_variables(mask: Any) -> bool:
    """NNX's `OfType` and `WithTag` do, also inside `Not`, `Any` and `All`."""
    inner = [mask.predicate] if hasattr(mask, "predicate") else getattr(mask, "predicates", ())
    return hasattr(mask, "type") or hasattr(mask, "tag") or any(map(_reads_variables, inner))


def _by_nnx_filter(params: PyTree, mask: Any) -> list[bool]:
    if isinstance(mask, type) or _reads_variables(mask):
        raise ValueError(
            "An optimizer sees the paths of NNX variables, but not their types or tags. Give "
            "`mask` a filter on paths, or choose the variables with `nnx.Optimizer(wrt=...)`."
        )

    def keys(path: Any) -> tuple[Any, ...]:
        """Leaves out the attribute that holds a variable's value."""
        inner = (entry for entry in path if not isinstance(entry, jax.tree_util.GetAttrKey))
        return tuple(entry.key if hasattr(entry, "key") else entry.idx for entry in inner)

    return [bool(mask(keys(path), leaf)) for path, leaf in jax.tree.leaves_with_path(params)]
