"""The sharpness and flatness terms, measured when a cache is due and recalled from it otherwise."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax

from cflat_jax.optim.core import validation
from cflat_jax.optim.core.branching import Flag, when
from cflat_jax.optim.core.cache import Cache, Gradient
from cflat_jax.optim.core.geometry import Vector, add_scaled, norm, scale, subtract, unit
from cflat_jax.optim.core.step import ScalarOrSchedule, Step

Beta: TypeAlias = float | Literal["auto"]


@dataclasses.dataclass(frozen=True)
class CachedTerms:
    rho: ScalarOrSchedule
    rho_probe: ScalarOrSchedule
    beta: Beta
    cache_decay: float = 0.0
    boost: Any = 1
    """Multiplies the radii of a refresh."""
    most_beta: float = math.inf
    """Near a loss of 0, a boosted term can be hundreds of times its gradient. Fitted to that, the
    reuse on the next ordinary batch would throw the weights away."""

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

    def term(
        self,
        step: Step,
        cache: Cache,
        gradient: Gradient,
        probed: Callable[[], Vector],
        refresh: Flag,
        fired: Flag = True,
        is_flatness: bool = False,
    ) -> tuple[Vector, Cache]:
        """g_s − g or g_f, and the cache. `probed` gives the gradient uphill from `gradient`."""
        length = norm(cached := jax.tree.leaves(cache.cached_component))

        def measure() -> tuple[Vector, Cache]:
            # orth(g_s − g, g) is orth(g_s, g), with less cancellation.
            change = subtract(probed(), gradient.vector)
            return change, cache.store(
                step, gradient, change, self.cache_decay, length, self.most_beta
            )

        def recall() -> tuple[Vector, Cache]:
            weight = fired * self._weight(step, cache, self.rho_probe if is_flatness else self.rho)
            beta = cache.fit.fitted_beta if isinstance(self.beta, str) else self.beta
            across = scale(weight * beta * gradient.norm, unit(cached, length))
            # Algorithm 1 adds g_0, which the exact g_f does not hold; "auto" leaves it out.
            adds = is_flatness and not isinstance(self.beta, str)
            return add_scaled(across, weight, gradient.vector) if adds else across, cache

        return when(refresh, measure, recall)
