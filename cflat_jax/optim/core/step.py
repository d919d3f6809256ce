"""What all the optimizers share: the task clock, perturbing, and ending a step.

An optimizer supplies a rule from a `Step` and the state to a corrected gradient and a new state.
"""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core import precision
from cflat_jax.optim.core.branching import Flag, select, when
from cflat_jax.optim.core.geometry import Vector, add_scaled, all_finite, multiply, norm, unit
from cflat_jax.optim.core.masks import PyTree
from cflat_jax.optim.core.trained import TrainedLeaves

ScalarOrSchedule: TypeAlias = float | jax.Array | Callable[[jax.Array], ArrayLike]
Outcome: TypeAlias = tuple[Vector, Any]
"""The corrected gradient and the new state."""
_MOST = 2**31 - 1


class CounterState(NamedTuple):
    """The state of an optimizer that remembers nothing else. Every state has these fields.

    Field names differ from those of Optax's own states, so that `optax.tree.get` is unambiguous.
    """

    grad_evals: jax.Array
    """Gradient evaluations since `init`, the caller's own included. It stops at 2³¹ − 1."""
    task_step: jax.Array
    """Steps taken in the current task."""
    last_task: jax.Array
    """The task of the last step."""


@precision.takes_differences
class DifferenceState(CounterState):
    """The same counters, for an optimizer that subtracts gradients."""


def zero_counters() -> CounterState:
    # Three arrays rather than one: a buffer cannot be donated twice.
    return CounterState(*(jnp.zeros((), jnp.int32) for _ in CounterState._fields))


def difference_state(_: TrainedLeaves) -> DifferenceState:
    return DifferenceState(*zero_counters())


class Anchor(NamedTuple):
    """A point in parameter space, with the gradient there."""

    point: Vector
    gradient: Vector
    gradient_norm: jax.Array

    @property
    def uphill(self) -> Vector:
        return unit(self.gradient, self.gradient_norm)


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of `update`."""

    origin: Anchor
    """θ and g."""
    gradient_at: Callable[[Vector], Vector]
    """∇L on the rows that gave g."""
    trained: TrainedLeaves
    index: jax.Array
    """j, the step within the task. It is 0 when caches and moments have to restart."""
    task: jax.Array
    state: Any
    """The state before the step."""
    adaptive: bool = False
    share: Fraction = Fraction(1)
    """How much of the batch those rows are."""
    shard_axis: str | None = None
    """The axis of a `vmap` over shards of the batch."""
    may_be_rounded: bool = False
    """Whether the caller took g at the platform's precision, where `gradient_at` asks for more."""
    retaken: Flag = False
    """Whether `in_full_precision` has spent a gradient."""

    def pooled(self, value: jax.Array) -> jax.Array:
        """Returns the mean over any shards, so that all decide alike."""
        if self.shard_axis is None:
            return value
        # JAX cannot lower `pmean` over a `vmap` of an axis that is sharded explicitly.
        return jax.lax.all_gather(value, self.shard_axis).mean()

    def stored(self, tree: PyTree) -> Vector:
        """Returns the trained leaves of a part of the state that is shaped like the parameters."""
        try:
            return self.trained.take(tree, "The state")
        except ValueError:
            raise ValueError(
                "The optimizer's state does not fit `params`. When the model grows or `mask` "
                "changes, make a new state with `tx.init(params)`."
            ) from None

    def value_of(self, setting: ScalarOrSchedule) -> jax.Array:
        value = setting(self.index) if callable(setting) else setting
        return jnp.asarray(value, self.origin.gradient_norm.dtype)

    def in_full_precision(self, is_needed: Flag = True) -> Self:
        """Returns this step with a g that can be subtracted from a further gradient.

        That takes g again if a caller on a GPU or TPU has taken it with rounded products.
        """
        if not self.may_be_rounded:
            return self
        retakes = is_needed & precision.is_low_by_default()
        point, gradient, _ = self.origin
        gradient = when(retakes, lambda: self.gradient_at(point), lambda: gradient)
        origin = self.origin._replace(gradient=gradient, gradient_norm=norm(gradient))
        return dataclasses.replace(self, origin=origin, may_be_rounded=False, retaken=retakes)

    def anchor(self, heading: Vector, radius: ScalarOrSchedule) -> Anchor:
        """Evaluates the gradient at θ + radius·heading."""
        point = self.moved(self.origin.point, heading, radius)
        gradient = self.gradient_at(point)
        return Anchor(point, gradient, norm(gradient))

    def probe(self, anchor: Anchor, radius: ScalarOrSchedule) -> Vector:
        """Evaluates the gradient at `radius` uphill from `anchor`."""
        return self.gradient_at(self.moved(anchor.point, anchor.uphill, radius))

    def moved(self, point: Vector, heading: Vector, radius: ScalarOrSchedule) -> Vector:
        if self.adaptive:  # ASAM's |p|·unit(|p|·x).
            sizes = [jnp.abs(leaf) for leaf in point]
            heading = multiply(sizes, unit(multiply(sizes, heading)))
        # A share s enters the result with the weight s, and its gradient is about 1/√s times as
        # long as the batch's. At the radius ρ/√s its penalty ρ‖g‖ is therefore the batch's.
        stretch = float(self.share) ** -0.5
        return add_scaled(point, stretch * self.value_of(radius), heading)

    def finish(
        self,
        direction: Vector,
        extra_evals: ArrayLike,
        *,
        finite: jax.Array | None = None,
        **fields: Any,
    ) -> Outcome:
        """Ends the step with a corrected gradient and new values for the state's `fields`.

        If any gradient was not finite, neither is the update, for `optax.apply_if_finite` to catch.
        A rule that knows whether all were `finite` spares a pass over `direction` by saying so.
        """
        is_kept = jnp.isfinite(self.origin.gradient_norm) if finite is None else finite
        direction = [jnp.where(is_kept, leaf, jnp.nan) for leaf in direction]
        if finite is None:
            finite = is_kept & all_finite(direction)
        return direction, self._advance(finite, extra_evals, fields)

    def pass_on(self, direction: Vector, **fields: Any) -> Outcome:
        """Ends a step that took no further gradient, so that `direction` is finite if g is."""
        return direction, self._advance(jnp.isfinite(self.origin.gradient_norm), 0, fields)

    def skip(self, **fields: Any) -> Outcome:
        """Ends the step with g unchanged."""
        return self.pass_on(self.origin.gradient, **fields)

    def _advance(self, finite: jax.Array, extra_evals: ArrayLike, fields: dict[str, Any]) -> Any:
        if self.shard_axis:
            finite = self.pooled(jnp.float32(~finite)) == 0
        # The clock has to go on for the caches, so it falls back by half rather than stopping.
        index = jnp.where(self.index < _MOST - 1, self.index + 1, _MOST // 2)
        advanced = self.state._replace(task_step=index, last_task=self.task, **fields)
        taken = 1 + self._as_whole_gradients(jnp.int32(extra_evals) + self.retaken)
        grad_evals = jnp.minimum(self.state.grad_evals, _MOST - taken) + taken
        return select(finite, advanced, self.state)._replace(grad_evals=grad_evals)

    def _as_whole_gradients(self, count: jax.Array) -> jax.Array:
        """Rounds count·share up on some steps and down on others, so that the total is right."""
        numerator, period = self.share.as_integer_ratio()
        # The turn shifts with each period, so that it does not keep step with a cache's refreshes.
        turn = (self.index % period + self.index // period) % period
        return (count * numerator + turn) // period
