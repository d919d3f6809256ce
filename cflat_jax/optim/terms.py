"""The sharpness and flatness terms, measured when a cache is due and recalled from it otherwise."""

import dataclasses
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from cflat_jax.optim import validation
from cflat_jax.optim.branching import Flag, when
from cflat_jax.optim.cache import Cache
from cflat_jax.optim.geometry import Vector, add_scaled, subtract, unit
from cflat_jax.optim.step import Anchor, ScalarOrSchedule, Step

Beta: TypeAlias = float | Literal["auto"]


@dataclasses.dataclass(frozen=True)
class CachedTerms:
    rho: ScalarOrSchedule
    rho_probe: ScalarOrSchedule
    beta: Beta
    cache_decay: float = 0.0
    boost: Any = 1
    """Multiplies the radii of a refresh."""

    def __post_init__(self) -> None:
        validation.radius(rho=self.rho, rho_probe=self.rho_probe)
        validation.beta(self.beta)
        validation.decay(cache_decay=self.cache_decay)

    def boosted(self, step: Step, radius: ScalarOrSchedule) -> jax.Array:
        return step.value_of(self.boost) * step.value_of(radius)

    def _weight(self, step: Step, cache: Cache, radius: ScalarOrSchedule) -> jax.Array:
        """Of a reuse. Its length does not follow the radius, but a radius of 0 has no term."""
        then = dataclasses.replace(step, index=cache.filled_at).value_of(radius)
        return step.value_of((step.value_of(radius) != 0) & (then != 0))

    def sharpness(self, step: Step, cache: Cache, refresh: Flag) -> tuple[Vector, Vector, Cache]:
        """Returns g_s, the unit heading from θ to the proxy point, and the cache."""

        def measure() -> tuple[Vector, Vector, Cache]:
            sharp = step.probe(step.origin, self.boosted(step, self.rho))  # Eq. 4
            # orth(g_s − g, g) is orth(g_s, g), with less cancellation.
            change = subtract(sharp, step.origin.gradient)
            return sharp, unit(change), cache.store(step, step.origin, change, self.cache_decay)

        def recall() -> tuple[Vector, Vector, Cache]:
            across, heading = cache.reuse(
                step.origin, self.beta, self._weight(step, cache, self.rho)
            )
            return add_scaled(step.origin.gradient, 1, across), heading, cache

        return when(refresh, measure, recall)

    def flatness(
        self, step: Step, proxy: Anchor, cache: Cache, refresh: Flag
    ) -> tuple[Vector, Cache]:
        """Returns g_f and the cache."""

        def measure() -> tuple[Vector, Cache]:
            probed = step.probe(proxy, self.boosted(step, self.rho_probe))
            flat = subtract(probed, proxy.gradient)  # Eq. 15
            return flat, cache.store(step, proxy, flat, self.cache_decay)

        def recall() -> tuple[Vector, Cache]:
            weight = self._weight(step, cache, self.rho_probe)
            flat = cache.reuse(proxy, self.beta, weight)[0]
            # Algorithm 1 adds g_0, which the exact g_f does not hold; "auto" leaves it out.
            is_fitted = isinstance(self.beta, str)
            return flat if is_fitted else add_scaled(flat, weight, proxy.gradient), cache

        return when(refresh, measure, recall)
