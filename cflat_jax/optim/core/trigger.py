"""Fires when a squared gradient norm stands out from its moving average (Eq. 6)."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import Flag, select
from cflat_jax.optim.core.step import ScalarOrSchedule, Step

Spread = Literal["std", "variance"]


class Moments(NamedTuple):
    """Moving statistics of a squared gradient norm."""

    moving_mean: jax.Array
    """μ."""
    moving_deviation: jax.Array
    """√s. The variance s is a fourth power of the norm, and would overflow float32 early."""


@dataclasses.dataclass(frozen=True)
class Trigger:
    margin: ScalarOrSchedule | None
    """m, in units of the spread. None fires at every step."""
    decay: float
    """δ."""
    spread: Spread = "std"

    def __post_init__(self) -> None:
        validation.trigger(self.margin)
        validation.decay(trigger_decay=self.decay)
        validation.one_of("spread", self.spread, ("std", "variance"))

    def initial(self, dtype: jnp.dtype) -> Moments:
        # Algorithm 1 starts the quantity that the test adds to μ at 1e-8.
        deviation = 1e-8 if self.spread == "std" else 1e-4
        return Moments(jnp.zeros((), dtype), jnp.full((), deviation, dtype))

    def observe(
        self, step: Step, moments: Moments, gradient_norm: jax.Array
    ) -> tuple[Flag, Moments]:
        """Updates the moments with a new norm, then tests that norm against them."""
        dtype = moments.moving_mean.dtype
        mean, deviation = select(step.index == 0, self.initial(dtype), moments)
        decay = jnp.asarray(self.decay, dtype)
        # Saturating keeps one enormous gradient from leaving the moments infinite for good.
        x = jnp.minimum(
            jnp.square(step.pooled(gradient_norm).astype(dtype)), jnp.finfo(dtype).max / 4
        )
        mean = decay * mean + (1 - decay) * x
        deviation = jnp.hypot(jnp.sqrt(decay) * deviation, jnp.sqrt(1 - decay) * (x - mean))
        if self.margin is None:
            return True, Moments(mean, deviation)
        margin = step.value_of(self.margin) * deviation
        if self.spread == "variance":
            margin *= deviation
        return x >= mean + margin, Moments(mean, deviation)
