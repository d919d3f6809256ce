"""Takes the gradients that are subtracted from each other in full float32.

By default JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU. A difference of two
nearby gradients would then be largely rounding error.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.lax import Precision

from cflat_jax.optim.core.rewriting import evaluate_changed

Subtracts: TypeAlias = Literal["never", "at times", "always"]
"""On which steps an optimizer takes a difference of gradients."""


def _users_choice() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def is_left_to_us() -> bool:
    return _users_choice() is None


def with_precision(
    function: Callable[..., Any], products: Precision, convolutions: Precision
) -> Callable[..., Any]:
    """Gives a precision to the float32 operations of `function` that name none. It traces it.

    `jax.default_matmul_precision` would also reach half-precision products and Pallas kernels,
    which a TPU's compiler then refuses.
    """

    def precise(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        unnamed = (Precision.DEFAULT,) * 2 if _users_choice() == "default" else None

        def change(equation: JaxprEqn) -> JaxprEqn:
            if equation.params.get("precision", "it has none") != unnamed:
                return equation
            if not any(operand.aval.dtype == jnp.float32 for operand in equation.invars):  # type: ignore[attr-defined]
                return equation
            chosen = convolutions if "window_strides" in equation.params else products
            return equation.replace(params=equation.params | {"precision": (chosen, chosen)})

        outputs = evaluate_changed(change, jaxpr, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return precise


def in_full(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` in full float32, unless the user has chosen a precision."""
    if not is_left_to_us():
        return function
    return with_precision(function, Precision.HIGHEST, Precision.HIGHEST)


def in_full_outside_jit() -> contextlib.AbstractContextManager[None]:
    """Does the same where there is no program to change."""
    return jax.default_matmul_precision(_users_choice() or "highest")


@jax.jit
def is_low_by_default() -> jax.Array:
    """Says whether this platform rounds float32 products. The compiler sees a constant."""
    return jax.lax.platform_dependent(cpu=lambda: False, default=lambda: True)
