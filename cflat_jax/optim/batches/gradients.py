"""The gradients of a batch, in the form that the optimizers build on."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
from jax.typing import ArrayLike

from cflat_jax.optim.core import precision
from cflat_jax.optim.core.trained import PyTree

Backward: TypeAlias = Callable[[ArrayLike], PyTree]
"""A backward pass that has yet to run. It gives the gradient times its argument."""
Conversion: TypeAlias = Callable[[PyTree], PyTree]
Updated = TypeVar("Updated")


@dataclasses.dataclass(frozen=True)
class Gradients:
    """The gradients at the unperturbed parameters, and the means to take further ones.

    `whole` is `rest` + `share`·`perturbed`. An optimizer's result takes the place of the latter.
    """

    whole: PyTree
    perturbed: PyTree
    """The gradient of the rows that are perturbed. With shards, it has a leading axis for them."""
    rows: PyTree
    """Those rows, with the same leading axis."""
    gradient_at: Callable[[PyTree, PyTree], PyTree]
    """Gives `perturbed` at other parameters, for one shard's `rows`."""
    rest: Backward | None = None
    """Gives what the other rows add to the gradient."""
    share: Fraction = Fraction(1)
    shards: int = 1
    is_replicated: bool = False
    """Whether every device is known to have the whole of each gradient."""

    def converted(self, forth: Conversion, back: Conversion) -> Self:
        """Applies `forth` to every gradient. `back` turns such a tree into parameters again."""
        whole = forth(self.whole)
        rest = self.rest
        return dataclasses.replace(
            self,
            whole=whole,
            perturbed=whole if self.perturbed is self.whole else forth(self.perturbed),
            rest=rest and (lambda factor: forth(rest(factor))),
            gradient_at=lambda point, rows: forth(self.gradient_at(back(point), rows)),
        )


class Measured(NamedTuple):
    loss: jax.Array
    aux: PyTree
    gradients: Gradients
    grad_fn: Callable[[PyTree], PyTree]
    """Gives the whole batch's gradient, for transformations other than this package's."""

    @classmethod
    def of_whole(
        cls, loss: jax.Array, aux: PyTree, grads: PyTree, grad_fn: Callable[[PyTree], PyTree]
    ) -> Self:
        return cls(loss, aux, Gradients(grads, grads, None, lambda at, _: grad_fn(at)), grad_fn)

    def converted(self, forth: Conversion, back: Conversion) -> Self:
        """Is `Gradients.converted`, for `grad_fn` too."""
        return self._replace(
            gradients=self.gradients.converted(forth, back),
            grad_fn=lambda point: forth(self.grad_fn(back(point))),
        )

    def output(self, has_aux: bool) -> Any:
        """Returns the loss in the form that the user's function gave it."""
        return (self.loss, self.aux) if has_aux else self.loss


def hand_over(
    measure: Callable[[], Measured],
    update: Callable[..., Updated],
    state: Any,
    params: PyTree,
    **keywords: Any,
) -> tuple[Measured, Updated]:
    """Measures at the precision that the optimizers in `state` need, and calls Optax's `update`.

    `cflat_jax.value_and_grad`, the Flax helpers and the experiments all take their step this way.
    """
    with precision.needed_by(state):
        loss, _, gradients, grad_fn = measured = measure()
    ours = {"value": loss, "grad_fn": grad_fn, "flat_gradients": gradients}
    return measured, update(gradients.whole, state, params, **ours | keywords)
