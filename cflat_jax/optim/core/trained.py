"""Turns the trained leaves of a tree into a vector and back, and explains trees that do not fit."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.joining import Joining
from cflat_jax.optim.core.vector import Vector, working_dtype

PyTree: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class TrainedLeaves:
    """A parameter tree, and for each of its leaves whether it is trained."""

    params: PyTree
    flags: tuple[bool, ...]
    is_replicated: bool = False
    """Whether the caller knows that every device has the whole of each leaf."""
    axis_name: PyTree = None
    """As `update` takes it."""

    def _keep(self, leaves: list[Any]) -> list[Any]:
        return [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if flag]

    def tree_of(self, leaves: Iterable[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.params), leaves)

    @property
    def _leaves(self) -> list[Any]:
        return self._keep(jax.tree.leaves(self.params))

    @property
    def working_dtype(self) -> jnp.dtype:
        return working_dtype(self._leaves)

    @functools.cached_property
    def _joining(self) -> Joining:
        return Joining.of(
            self._leaves, self.is_replicated, self._keep(_axes_of(self.params, self.axis_name))
        )

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the least precise trained leaf."""
        return max((float(jnp.finfo(jnp.result_type(x)).eps) for x in self._leaves), default=0.0)

    def leaves_of(self, grads: PyTree) -> list[Any]:
        """Returns the trained leaves of `grads` as they are."""
        return self._keep(aligned(grads, self.params, "`updates`"))

    def take(self, tree: PyTree, name: str) -> Vector:
        """Returns the trained leaves of `tree` in working precision. Errors call it `name`."""
        leaves = aligned(tree, self.params, name)
        pairs = zip(jax.tree.leaves_with_path(self.params), leaves, strict=True)
        arrays = []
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
            arrays.append(jnp.asarray(leaf).astype(working_dtype([param])))
        return self._joining.join(arrays)

    def put(self, vector: Vector, tree: PyTree, adds: bool = False) -> PyTree:
        """Returns `tree` with `vector` in the place of its trained leaves, or added to them."""
        arrays = iter(self._joining.cut(vector))

        def replaced(leaf: Any) -> jax.Array:
            return _narrowed(leaf + next(arrays) if adds else next(arrays), jnp.result_type(leaf))

        pairs = zip(aligned(tree, self.params, "`updates`"), self.flags, strict=True)
        return self.tree_of([replaced(leaf) if flag else leaf for leaf, flag in pairs])

    def without_frozen(self, grads: PyTree) -> PyTree:
        """Returns `grads` with zeros for the leaves that are not trained."""
        pairs = zip(aligned(grads, self.params, "`updates`"), self.flags, strict=True)
        return self.tree_of(
            [x if on or not is_float_array(x) else jnp.zeros_like(x) for x, on in pairs]
        )

    def zeros(self) -> PyTree:
        """Returns zeros in working precision for the trained leaves, and None for the others."""
        pairs = zip(jax.tree.leaves(self.params), self.flags, strict=True)
        return self.tree_of([_zeros_for(leaf) if flag else None for leaf, flag in pairs])

    def warn_of_half_precision(self) -> None:
        dtypes = map(jnp.result_type, self._leaves)
        if narrow := sorted({dtype.name for dtype in dtypes if dtype.itemsize < 4}):
            warnings.warn(
                f"Some trained parameters are in half precision ({', '.join(narrow)}). A "
                "perturbation of norm rho moves each weight so little that rounding can erase "
                "most of it. Keep the parameters in float32.",
                stacklevel=3,
            )


def is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def floats_of(params: PyTree) -> PyTree:
    """Returns `params` with None for every leaf that is not a floating-point array."""
    return jax.tree.map(lambda leaf: leaf if is_float_array(leaf) else None, params)


def with_floats(params: PyTree, floats: PyTree) -> PyTree:
    """Undoes `floats_of`, with the other leaves from `params`."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, floats)


def sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `x`, in a way that makes the compiler shard it as the finite array `like` is.

    With automatic mesh axes a sharding cannot be asked for by name while tracing. It spreads along
    operations entry by entry, and the compiler does not drop a product with zero.
    """
    return x + 0 * like if jnp.ndim(like) else x


def _axes_of(params: PyTree, axis_name: PyTree) -> list[tuple[str, ...]]:
    """Returns the names of the axes along which each leaf is split."""

    def is_entry(node: Any) -> bool:
        is_names = isinstance(node, tuple) and all(isinstance(name, str) for name in node)
        return node is None or is_names or isinstance(node, str | jax.P)

    entries, structure = jax.tree.flatten(axis_name, is_leaf=is_entry)
    try:
        subtrees = structure.flatten_up_to(params)  # type: ignore[attr-defined]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`axis_name` must be an axis's name, or the partition specs of `params` as "
            f"`shard_map` takes them. {error}"
        ) from None
    axes = []
    for entry, subtree in zip(entries, subtrees, strict=True):
        names = jax.tree.leaves(tuple(entry) if isinstance(entry, jax.P) else entry)
        axes += [tuple(names)] * len(jax.tree.leaves(subtree))
    return axes


def _zeros_for(leaf: Any) -> jax.Array:
    zeros = jnp.zeros_like(leaf, working_dtype([leaf]))
    return sharded_like(zeros, leaf) if is_traced(leaf) else zeros


def aligned(tree: PyTree, params: PyTree, name: str) -> list[Any]:
    """Returns what `tree` has for each leaf of `params`: a leaf, or None."""
    expected: Any = jax.tree.structure(params)
    with contextlib.suppress(ValueError, TypeError):
        leaves = expected.flatten_up_to(tree)
        if jax.tree_util.all_leaves(leaf for leaf in leaves if leaf is not None):
            return leaves
    raise ValueError(
        f"{name} must have the tree structure of `params`: gradients alone, without a "
        "loss or auxiliary value, from `jax.grad` rather than `nnx.grad`. "
        f"Expected {expected!s:.300}, got {jax.tree.structure(tree)!s:.300}."
    )


def _narrowed(x: jax.Array, dtype: Any) -> jax.Array:
    """Keeps finite what is finite, since a correction may take a gradient beyond float16."""
    if dtype == jnp.float16:
        most = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -most, most), x)
    return x.astype(dtype)
