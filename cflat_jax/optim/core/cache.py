"""Stores the part of a gradient difference that is orthogonal to its gradient, for reuse."""

import dataclasses
import math
from typing import Literal, NamedTuple, Self, TypeAlias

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
from cflat_jax.optim.core.masks import PyTree
from cflat_jax.optim.core.step import Anchor, ScalarOrSchedule, Step
from cflat_jax.optim.core.trained import TrainedLeaves

Refresh = Literal["age", "step"]
Beta: TypeAlias = float | Literal["auto"]
_NEVER = -1
# Rounding errors of a gradient and of the projection, in machine epsilons of the working precision.
_ROUNDING_EPSILONS = 16
_FIT_DECAY = 0.8


class Fit(NamedTuple):
    """How well the cache has predicted its refreshes in this task."""

    was_compared: jax.Array
    """Whether the last refresh found an older cache."""
    cosine: jax.Array
    """The cosine between that cache and the new component."""
    relative_size: jax.Array
    """The new component's length, relative to its gradient's."""
    fitted_beta: jax.Array
    """The moving mean of cosine·relative_size, kept from going negative: the best β so far."""


class Term(NamedTuple):
    """g_s − g or g_f, as a part along its gradient and a part across it."""

    along: jax.Array
    """The part along the gradient, as a multiple of it."""
    heading: Vector
    """The direction of the part across the gradient."""
    length: jax.Array
    """That part's length."""
    kept_length: jax.Array
    """The length with which a cache stores it."""
    fit: Fit
    """What the cache's fit then becomes."""

    def vector(self, gradient: Vector) -> Vector:
        return add_scaled(scale(self.length, self.heading), self.along, gradient)

    def direction(self, anchor: Anchor) -> Vector:
        """Returns unit(`vector`), or the heading if the term is of no length."""
        size = jnp.hypot(self.along * anchor.gradient_norm, self.length)
        divisor = jnp.where(size > 0, size, 1)
        length = jnp.where(size > 0, self.length / divisor, 1)
        return self._replace(along=self.along / divisor, length=length).vector(anchor.gradient)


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
        """Returns this cache, emptied if the step begins a task. Its arrays are not touched."""
        return self._replace(filled_at=jnp.where(step.index == 0, _NEVER, self.filled_at))

    def is_due(self, step: Step, interval: ArrayLike, refresh: Refresh = "age") -> jax.Array:
        if refresh == "age":
            stale = jnp.abs(step.index - self.filled_at) >= interval  # The clock may fall back.
        else:
            stale = step.index % interval == 0
        return (self.filled_at == _NEVER) | stale

    def has_term(self, step: Step, radius: ScalarOrSchedule) -> jax.Array:
        """A reused term's length does not follow the radius. But a radius of 0 has no term, be it
        the radius now or the one at the refresh."""
        at_refresh = dataclasses.replace(step, index=self.filled_at)
        return (step.value_of(radius) != 0) & (at_refresh.value_of(radius) != 0)

    def measure(
        self, step: Step, anchor: Anchor, difference: Vector, most_beta: float = math.inf
    ) -> Term:
        """Splits a gradient difference at the anchor's gradient, and compares it with this cache.

        `most_beta` bounds what it enters into the fit.
        """
        _, gradient, gradient_norm = anchor
        # Dividing the difference, rather than the gradient, spares a copy of unit(gradient).
        along = _ratio(inner(unit(difference, gradient_norm), gradient), gradient_norm)
        along = jnp.where(jnp.isfinite(along), along, 0)  # A vanishing gradient overflows it.
        across = add_scaled(difference, -along, gradient)
        length = norm(across)
        heading = unit(across, length)
        # Reuse would stretch mere rounding noise to β·‖g‖, so that is stored as zero.
        noise = _rounding_error(step.trained.epsilon) * (1 + jnp.abs(along)) * gradient_norm
        kept_length = jnp.where(length <= noise, 0, length)
        cached = step.stored(self.cached_component)
        along_cache = kept_length * _ratio(inner(heading, cached), norm(cached))
        fit = self._refitted(along_cache, kept_length, gradient_norm, most_beta)
        return Term(along, heading, length, kept_length, fit)

    def recall(self, step: Step, length: jax.Array, along: ArrayLike = 0) -> Term:
        """Rebuilds a term that has this `length` in the cached direction."""
        along = jnp.asarray(along, length.dtype)
        return Term(along, self._heading(step), length, jnp.zeros_like(length), self.fit)

    def store(self, step: Step, term: Term, decay: float = 0.0) -> Self:
        """v ← decay·v + (1 − decay)·the term's orthogonal part (Eq. 16)."""
        new_weight = 1 - step.value_of(decay)
        old_weight = jnp.where(self.filled_at == _NEVER, 0, step.value_of(decay))
        new = scale(new_weight * term.kept_length, term.heading)
        mixed = add_scaled(new, old_weight, step.stored(self.cached_component))
        component = step.trained.put(mixed, self.cached_component)
        return self._replace(cached_component=component, filled_at=step.index, fit=term.fit)

    def _heading(self, step: Step) -> Vector:
        return unit(step.stored(self.cached_component))

    def _refitted(
        self, along: jax.Array, length: jax.Array, gradient_norm: jax.Array, most: float
    ) -> Fit:
        """`along` is the new component's extent in the old one's direction."""
        was_filled = self.filled_at != _NEVER
        along = jnp.where(was_filled, along, 0)

        beta = _FIT_DECAY * jnp.where(was_filled, self.fit.fitted_beta, 0)
        best = jnp.clip(_ratio(along, gradient_norm), -most, most)
        beta = jnp.maximum(beta + (1 - _FIT_DECAY) * best, 0)
        return Fit(was_filled, _ratio(along, length), _ratio(length, gradient_norm), beta)


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def _rounding_error(epsilon: float) -> float:
    """Half-precision gradients are far coarser than the arithmetic, so one epsilon covers them."""
    return max(epsilon, _ROUNDING_EPSILONS * min(epsilon, float(jnp.finfo(jnp.float32).eps)))
