"""Stores the part of a gradient difference that is orthogonal to its gradient, for reuse."""

import dataclasses
import math
from typing import Literal, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core.branching import Flag, one_after, when
from cflat_jax.optim.core.step import ScalarOrSchedule, Step
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves
from cflat_jax.optim.core.vector import Polar, Vector, dot, norm, unit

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


class Cache(NamedTuple):
    cached_component: PyTree
    """Shaped like the parameters, with None for frozen leaves. Meaningless while never filled."""
    filled_at: jax.Array
    """The step of this task at which it was last filled, or -1."""
    fit: Fit

    @classmethod
    def empty(cls, trained: TrainedLeaves) -> Self:
        numbers = (jnp.zeros((), trained.working_dtype) for _ in range(3))
        fit = Fit(jnp.zeros((), bool), *numbers)
        return cls(trained.zeros(), jnp.full((), _NEVER, jnp.int32), fit)

    @property
    def is_filled(self) -> jax.Array:
        return self.filled_at != _NEVER

    def current(self, step: Step) -> Self:
        """Returns this cache, emptied if the step begins a task. Its arrays are not touched."""
        return self._replace(filled_at=jnp.where(step.index == 0, _NEVER, self.filled_at))

    def is_due(self, step: Step, interval: ArrayLike, refresh: Refresh) -> jax.Array:
        if refresh == "step":
            return (step.index + 1) % interval == 0  # The paper counts steps from 1.
        age = jnp.abs(step.index - self.filled_at)  # The clock may fall back.
        return ~self.is_filled | (age >= interval)

    def has_term(self, step: Step, radius: ScalarOrSchedule) -> jax.Array:
        """A reused term's length does not follow the radius. But a radius of 0 has no term, be it
        the radius now or the one at the refresh."""
        at_refresh = dataclasses.replace(step, index=self.filled_at)
        return (step.value_of(radius) != 0) & (at_refresh.value_of(radius) != 0)

    def vector(self, step: Step) -> Vector:
        return step.stored(self.cached_component)

    def refreshed_if(
        self,
        flag: Flag,
        step: Step,
        term: Polar,
        g: Vector,
        g_norm: jax.Array,
        decay: float = 0.0,
        most_beta: float = math.inf,
    ) -> "Cache":
        """v ← decay·v + (1 − decay)·the part of `term` that is orthogonal to g (Eq. 16).

        `most_beta` bounds what that part enters into the fit.
        """

        def refreshed() -> Cache:
            # The part across g is never used twice, so that the compiler does not store it.
            old = self.vector(step)
            cosine = _ratio(dot(term.heading, g), g_norm)
            along = _ratio(cosine, g_norm)
            across = term.heading - along * g
            length = term.length * jnp.sqrt(dot(across, across))
            # Reuse would stretch mere rounding noise to β·‖g‖, so that counts as zero.
            noise = _rounding_error(step.trained.epsilon) * (g_norm + abs(cosine) * term.length)
            weight, length = (jnp.where(length > noise, x, 0) for x in (term.length, length))

            on_old = dot(term.heading, old) - cosine * dot(unit(g, g_norm), old)
            along_old = self.is_filled * weight * _ratio(on_old, norm(old))
            best = jnp.clip(_ratio(along_old, g_norm), -most_beta, most_beta)
            beta = _FIT_DECAY * self.is_filled * self.fit.fitted_beta + (1 - _FIT_DECAY) * best
            fit = Fit(
                self.is_filled, _ratio(along_old, length), _ratio(length, g_norm), beta.clip(0)
            )

            kept = one_after(abs(along_old)) * self.is_filled * step.value_of(decay)
            weight *= 1 - step.value_of(decay)
            mixed = kept * old + weight * term.heading - weight * along * g
            component = step.trained.put(mixed, self.cached_component)
            return self._replace(cached_component=component, filled_at=step.index, fit=fit)

        return when(flag, refreshed, lambda: self)


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def _rounding_error(epsilon: float) -> float:
    """Half-precision gradients are far coarser than the arithmetic, so one epsilon covers them."""
    return max(epsilon, _ROUNDING_EPSILONS * min(epsilon, float(jnp.finfo(jnp.float32).eps)))
