"""Takes the gradients that are subtracted from each other in full float32.

By default JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU. A difference of two
nearby gradients would then be largely rounding error.
"""

import contextlib
from typing import Any, TypeVar

import jax

Kind = TypeVar("Kind", bound=type)


def takes_differences(state_type: Kind) -> Kind:
    """Marks the state of an optimizer that subtracts gradients.

    The mark is on the state because that can be found inside any chain or wrapper.
    """
    state_type.takes_differences = True  # type: ignore[attr-defined]
    return state_type


def _users_choice() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def for_differences() -> contextlib.AbstractContextManager[None]:
    """Encloses the tracing of gradients. A layer that names its own precision keeps that."""
    return jax.default_matmul_precision(_users_choice() or "highest")


def is_raised_for(state: Any) -> bool:
    """Says whether an optimizer in `state` needs full float32, and the user has left it to us."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "takes_differences"))
    return any(hasattr(node, "takes_differences") for node in nodes) and _users_choice() is None


def needed_by(state: Any) -> contextlib.AbstractContextManager[None]:
    """Is `for_differences`, if an optimizer in `state` takes any."""
    return for_differences() if is_raised_for(state) else contextlib.nullcontext()


@jax.jit
def is_low_by_default() -> jax.Array:
    """Says whether this platform rounds float32 products. The compiler sees a constant."""
    return jax.lax.platform_dependent(cpu=lambda: False, default=lambda: True)
