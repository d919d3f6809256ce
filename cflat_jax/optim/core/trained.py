"""Finds the trained leaves of a parameter tree, and explains trees that cannot be used."""

import contextlib
import dataclasses
import numbers
import operator
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax

from cflat_jax.optim.core.geometry import Vector, working_dtype

PyTree: TypeAlias = Any
Mask: TypeAlias = PyTree | Callable[[PyTree], PyTree] | None


@dataclasses.dataclass(frozen=True)
class TrainedLeaves:
    """A parameter tree, and for each of its leaves whether it is trained."""

    params: PyTree
    flags: tuple[bool, ...]

    @classmethod
    def of(cls, params: PyTree, mask: Mask, grads: PyTree = None) -> Self:
        """As in an Equinox model, a leaf that is no number or has None for a gradient is frozen."""
        _refuse_masked_nodes(params)
        trained = cls(params, _flags(params, mask))
        leaves = trained._aligned(params if grads is None else grads, "`updates`")
        has_value = (hasattr(x, "dtype") or isinstance(x, numbers.Number) for x in leaves)
        trained = cls(params, tuple(map(operator.and_, trained.flags, has_value)))
        for path, leaf in trained._keep(jax.tree.leaves_with_path(params)):
            if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating):
                raise TypeError(
                    f"params{jax.tree_util.keystr(path)} has dtype {dtype}, but only real "
                    "floating-point leaves can be perturbed. Exclude it with `mask`."
                )
        return trained

    def _keep(self, leaves: list[Any]) -> list[Any]:
        return [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if flag]

    @property
    def dtypes(self) -> list[jnp.dtype]:
        return [jnp.result_type(leaf) for leaf in self._keep(jax.tree.leaves(self.params))]

    def _aligned(self, tree: PyTree, name: str) -> list[Any]:
        """What `tree` has for each leaf of the parameters: a leaf, or None."""
        expected: Any = jax.tree.structure(self.params)
        with contextlib.suppress(ValueError, TypeError):
            leaves = expected.flatten_up_to(tree)
            if jax.tree_util.all_leaves(leaf for leaf in leaves if leaf is not None):
                return leaves
        raise ValueError(
            f"{name} must have the tree structure of `params`: gradients alone, without a "
            "loss or auxiliary value, from `jax.grad` rather than `nnx.grad`. "
            f"Expected {_brief(expected)}, got {_brief(jax.tree.structure(tree))}."
        )

    def take(self, tree: PyTree, name: str) -> Vector:
        """The trained leaves of `tree` in working precision. Errors call the tree `name`."""
        pairs = zip(jax.tree.leaves_with_path(self.params), self._aligned(tree, name), strict=True)
        vector = []
        for (path, param), leaf in self._keep(list(pairs)):
            if leaf is None:
                raise ValueError(
                    f"{name} must have the tree structure of `params`, but has None for "
                    f"{jax.tree_util.keystr(path)}, which is trained."
                )
            if jnp.shape(leaf) != jnp.shape(param):
                raise ValueError(
                    f"{name} must have the shapes of `params`, but {jax.tree_util.keystr(path)} "
                    f"has shape {jnp.shape(leaf)} instead of {jnp.shape(param)}."
                )
            vector.append(jnp.asarray(leaf).astype(working_dtype([param])))
        return vector

    def put(self, vector: Vector, tree: PyTree) -> PyTree:
        """`tree` with its trained leaves replaced by `vector`, in the dtypes that it had."""
        leaves, structure = self._aligned(tree, "`updates`"), jax.tree.structure(self.params)
        new = iter(vector)
        return jax.tree.unflatten(
            structure,
            [
                _narrowed(next(new), jnp.result_type(leaf)) if flag else leaf
                for leaf, flag in zip(leaves, self.flags, strict=True)
            ],
        )

    def zeros(self) -> PyTree:
        """Zeros in working precision, sharded like the parameters; None for frozen leaves."""
        leaves, structure = jax.tree.flatten(self.params)
        return jax.tree.unflatten(
            structure,
            [
                jnp.zeros_like(leaf, working_dtype([leaf])) if flag else None
                for leaf, flag in zip(leaves, self.flags, strict=True)
            ],
        )

    def warn_of_half_precision(self) -> None:
        if narrow := sorted({dtype.name for dtype in self.dtypes if dtype.itemsize < 4}):
            warnings.warn(
                f"Some trained parameters are in half precision ({', '.join(narrow)}). A "
                "perturbation of norm rho moves each weight so little that rounding can erase "
                "most of it. Keep the parameters in float32.",
                stacklevel=3,
            )


def _narrowed(x: jax.Array, dtype: Any) -> jax.Array:
    """What is finite stays so: a correction may take a gradient beyond float16."""
    if dtype == jnp.float16:
        most = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -most, most), x)
    return x.astype(dtype)


def _brief(structure: Any) -> str:
    text = str(structure)
    return text if len(text) <= 300 else text[:300] + "…"


def _flags(params: PyTree, mask: Mask) -> tuple[bool, ...]:
    count = len(jax.tree.leaves(params))
    # `optax.tree.map_params` initialises with a leafless placeholder, which no mask would match.
    if mask is None or count == 0:
        return (True,) * count
    if _is_nnx_filter(mask):
        return _filtered(params, mask)
    # A tree of booleans can be callable too, if it is shaped like a model.
    if callable(mask) and all(callable(leaf) for leaf in jax.tree.leaves(mask)):
        mask = mask(params)
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(mask, params))
        return tuple(bool(flag) for flag in flags)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`mask` must be a tree of Python booleans (True = trained) shaped like `params` or "
            "a prefix of it, or a function from `params` to one. With `optax.inject_hyperparams`, "
            f"pass static_args='mask'. {error}"
        ) from None


def _is_nnx_filter(mask: Any) -> bool:
    kinds = mask.__mro__ if isinstance(mask, type) else [type(mask)]
    return any(
        kind.__module__.startswith(("flax.nnx.filterlib", "flax.nnx.variablelib")) for kind in kinds
    )


def _filtered(params: PyTree, mask: Any) -> tuple[bool, ...]:
    if isinstance(mask, type) or "OfType" in repr(mask) or "WithTag" in repr(mask):
        raise ValueError(
            "An optimizer sees the paths of NNX variables, but not their types or tags. Give "
            "`mask` a filter on paths, or choose the variables with `nnx.Optimizer(wrt=...)`."
        )

    def keys(path: Any) -> tuple[Any, ...]:
        """Without the attribute that holds a variable's value."""
        inner = (entry for entry in path if not isinstance(entry, jax.tree_util.GetAttrKey))
        return tuple(entry.key if hasattr(entry, "key") else entry.idx for entry in inner)

    flags = tuple(bool(mask(keys(path), leaf)) for path, leaf in jax.tree.leaves_with_path(params))
    if not any(flags):
        raise ValueError(f"`mask` is {mask!r}, which selects no parameter.")
    return flags


def _refuse_masked_nodes(params: PyTree) -> None:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "`params` contains a MaskedNode, so this transformation is inside `optax.masked`, "
            "`partition` or `selective_transform`, where `grad_fn` cannot get the whole model. Put "
            "it first in the chain, and choose the trained leaves with its own `mask` argument."
        )
