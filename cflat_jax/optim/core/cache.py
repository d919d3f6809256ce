"""Stores the part of a gradient difference that is orthogonal to its gradient, for reuse."""

from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core.geometry import (
    Vector,
    add_scaled,
    inner,
    norm,
    scale,
    unit,
    working_dtype,
)
from cflat_jax.optim.core.step import Step
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves

Refresh = Literal["age", "step"]
_NEVER = -1
# Rounding errors of a gradient and of the projection, in machine epsilons of the working precision.
_ROUNDING_EPSILONS = 16
_FIT_DECAY = 0.8


class Gradient(NamedTuple):
    """That which a term is measured against: g or g_0."""

    vector: Vector
    norm: jax.Array


class Fit(NamedTuple):
    """How well the cache has predicted its refreshes in this task."""

    was_compared: jax.Array
    """Whether the last refresh found an older cache."""
    cosine: jax.Array
    """Between the two."""
    relative_size: jax.Array
    """The new component's length, relative to its gradient's."""
    fitted_beta: jax.Array
    """The moving mean of cosine·relative_size, kept from going negative: the best β so far."""


class Cache(NamedTuple):
    cached_component: PyTree
    """Shaped like the parameters, with None for frozen leaves. Meaningless while never filled."""
    filled_at: jax.Array
    """The step of this task at which it was last filled, or -1."""
    fit: Fit

    @classmethod
    def empty(cls, trained: TrainedLeaves) -> Self:
        numbers = (jnp.zeros((), working_dtype(trained.dtypes)) for _ in range(3))
        fit = Fit(jnp.zeros((), bool), *numbers)
        return cls(trained.zeros(), jnp.full((), _NEVER, jnp.int32), fit)

    def current(self, step: Step) -> Self:
        """This cache, emptied if the step begins a task. That takes no pass over its arrays."""
        step.fitting(self.cached_component)
        return self._replace(filled_at=jnp.where(step.index == 0, _NEVER, self.filled_at))

    def is_due(self, step: Step, interval: ArrayLike, refresh: Refresh = "age") -> jax.Array:
        if refresh == "age":
            stale = jnp.abs(step.index - self.filled_at) >= interval  # The clock may fall back.
        else:
            stale = step.index % interval == 0
        return (self.filled_at == _NEVER) | stale

    def store(
        self,
        step: Step,
        gradient: Gradient,
        change: Vector,
        decay: ArrayLike,
        old_length: jax.Array,
        most: float,
    ) -> Self:
        """v ← decay·v + (1 − decay)·orth(change, gradient) (Eq. 16).

        `most` bounds the β that this refresh enters into the fit.
        """
        old, structure = jax.tree.flatten(self.cached_component)
        weight = step.value_of(decay)  # type: ignore[arg-type]
        part, length = _orthogonal_part(change, gradient, step.epsilon)
        new = add_scaled(
            scale(1 - weight, part), jnp.where(self.filled_at == _NEVER, 0, weight), old
        )
        return self._replace(
            cached_component=jax.tree.unflatten(structure, new),
            filled_at=step.index,
            fit=self._refitted(inner(part, unit(old, old_length)), length, gradient.norm, most),
        )

    def _refitted(
        self, along: jax.Array, length: jax.Array, gradient_norm: jax.Array, most: float
    ) -> Fit:
        """`along` is the new component's extent in the old one's direction."""
        was_filled, dtype = self.filled_at != _NEVER, self.fit.cosine.dtype
        along = jnp.where(was_filled, along, 0)

        def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0).astype(dtype)

        beta = _FIT_DECAY * jnp.where(was_filled, self.fit.fitted_beta, 0)
        best = jnp.clip(ratio(along, gradient_norm), -most, most)
        beta = jnp.maximum(beta + (1 - _FIT_DECAY) * best, 0)
        return Fit(was_filled, ratio(along, length), ratio(length, gradient_norm), beta)


def _orthogonal_part(
    change: Vector, gradient: Gradient, epsilon: float
) -> tuple[Vector, jax.Array]:
    """With its length. Zero if only rounding noise is left, which reuse would blow up to β·‖g‖."""
    uphill = unit(*gradient)
    along = inner(change, uphill)
    across = add_scaled(change, -along, uphill)
    # Half-precision gradients are far coarser than the arithmetic here, so one epsilon covers them.
    tolerance = max(epsilon, _ROUNDING_EPSILONS * min(epsilon, float(jnp.finfo(jnp.float32).eps)))
    length = norm(across)
    kept = jnp.where(length <= tolerance * (gradient.norm + jnp.abs(along)), 0, 1)
    return scale(kept, across), kept * length
