"""The loss and the gradients of a batch, and how they reach an optimizer."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Self, TypeAlias

import jax
from jax.typing import ArrayLike

from cflat_jax.optim.core import precision
from cflat_jax.optim.core.trained import PyTree

Backward: TypeAlias = Callable[[ArrayLike], PyTree]
"""A backward pass that has yet to run. It gives the gradient times its argument."""
TreeFn: TypeAlias = Callable[[PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class Measured:
    """What a loss gives at the unperturbed parameters, and the means to take further gradients.

    `whole` is `rest` + `share`·`perturbed`. An optimizer's result takes the place of the latter.
    """

    loss: jax.Array
    aux: PyTree
    whole: PyTree
    grad_fn: TreeFn
    """Gives `whole` at other parameters, for transformations other than this package's."""
    perturbed: PyTree
    """The gradient of the rows that are perturbed. With shards, it has a leading axis for them."""
    gradient_at: Callable[[PyTree, PyTree], PyTree]
    """Gives `perturbed` at other parameters, for one shard's `rows`."""
    rows: PyTree = None
    rest: Backward | None = None
    """Gives what the other rows add to the gradient."""
    share: Fraction = Fraction(1)
    shards: int = 1
    is_replicated: bool = False
    """Whether every device is known to have the whole of each gradient."""

    @classmethod
    def of_whole(cls, loss: jax.Array, aux: PyTree, grads: PyTree, grad_fn: TreeFn) -> Self:
        return cls(loss, aux, grads, grad_fn, grads, lambda point, _: grad_fn(point))

    def converted(self, forth: TreeFn, back: TreeFn) -> Self:
        """Applies `forth` to every gradient. `back` turns such a tree into parameters again."""
        whole, rest = forth(self.whole), self.rest
        return dataclasses.replace(
            self,
            whole=whole,
            grad_fn=lambda point: forth(self.grad_fn(back(point))),
            perturbed=whole if self.perturbed is self.whole else forth(self.perturbed),
            gradient_at=lambda point, rows: forth(self.gradient_at(back(point), rows)),
            rest=rest and (lambda factor: forth(rest(factor))),
        )

    def output(self, has_aux: bool) -> Any:
        """Returns the loss in the form that the user's function gave it."""
        return (self.loss, self.aux) if has_aux else self.loss


def hand_over(
    measure: Callable[[], Measured], update: Any, state: Any, params: PyTree, **keywords: Any
) -> tuple[Measured, Any]:
    """Measures at the precision that the optimizers in `state` need, and calls Optax's `update`.

    `cflat_jax.value_and_grad`, the Flax helpers and the experiments all take their step this way.
    """
    with precision.needed_by(state):
        measured = measure()
    ours = {"value": measured.loss, "grad_fn": measured.grad_fn, "flat_gradients": measured}
    return measured, update(measured.whole, state, params, **ours | keywords)
