"""Shows an optimizer all small parameters as one vector.

The CPU compiler generates code for every operation on every leaf, and Turbo has some fifty
operations. On a ResNet-32 that took several times longer than compiling the network itself.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

_SMALL = 2**20


class _Packed(NamedTuple):
    small: Any
    """One vector. Its first entry is a spare, so that it is never empty."""
    large: list[Any]


def _is_packed(node: Any) -> bool:
    return isinstance(node, _Packed)


def _is_small(leaf: jax.Array) -> bool:
    return leaf.dtype == jnp.float32 and leaf.size <= _SMALL


def _pack(tree: Any) -> _Packed:
    leaves = jax.tree.leaves(tree)
    small = [leaf.ravel() for leaf in leaves if _is_small(leaf)]
    # The barriers keep the compiler from copying the concatenation into each of its consumers.
    vector = jnp.concatenate(jax.lax.optimization_barrier([jnp.zeros(1, jnp.float32), *small]))
    return _Packed(jax.lax.optimization_barrier(vector), [x for x in leaves if not _is_small(x)])


def _unpack(packed: _Packed, like: Any, split: Any = jnp.split) -> Any:
    leaves, structure = jax.tree.flatten(like)
    sizes = [leaf.size for leaf in leaves if _is_small(leaf)]
    small = iter(split(packed.small, np.cumsum([1, *sizes]))[1:])
    large = iter(packed.large)
    return jax.tree.unflatten(
        structure, [next(small).reshape(x.shape) if _is_small(x) else next(large) for x in leaves]
    )


def packed(inner: Any) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer of this package, to which the leaves make no difference.

    `update` needs the keywords of a `Measured`.
    """

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        gradients = extra["flat_gradients"].converted(_pack, lambda point: _unpack(point, params))
        arguments = extra | {"flat_gradients": gradients}
        direction, state = inner.update(gradients.whole, state, _pack(params), **arguments)
        return _unpack(direction, updates), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(_pack(params)), update)


def unpack_within(state: Any, params: Any) -> Any:
    """Puts trees like `params` in place of packed ones. In NumPy, since one host does it alone."""
    return jax.tree.map(
        lambda node: _unpack(jax.device_get(node), params, np.split) if _is_packed(node) else node,
        state,
        is_leaf=_is_packed,
    )


@jax.jit
def pack_within(state: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda node, part: _pack(part) if _is_packed(node) else part,
        like,
        state,
        is_leaf=_is_packed,
    )
