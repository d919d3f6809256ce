"""Changes single operations of a traced program, however deeply they are nested."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax.extend import core

Change: TypeAlias = Callable[[core.JaxprEqn], core.JaxprEqn]
"""Returns the operation itself, or one with the same operands and results."""


def evaluate_changed(change: Change, jaxpr: Any, *args: Any) -> list[Any]:
    """Runs `jaxpr` with every operation changed, apart from those within a Pallas kernel."""
    return core.jaxpr_as_fun(_changed(change, jaxpr))(*args)


def _changed(change: Change, value: Any) -> Any:
    """Rewrites a jaxpr or an equation's parameter; returns `value` itself if nothing changes.

    No enclosing `jit`, `remat`, `scan` or custom derivative needs to be understood, or traced
    again.
    """
    if isinstance(value, core.Jaxpr):
        equations = [_changed_equation(change, equation) for equation in value.eqns]
        return value if _same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):  # A class of its own in JAX 0.10, not in 0.12.
        jaxpr = _changed(change, value.jaxpr)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if type(value) is tuple:  # The branches of a `cond`.
        items = tuple(_changed(change, item) for item in value)
        return value if _same(items, value) else items
    return value


def _changed_equation(change: Change, equation: core.JaxprEqn) -> core.JaxprEqn:
    if equation.primitive.name == "pallas_call":  # Its own compiler takes only some operations.
        return equation
    params = {name: _changed(change, value) for name, value in equation.params.items()}
    unchanged = _same(list(params.values()), list(equation.params.values()))
    return change(equation if unchanged else equation.replace(params=params))


def _same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
