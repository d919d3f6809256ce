"""Makes a rule's `Step` from the caller's gradients, or from those that this package took."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cflat_jax.optim.batches.gradients import Evaluate, Measured, Share, TreeFn
from cflat_jax.optim.core import precision
from cflat_jax.optim.core.branching import is_traced, when
from cflat_jax.optim.core.step import Rule, Step
from cflat_jax.optim.core.trained import PyTree, TrainedLeaves, sharded_like
from cflat_jax.optim.core.vector import Vector, norm, total
from cflat_jax.optim.link import agreement
from cflat_jax.optim.link.ending import ended
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions

_SHARDS = "cflat_jax_shards"
_Kind = TypeVar("_Kind", bound=type)
_GradientAt: TypeAlias = Callable[[Vector], Vector]


def climbs_on_a_share(state_type: _Kind) -> _Kind:
    """Marks the state of a rule that takes one further gradient, and reads g only to find where.

    The share can then give g, and the whole batch the gradient that counts (Brock et al., 2021).
    """
    state_type.is_climber = True  # type: ignore[attr-defined]
    return state_type


def is_climber(state: Any) -> bool:
    return hasattr(state, "is_climber")


class Stepping(NamedTuple):
    """One call of `update`, apart from its gradients. Both ways return a direction and a state."""

    rule: Rule
    trained: TrainedLeaves
    state: Any
    task: jax.Array
    adaptive: bool
    reads_gradient: bool
    subtracts: precision.Subtracts

    def as_link(
        self, grads: PyTree, grad_fn: TreeFn, loss: ArrayLike | None, is_checked: bool
    ) -> tuple[Vector, Any]:
        """Corrects a gradient that the caller took, which may be rounded or not `grad_fn`'s."""
        at = self._gradient_at(lambda point, _: (grad_fn(point), None), None)
        step = self._step(self.trained.take(grads, "`updates`"), at, loss)
        if not (is_checked and self.reads_gradient):
            return self._apply(self._with_full_differences(step))
        is_refused = agreement.disagrees(step, self.state)
        step = self._with_full_differences(step)
        # A compiled program cannot raise and stay pure, so a refused step counts as not finite.
        # That also has the further gradients wait for the check, and use the same memory.
        step = dataclasses.replace(step, g_norm=jnp.where(is_refused, jnp.nan, step.g_norm))
        direction, after = self._apply(step)
        counted = after.grad_evals + agreement.GRADIENTS * agreement.is_due(self.state)
        grad_evals = jnp.where(is_refused, agreement.REFUSED, counted)
        return direction, after._replace(grad_evals=grad_evals)

    def on_own_gradients(self, measured: Measured) -> tuple[Vector, Any]:
        """Corrects each shard's gradient, and averages the results."""
        share = measured.share
        axis = _SHARDS if measured.shards > 1 else None

        def of_shard(grads: PyTree, rows: PyTree, shared_rows: PyTree) -> Any:
            passes: list[Any] = []

            def noting(epsilon: Vector) -> Vector:
                gradient, outputs = self._perturbed(measured.evaluate, rows, epsilon)
                passes.append(outputs)
                return gradient

            if share and is_climber(self.state):
                step = self._climbing(share, shared_rows, noting)
            else:
                further = (share.evaluate, shared_rows) if share else (measured.evaluate, rows)
                g = self.trained.take(grads, "`updates`")
                step = self._step(g, self._gradient_at(*further), measured.loss)
                step = self._with_full_differences(step)
                if self.subtracts == "always" and not share:
                    step = _with_full_g(step)
            if share:
                step = dataclasses.replace(step, share=share.fraction)
            return self._apply(dataclasses.replace(step, shard_axis=axis)), passes

        arguments = measured.by_shard, measured.rows, share and share.rows_at(self._index)
        if axis is None:
            (direction, state), passes = of_shard(*arguments)
        else:
            outcomes, passes = jax.vmap(of_shard, axis_name=axis)(*arguments)
            direction, state = jax.tree.map(_pooled, outcomes)
            state = jax.tree.map(sharded_like, state, self.state)
        for outputs in passes:
            measured.note_pass(outputs)
        return direction, state

    def _climbing(self, share: Share, rows: PyTree, of_whole_batch: _GradientAt) -> Step:
        """Takes g on the share's `rows`.

        Where the rows' gradients are unrelated, that of a share s is 1/√s times as long as the
        batch's, and their cosine is √s. At ρ/√s along it, the batch's loss rises as at ρ along g.
        """
        root = float(share.fraction) ** 0.5
        grads, loss = share.evaluate(self.trained.params, rows)
        g = self.trained.take(grads, "`updates`")
        # A mean over masked rows may be 0/0, and then the step is a plain one.
        g = jax.tree.map(lambda piece: jnp.where(jnp.isfinite(piece), root * piece, 0), g)
        return self._step(g, lambda epsilon: of_whole_batch(epsilon * (1 / root)), loss)

    @property
    def _index(self) -> jax.Array:
        return jnp.where(self.task == self.state.last_task, self.state.task_step, 0)

    def _step(self, g: Vector, at: _GradientAt, loss: ArrayLike | None) -> Step:
        _refuse_manual_shards(g, self.state.grad_evals)
        # A rule that ignores g must not have it computed for the sake of its norm.
        g_norm = norm(g) if self.reads_gradient else jnp.zeros((), self.trained.working_dtype)
        context = self.trained, self._index, self.task, self.adaptive, loss
        return Step(g, g_norm, at, *context)

    def _perturbed(self, evaluate: Evaluate, rows: PyTree, epsilon: Vector) -> tuple[Vector, Any]:
        point = self.trained.put(epsilon, self.trained.params, adds=True)
        grads, outputs = evaluate(point, rows)
        return self.trained.take(grads, "The result of `grad_fn`"), outputs

    def _gradient_at(self, evaluate: Evaluate, rows: PyTree) -> _GradientAt:
        def at(epsilon: Vector) -> Vector:
            return self._perturbed(evaluate, rows, epsilon)[0]

        # The cache of `jit` has the user's loss traced once, however many branches evaluate it.
        staged = jax.jit(with_fast_convolutions(at))
        return lambda epsilon: staged(epsilon) if is_traced(epsilon) else at(epsilon)

    def _with_full_differences(self, step: Step) -> Step:
        """Only the further gradients are in full float32, so a step without any loses no time."""
        if self.subtracts == "never" or not precision.is_left_to_us():
            return step
        staged = jax.jit(precision.in_full(step.gradient_at))

        def at(epsilon: Vector) -> Vector:
            if is_traced(epsilon):
                return staged(epsilon)
            with precision.in_full_outside_jit():
                return step.gradient_at(epsilon)

        return dataclasses.replace(step, gradient_at=at, is_rounded=precision.is_low_by_default())

    def _apply(self, step: Step) -> tuple[Vector, Any]:
        return ended(step, self.state, self.rule(step, self.state))


def _with_full_g(step: Step) -> Step:
    """Replaces a rounded g. As nothing else reads our own, the compiler drops its backward pass."""
    if not is_traced(step.is_rounded):
        return step
    zero = jax.tree.map(jnp.zeros_like, step.g)
    g = when(step.is_rounded, lambda: step.gradient_at(zero), lambda: step.g)
    return dataclasses.replace(step, g=g, g_norm=norm(g), is_rounded=False)


def _pooled(leaf: jax.Array) -> jax.Array:
    """Averages over the shards. They start from one state, and agree on all that is not a float."""
    return leaf.mean(0) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.max(0)


def _refuse_manual_shards(gradient: Vector, counter: jax.Array) -> None:
    """Inside `shard_map`, devices that share one state have to see one norm."""
    shared, varying = (jax.typeof(x).manual_axis_type.varying for x in (counter, total(gradient)))
    if axes := varying - shared:
        raise ValueError(
            f"The gradients differ along the `shard_map` axes {sorted(axes)}, so each device "
            "would measure its own norm. If the parameters are split, pass `axis_name=`, or "
            "shard them under `jax.jit` instead. If not, differentiate `jax.lax.pmean(loss)`."
        )
