"""How much of C-Flat's terms survives a loop's precision. They are differences of gradients."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax

from cflat_jax.diagnostics.terms import cflat_terms
from cflat_jax.optim.core import precision
from cflat_jax.optim.core.vector import Vector, dot, unit

_ENOUGH = 0.99


@dataclasses.dataclass(frozen=True)
class PrecisionCheck:
    """The cosines of the `sharpness` and `flatness` terms with their values in full float32."""

    sharpness: float
    flatness: float

    @property
    def is_sound(self) -> bool:
        """Whether both cosines reach 0.99."""
        return self.sharpness >= _ENOUGH and self.flatness >= _ENOUGH

    def __str__(self) -> str:
        found = f"Cosines with the exact terms: {self.sharpness:.3f} and {self.flatness:.3f}."
        remedy = (
            "Rounding blurs them. Use a model that computes in float32, and leave "
            "`jax.default_matmul_precision` unset; or raise rho."
        )
        return f"{found} {'That will do.' if self.is_sound else remedy}"


def check_precision(
    loss_fn: Callable[..., jax.Array],
    params: Any,
    *args: Any,
    rho: float = 0.05,
    exact_fn: Callable[..., jax.Array] | None = None,
) -> PrecisionCheck:
    """Takes the terms as the optimizers would, on this device, and again in full float32.

    The two differ if your model computes in half precision, or within a
    `jax.default_matmul_precision` that you have set.

    Args:
        loss_fn: `loss_fn(params, *args)` is the loss.
        params: The trained parameters.
        *args: Further arguments of `loss_fn`, such as a batch.
        rho: The radius that you train with.
        exact_fn: If `loss_fn` computes in half precision, the same loss in float32.
    """
    exact_fn = exact_fn or loss_fn
    if re.search(r"\b(b?f16|f8\w*)\[", str(jax.make_jaxpr(exact_fn)(params, *args))):
        raise ValueError(
            "The loss computes in half precision, so there is nothing exact to compare with. Pass "
            "the same loss with a float32 model and float32 inputs as `exact_fn`."
        )

    def terms(function: Callable[..., jax.Array]) -> list[Vector]:
        def directions(params: Any, args: Any) -> list[Vector]:
            found = cflat_terms(jax.grad(lambda point: function(point, *args)), params, rho)
            return [unit(Vector((term,))) for term in (found["g_s"] - found["g"], found["g_f"])]

        return jax.jit(precision.in_full(directions))(params, args)

    ours = terms(loss_fn)
    with jax.default_matmul_precision(None):
        exact = terms(exact_fn)
    return PrecisionCheck(*(float(dot(a, b)) for a, b in zip(ours, exact, strict=True)))
