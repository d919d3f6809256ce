"""Joins the small leaves into one piece of a vector.

On a GPU, every operation on every array is a kernel, which takes microseconds however small the
array is. Joining a large leaf would cost more in copying than it saves, and a sharded one would
have to be gathered.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.optim.core.branching import is_traced
from cflat_jax.optim.core.vector import Vector, working_dtype

_MOST_ENTRIES = 2**16
_slice = functools.partial(jax.lax.dynamic_slice, allow_negative_indices=False)


class Joining(NamedTuple):
    shapes: list[tuple[int, ...]]
    is_joined: list[bool]
    axes: list[tuple[str, ...]]
    """Those of a `shard_map`, along which each leaf is split."""

    @classmethod
    def of(cls, leaves: list[Any], is_replicated: bool, axes: list[tuple[str, ...]]) -> "Joining":
        dtype = working_dtype(leaves)

        def joins(leaf: Any, own_axes: tuple[str, ...]) -> bool:
            fits = jnp.size(leaf) <= _MOST_ENTRIES and working_dtype([leaf]) == dtype
            return fits and not own_axes and (is_replicated or not _may_be_sharded(leaf))

        return cls([jnp.shape(leaf) for leaf in leaves], list(map(joins, leaves, axes)), axes)

    def join(self, arrays: list[jax.Array]) -> Vector:
        pairs = list(zip(arrays, self.is_joined, strict=True))
        pieces = [array for array, is_joined in pairs if not is_joined]
        if small := [x.transpose(_order(x.ndim)).ravel() for x, is_joined in pairs if is_joined]:
            # The barrier keeps the compiler from joining them anew for each use.
            pieces.append(
                jax.lax.optimization_barrier(jnp.concatenate(_apart_on_a_cpu(small, within=small)))
            )
        axes = itertools.compress(self.axes, (not is_joined for is_joined in self.is_joined))
        return Vector(tuple(pieces), tuple(axes))

    def cut(self, vector: Vector) -> list[jax.Array]:
        shapes = list(itertools.compress(self.shapes, self.is_joined))
        offsets = np.cumsum([0, *map(math.prod, shapes)], dtype=np.int32)
        starts = _apart_on_a_cpu(list(offsets[:-1]), within=vector)
        small = []
        for shape, start in zip(shapes, starts, strict=True):
            order = _order(len(shape))
            entries = _slice(vector.pieces[-1], [start], [math.prod(shape)])
            array = entries.reshape([shape[axis] for axis in order])
            small.append(array.transpose(np.argsort(order)))
        cuts, pieces = iter(_apart_on_a_cpu(small, within=vector)), iter(vector.pieces)
        return [next(cuts if is_joined else pieces) for is_joined in self.is_joined]


def _apart_on_a_cpu(arrays: list[Any], within: Any) -> list[Any]:
    """The CPU's compiler then makes one kernel for all leaves of a shape, and not one for each."""
    if not is_traced(within):
        return arrays
    return jax.lax.platform_dependent(arrays, cpu=jax.lax.optimization_barrier, default=list)


def _order(ndim: int) -> list[int]:
    """cuDNN keeps a convolution's last axis first. Any other order would take transpositions."""
    return [ndim - 1, *range(ndim - 1)] if ndim > 2 else list(range(ndim))


def _may_be_sharded(leaf: Any) -> bool:
    """How an array lies along automatic mesh axes is not known until it is compiled."""
    sharding = jax.typeof(leaf).sharding
    meshes = sharding.mesh, jax.sharding.get_abstract_mesh()
    has_automatic_axis = any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)
    return has_automatic_axis or sharding.spec != jax.P(*[None] * jnp.ndim(leaf))
