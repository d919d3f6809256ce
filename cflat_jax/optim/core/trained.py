"""Finds the trained leaves of a parameter tree, and explains trees that cannot be used."""

import contextlib
import dataclasses
import warnings
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.geometry import Vector, sharded_like, working_dtype
from cflat_jax.optim.core.masks import Mask, PyTree, is_float_array, selected_leaves


@dataclasses.dataclass(frozen=True)
class TrainedLeaves:
    """A parameter tree, and for each of its leaves whether it is trained."""

    params: PyTree
    flags: tuple[bool, ...]

    @classmethod
    def of(cls, params: PyTree, mask: Mask, grads: PyTree = None) -> Self:
        """A leaf is trained if `mask` selects it, it holds floats, and its gradient is not None."""
        _refuse_masked_nodes(params)
        selected = selected_leaves(params, mask)
        gradients = _aligned(params if grads is None else grads, params, "`updates`")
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
        return cls(params, tuple(flags))

    def _keep(self, leaves: list[Any]) -> list[Any]:
        return [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if flag]

    def _tree(self, leaves: list[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.params), leaves)

    @property
    def dtypes(self) -> list[jnp.dtype]:
        return [jnp.result_type(leaf) for leaf in self._keep(jax.tree.leaves(self.params))]

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the least precise trained leaf."""
        return max((float(jnp.finfo(dtype).eps) for dtype in self.dtypes), default=0.0)

    def leaves_of(self, grads: PyTree) -> list[Any]:
        """Returns the trained leaves of `grads` as they are."""
        return self._keep(_aligned(grads, self.params, "`updates`"))

    def take(self, tree: PyTree, name: str) -> Vector:
        """Returns the trained leaves of `tree` in working precision. Errors call it `name`."""
        leaves = _aligned(tree, self.params, name)
        pairs = zip(jax.tree.leaves_with_path(self.params), leaves, strict=True)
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
        """Returns `tree` with its trained leaves replaced by `vector`, in the dtypes it had."""
        new = iter(vector)
        leaves = _aligned(tree, self.params, "`updates`")
        return self._tree(
            [
                _narrowed(next(new), jnp.result_type(leaf)) if flag else leaf
                for leaf, flag in zip(leaves, self.flags, strict=True)
            ]
        )

    def without_frozen(self, grads: PyTree) -> PyTree:
        """Returns `grads` with zeros for the leaves that are not trained."""
        leaves = _aligned(grads, self.params, "`updates`")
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


def _zeros_for(leaf: Any) -> jax.Array:
    zeros = jnp.zeros_like(leaf, working_dtype([leaf]))
    return sharded_like(zeros, leaf) if is_traced(leaf) else zeros


def _aligned(tree: PyTree, params: PyTree, name: str) -> list[Any]:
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


def _refuse_masked_nodes(params: PyTree) -> None:
    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
        raise ValueError(
            "`params` contains a MaskedNode, so this transformation is inside `optax.masked`, "
            "`partition` or `selective_transform`, where `grad_fn` cannot get the whole model. Put "
            "it first in the chain, and choose the trained leaves with its own `mask` argument."
        )
