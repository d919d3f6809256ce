"""What an optimizer's rule is given, and what it returns.

A rule takes a `Step` and the state. Counting the steps, and keeping the state from gradients that
are not finite, is left to `link`.
"""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cflat_jax.optim.core.branching import Flag, select, when
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves
from cflat_jax.optim.core.vector import Vector, norm, total, unit

ScalarOrSchedule: TypeAlias = float | jax.Array | Callable[[jax.Array], ArrayLike]


class CounterState(NamedTuple):
    """The state of an optimizer that remembers nothing else. Every state has these fields.

    Field names differ from those of Optax's own states, so that `optax.tree.get` is unambiguous.
    """

    grad_evals: jax.Array
    task_step: jax.Array
    last_task: jax.Array


def zero_counters() -> CounterState:
    # Three arrays rather than one: a buffer cannot be donated twice.
    return CounterState(*(jnp.zeros((), jnp.int32) for _ in CounterState._fields))


class Outcome(NamedTuple):
    direction: Vector
    """The corrected gradient."""
    state: Any
    further_gradients: Any = np.int32(0)
    finite: Flag | None = None
    """Whether those were all finite. With None, that is read off the direction."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of `update`."""

    g: Vector
    g_norm: jax.Array
    gradient_at: Callable[[Vector], Vector]
    """From a perturbation ε to ∇L(θ + ε). With a share, see `prepared` first."""
    trained: TrainedLeaves
    index: jax.Array
    """The step within the task. It is 0 when caches and moments have to restart."""
    task: jax.Array
    adaptive: bool = False
    loss: ArrayLike | None = None
    """The loss whose gradient is g, if the caller has given it."""
    share: Fraction = Fraction(1)
    """What a further gradient costs."""
    shard_axis: str | None = None
    """The axis of a `vmap` over shards of the batch."""
    is_rounded: Flag = False
    """Whether g was taken with rounded products, where `gradient_at` has full ones."""

    @property
    def theta(self) -> Vector:
        return self.trained.take(self.trained.params, "`params`")

    @property
    def slope(self) -> jax.Array:
        """How fast the loss rises with the radius."""
        return norm(abs(self.theta) * self.g) if self.adaptive else self.g_norm

    @property
    def weights_norm(self) -> jax.Array:
        """‖θ‖, in the units of the radius."""
        return norm(jax.tree.map(jnp.sign, self.theta) if self.adaptive else self.theta)

    def perturbation(
        self, radius: ScalarOrSchedule, heading: Vector, after: Vector | None = None
    ) -> Vector:
        """Returns ε = radius·heading, for a heading of length 1, added to any earlier one."""
        if self.adaptive:  # ASAM's |p|·unit(|p|·x), from the point p.
            sizes = abs(self.theta if after is None else self.theta + after)
            heading = sizes * unit(sizes * heading)
        epsilon = self.value_of(radius) * heading
        return epsilon if after is None else after + epsilon

    def sam_gradient(self, rho: ScalarOrSchedule) -> Vector:
        """Evaluates g_s = ∇L(θ + ρ·unit(g))."""
        return self.gradient_at(self.perturbation(rho, unit(self.g, self.g_norm)))

    def prepared(self, perturbs: Flag = True, subtracts: Flag = True) -> tuple[Self, jax.Array]:
        """Returns this step ready for further gradients, and the number of them which that took.

        A rule says whether it `perturbs` the weights at this step, and whether it `subtracts` g
        from a further gradient.
        """
        if self.share < 1:
            return self._on_the_share(perturbs), jnp.int32(perturbs)
        if self.is_rounded is False or subtracts is False:
            return self, jnp.int32(0)
        retakes = subtracts & self.is_rounded
        g = when(retakes, lambda: self.gradient_at(0 * self.g), lambda: self.g)
        return dataclasses.replace(self, g=g, g_norm=norm(g)), jnp.int32(retakes)

    def _on_the_share(self, perturbs: Flag) -> Self:
        """The share only tells how the gradient changes, so g stays that of the whole batch."""
        zero = 0 * self.g
        at_theta = when(perturbs, lambda: self.gradient_at(zero), lambda: zero)
        is_defined = jnp.isfinite(total(at_theta))  # A mean over masked rows may be 0/0.

        def gradient_at(epsilon: Vector) -> Vector:
            return select(is_defined, self.g + (self.gradient_at(epsilon) - at_theta), self.g)

        return dataclasses.replace(self, gradient_at=gradient_at)

    def value_of(self, setting: ScalarOrSchedule) -> jax.Array:
        value = setting(self.index) if callable(setting) else setting
        return jnp.asarray(value, self.g_norm.dtype)

    def pooled(self, value: jax.Array) -> jax.Array:
        """Returns the mean over any shards, so that all decide alike."""
        if self.shard_axis is None:
            return value
        # JAX cannot lower `pmean` over a `vmap` of an axis that is sharded explicitly.
        return jax.lax.all_gather(value, self.shard_axis).mean()

    def holds_on_all_shards(self, flag: jax.Array) -> jax.Array:
        return flag if self.shard_axis is None else self.pooled(jnp.float32(~flag)) == 0

    def stored(self, tree: PyTree) -> Vector:
        """Returns a part of the state that is shaped like the parameters."""
        try:
            return self.trained.take(tree, "The state")
        except ValueError:
            raise ValueError(
                "The optimizer's state does not fit `params`. When the model grows or `mask` "
                "changes, make a new state with `tx.init(params)`."
            ) from None


Rule: TypeAlias = Callable[[Step, Any], Outcome]
