"""The loss and the gradients of a batch, and how they reach an optimizer."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeAlias

import jax
from jax.extend.core import get_opaque_trace_state

from cflat_jax.optim.core.trained import PyTree

TreeFn: TypeAlias = Callable[[PyTree], PyTree]
Evaluate: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, Any]]
"""From parameters and some of one shard's rows to a gradient, and what the loss returned. The
gradient is scaled to stand for the whole batch's."""


class Share(NamedTuple):
    """The rows on which an optimizer takes its further gradients."""

    fraction: Fraction
    rows_at: Callable[[jax.Array], PyTree]
    """Gives them for a step of the task."""
    evaluate: Evaluate
    """Of what the loss returned, it gives only the loss, scaled like the gradient."""


@dataclasses.dataclass(frozen=True)
class Measured:
    """What a loss gives at the unperturbed parameters, and the means to take further gradients.

    With shards, `by_shard` and all rows have a leading axis for them.
    """

    loss: Any
    aux: PyTree
    whole: PyTree
    grad_fn: TreeFn
    """Gives `whole` at other parameters, for transformations other than this package's."""
    by_shard: PyTree
    evaluate: Evaluate
    rows: PyTree = None
    join: Callable[[Any], tuple[Any, PyTree]] = tuple
    """Makes the loss and the auxiliary values from what `evaluate` gave for all shards."""
    shards: int = 1
    share: Share | None = None
    is_replicated: bool = False
    """Whether every device is known to have the whole of each gradient."""
    elsewhere: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    """What `note_pass` has received. Optax gives a link no other way to return it."""

    @classmethod
    def of_whole(cls, loss: jax.Array, aux: PyTree, grads: PyTree, grad_fn: TreeFn) -> Self:
        return cls(loss, aux, grads, grad_fn, grads, lambda point, _: (grad_fn(point), None))

    def converted(self, forth: TreeFn, back: TreeFn) -> Self:
        """Applies `forth` to every gradient. `back` turns such a tree into parameters again."""

        def wrapped(evaluate: Evaluate) -> Evaluate:
            def converting(point: PyTree, rows: PyTree) -> tuple[PyTree, Any]:
                grads, outputs = evaluate(back(point), rows)
                return forth(grads), outputs

            return converting

        whole, share = forth(self.whole), self.share
        return dataclasses.replace(
            self,
            whole=whole,
            grad_fn=lambda point: forth(self.grad_fn(back(point))),
            by_shard=whole if self.by_shard is self.whole else forth(self.by_shard),
            evaluate=wrapped(self.evaluate),
            share=share and share._replace(evaluate=wrapped(share.evaluate)),
        )

    def note_pass(self, outputs: Any) -> None:
        """Takes the outputs of an optimizer's pass over the whole batch, to replace those at θ."""
        self.elsewhere.append((get_opaque_trace_state(), self.join(outputs)))

    def output(self, has_aux: bool) -> Any:
        """Returns the loss in the form that the user's function gave it."""
        return (self.loss, self.aux) if has_aux else self.loss


def hand_over(
    measured: Measured, update: Any, state: Any, params: PyTree, **keywords: Any
) -> tuple[Measured, Any]:
    """Calls Optax's `update` with the gradient, and with the means to take further ones.

    `cflat_jax.value_and_grad`, the Flax helpers and the experiments all take their step this way.
    """
    ours = {"value": measured.loss, "grad_fn": measured.grad_fn, "flat_gradients": measured}
    result = update(measured.whole, state, params, **ours | keywords)
    for trace, (loss, aux) in measured.elsewhere:
        # Values cannot leave a conditional, such as that of `optax.apply_if_finite`.
        if trace == get_opaque_trace_state():
            measured = dataclasses.replace(measured, loss=loss, aux=aux)
    return measured, result
