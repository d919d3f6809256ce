"""Turns the trained leaves of a tree into a vector and back, and explains trees that do not fit.

On a GPU, every operation on every array is a kernel, which takes microseconds however small the
array is. So the small leaves are joined into one piece of the vector. Joining a large leaf would
cost more in copying than it saves, and joining a sharded one would gather it.
"""

import contextlib
import dataclasses
import functools
import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.vector import Vector, working_dtype

PyTree: TypeAlias = Any
_MOST_JOINED_ENTRIES = 2**16


@dataclasses.dataclass(frozen=True)
class TrainedLeaves:
    """A parameter tree, and for each of its leaves whether it is trained."""

    params: PyTree
    flags: tuple[bool, ...]
    is_replicated: bool = False
    """Whether the caller knows that every device has the whole of each leaf."""

    def _keep(self, leaves: list[Any]) -> list[Any]:
        return [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if flag]

    def _tree(self, leaves: list[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.params), leaves)

    @property
    def _leaves(self) -> list[Any]:
        return self._keep(jax.tree.leaves(self.params))

    @property
    def dtypes(self) -> list[jnp.dtype]:
        return [jnp.result_type(leaf) for leaf in self._leaves]

    @property
    def working_dtype(self) -> jnp.dtype:
        return working_dtype(self.dtypes)

    @functools.cached_property
    def _joined(self) -> list[bool]:
        """Says for each trained leaf whether it lies in the vector's joined piece."""
        dtype = self.working_dtype
        return [
            jnp.size(leaf) <= _MOST_JOINED_ENTRIES
            and working_dtype([leaf]) == dtype
            and (self.is_replicated or not _may_be_sharded(leaf))
            for leaf in self._leaves
        ]

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the least precise trained leaf."""
        return max((float(jnp.finfo(dtype).eps) for dtype in self.dtypes), default=0.0)

    def leaves_of(self, grads: PyTree) -> list[Any]:
        """Returns the trained leaves of `grads` as they are."""
        return self._keep(aligned(grads, self.params, "`updates`"))

    def take(self, tree: PyTree, name: str) -> Vector:
        """Returns the trained leaves of `tree` in working precision. Errors call it `name`."""
        leaves = aligned(tree, self.params, name)
        pairs = self._keep(list(zip(jax.tree.leaves_with_path(self.params), leaves, strict=True)))
        small: list[jax.Array] = []
        pieces: list[jax.Array] = []
        for ((path, param), leaf), is_joined in zip(pairs, self._joined, strict=True):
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
            array = jnp.asarray(leaf).astype(working_dtype([param]))
            if is_joined:
                small.append(array.transpose(_stored_order(array)).ravel())
            else:
                pieces.append(array)
        if small:
            # The barrier keeps the compiler from joining them anew for each use.
            pieces.append(jax.lax.optimization_barrier(jnp.concatenate(small)))
        return Vector(tuple(pieces))

    def _cut(self, vector: Vector) -> list[jax.Array]:
        """Returns an array for each trained leaf."""
        pieces = iter(vector.pieces)
        arrays, start = [], 0
        for leaf, is_joined in zip(self._leaves, self._joined, strict=True):
            if not is_joined:
                arrays.append(next(pieces))
                continue
            order = _stored_order(leaf)
            entries = jax.lax.slice_in_dim(vector.pieces[-1], start, start + jnp.size(leaf))
            array = entries.reshape([jnp.shape(leaf)[axis] for axis in order])
            arrays.append(jnp.moveaxis(array, range(len(order)), order))
            start += jnp.size(leaf)
        return arrays

    def put(self, vector: Vector, tree: PyTree, adds: bool = False) -> PyTree:
        """Returns `tree` with `vector` in the place of its trained leaves, or added to them."""
        arrays = iter(self._cut(vector))

        def replaced(leaf: Any) -> jax.Array:
            return _narrowed(leaf + next(arrays) if adds else next(arrays), jnp.result_type(leaf))

        pairs = zip(aligned(tree, self.params, "`updates`"), self.flags, strict=True)
        return self._tree([replaced(leaf) if flag else leaf for leaf, flag in pairs])

    def without_frozen(self, grads: PyTree) -> PyTree:
        """Returns `grads` with zeros for the leaves that are not trained."""
        leaves = aligned(grads, self.params, "`updates`")
        return self._tree(
            [
                jnp.zeros_like(leaf) if is_float_array(leaf) and not flag else leaf
                for leaf, flag in zip(leaves, self.flags, strict=True)
            ]
        )

    def labels(self) -> PyTree:
        """Returns a tree like the parameters, with True for the trained leaves."""
        return self._tree(list(self.flags))

    def zeros(self) -> PyTree:
        """Returns zeros in working precision for the trained leaves, and None for the others."""
        pairs = zip(jax.tree.leaves(self.params), self.flags, strict=True)
        return self._tree([_zeros_for(leaf) if flag else None for leaf, flag in pairs])

    def warn_of_half_precision(self) -> None:
        if narrow := sorted({dtype.name for dtype in self.dtypes if dtype.itemsize < 4}):
            warnings.warn(
                f"Some trained parameters are in half precision ({', '.join(narrow)}). A "
                "perturbation of norm rho moves each weight so little that rounding can erase "
                "most of it. Keep the parameters in float32.",
                stacklevel=3,
            )


def is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Returns `x`, in a way that makes the compiler shard it as the finite array `like` is.

    With automatic mesh axes a sharding cannot be asked for by name while tracing. It spreads along
    operations entry by entry, and the compiler does not drop a product with zero.
    """
    return x + 0 * like if jnp.ndim(like) else x


def _stored_order(leaf: Any) -> list[int]:
    """cuDNN keeps a convolution's kernel with its last axis first. Joining it in any other order
    would take a transposition each way."""
    axes = list(range(jnp.ndim(leaf)))
    return axes[-1:] + axes[:-1] if len(axes) > 2 else axes


def _may_be_sharded(leaf: Any) -> bool:
    """How an array lies along automatic mesh axes is not known until it is compiled."""
    sharding = jax.typeof(leaf).sharding
    meshes = sharding.mesh, jax.sharding.get_abstract_mesh()
    has_automatic_axis = any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)
    return has_automatic_axis or sharding.spec != jax.P(*[None] * jnp.ndim(leaf))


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
        f"Expected {_brief(expected)}, got {_brief(jax.tree.structure(tree))}."
    )


def _narrowed(x: jax.Array, dtype: Any) -> jax.Array:
    """Keeps finite what is finite, since a correction may take a gradient beyond float16."""
    if dtype == jnp.float16:
        most = float(jnp.finfo(dtype).max)
        x = jnp.where(jnp.isfinite(x), jnp.clip(x, -most, most), x)
    return x.astype(dtype)


def _brief(structure: Any) -> str:
    text = str(structure)
    return text if len(text) <= 300 else text[:300] + "…"
