"""What all the optimizers share: the task clock, perturbing, and ending a step.

An optimizer supplies a rule from a `Step` and the state to a corrected gradient and a new state.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.core.branching import Flag, select
from cflat_jax.optim.core.geometry import Vector, add_scaled, all_finite, multiply, norm, unit
from cflat_jax.optim.core.trained import PyTree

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


def zero_counters() -> CounterState:
    # Three arrays rather than one: a buffer cannot be donated twice.
    return CounterState(*(jnp.zeros((), jnp.int32) for _ in CounterState._fields))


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
    """∇L on this step's batch."""
    epsilon: float
    """Machine epsilon of the least precise trained leaf."""
    index: jax.Array
    """j, the step within the task. It is 0 when caches and moments have to restart."""
    task: jax.Array
    state: Any
    """The state before the step."""
    adaptive: bool = False
    shard_axis: str | None = None
    """That of a `vmap` over shards of the batch."""

    def pooled(self, value: jax.Array) -> jax.Array:
        """The mean over any shards, so that all decide alike."""
        return jax.lax.pmean(value, self.shard_axis) if self.shard_axis else value

    def fitting(self, tree: PyTree) -> PyTree:
        """A part of the state, once it is known to be shaped like the trained leaves."""
        if [x.shape for x in jax.tree.leaves(tree)] != [x.shape for x in self.origin.point]:
            raise ValueError(
                "The optimizer's state does not fit `params`. When the model grows or `mask` "
                "changes, make a new state with `tx.init(params)`."
            )
        return tree

    def value_of(self, setting: ScalarOrSchedule) -> jax.Array:
        value = setting(self.index) if callable(setting) else setting
        return jnp.asarray(value, self.origin.gradient_norm.dtype)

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
        return add_scaled(point, self.value_of(radius), heading)

    def finish(
        self,
        direction: Vector,
        extra_evals: ArrayLike,
        *,
        finite: Flag | None = None,
        **fields: Any,
    ) -> Outcome:
        """Ends the step with a corrected gradient and new values for the state's `fields`.

        If any gradient was not finite, the update is NaN, for `optax.apply_if_finite` to catch.
        `finite` reports on those that may not have entered `direction`; by default, on g.
        """
        finite = jnp.isfinite(self.origin.gradient_norm) if finite is None else finite
        finite = self._in_all_shards(finite & all_finite(direction))
        direction = [jnp.where(finite, leaf, jnp.nan) for leaf in direction]
        return direction, self._advance(finite, extra_evals, fields)

    def skip(self, **fields: Any) -> Outcome:
        """Ends the step with g unchanged."""
        finite = self._in_all_shards(jnp.isfinite(self.origin.gradient_norm))
        return self.origin.gradient, self._advance(finite, 0, fields)

    def _in_all_shards(self, flag: jax.Array) -> jax.Array:
        return self.pooled(jnp.float32(~flag)) == 0 if self.shard_axis else flag

    def _advance(self, finite: Flag, extra_evals: ArrayLike, fields: dict[str, Any]) -> Any:
        # The clock has to go on for the caches, so it falls back by half rather than stopping.
        index = jnp.where(self.index < _MOST - 1, self.index + 1, _MOST // 2)
        advanced = self.state._replace(task_step=index, last_task=self.task, **fields)
        taken = 1 + jnp.asarray(extra_evals, jnp.int32)
        grad_evals = jnp.minimum(self.state.grad_evals, _MOST - taken) + taken
        return select(finite, advanced, self.state)._replace(grad_evals=grad_evals)
