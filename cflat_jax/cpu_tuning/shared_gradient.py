"""Has one loop take all of an optimizer's further gradients, so that they are compiled once.

XLA copies a function to every place that calls it, and the CPU compiler generates code for each
copy. So the update is traced with a mere mark for each gradient. Round i of the loop works out
whether and where the update reaches mark i, and takes that gradient. The update then runs with
the results in place of its marks. What a round does not need of the update is dropped as dead code.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import cond_p

from cflat_jax.optim.cpu_convolutions import with_fast_convolutions

Arrays: TypeAlias = Sequence[Any]
Request: TypeAlias = tuple[Any, Arrays]
"""Whether a mark is reached, and with which point."""

_mark_p = core.Primitive("gradient_mark")
_mark_p.multiple_results = True
_mark_p.def_abstract_eval(lambda *point: point)


def with_shared_gradient(inner: Any) -> optax.GradientTransformationExtraArgs:
    """For the transformations of this package, on a list of parameters and under `jit`."""

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        marked = extra | {"grad_fn": lambda point: _mark_p.bind(*point)}
        program, shapes = jax.make_jaxpr(
            lambda: inner.update(updates, state, params, **marked), return_shape=True
        )()
        outputs = _with_loop(program, [], with_fast_convolutions(extra["grad_fn"]), params)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _with_loop(program: Any, args: Arrays, gradient: Callable[..., Any], like: Arrays) -> Arrays:
    marked = [equation for equation in program.eqns if _marks_in(equation)]
    if all(equation.primitive is cond_p for equation in marked) and len(marked) <= 1:
        # The loop goes inside, where a step that skips all gradients never meets it.
        def branch(equation: core.JaxprEqn, inputs: Arrays) -> Arrays:
            bodies = equation.params["branches"]
            return lax.switch(
                inputs[0],
                [functools.partial(_with_loop, b, inputs[1:], gradient, like) for b in bodies],
            )

        return _evaluate(program, args, branch)

    count = _marks(program)

    @jax.jit
    def replay(stacked: Arrays) -> tuple[Arrays, list[Request]]:
        return _answered(program, args, [[x[i] for x in stacked] for i in range(count)])

    def take(number: jax.Array, stacked: Arrays) -> Arrays:
        requests = [lambda i=i: replay(stacked)[1][i] for i in range(count)]
        reached, point = lax.switch(number, requests)
        result = lax.cond(reached, gradient, lambda unused: unused, point)
        return [x.at[number].set(y) for x, y in zip(stacked, result, strict=True)]

    empty = [jnp.zeros((count, *x.shape), x.dtype) for x in like]
    return replay(lax.fori_loop(0, count, take, empty))[0]


def _answered(program: Any, args: Arrays, answers: Arrays) -> tuple[Arrays, list[Request]]:
    """The program's outputs if its marks return `answers`, and what each mark was asked."""
    requests: list[Request] = []

    def answer(equation: core.JaxprEqn, inputs: Arrays) -> Arrays:
        remaining = answers[len(requests) :]
        if equation.primitive is _mark_p:
            outputs, own = remaining[0], [(jnp.array(True), inputs)]
        elif equation.primitive is cond_p:
            outputs, own = _answered_cond(equation.params["branches"], inputs, remaining)
        else:
            outputs, own = _answered(equation.params["jaxpr"], inputs, remaining)
        requests.extend(own)
        return outputs

    return _evaluate(program, args, answer), requests


def _answered_cond(bodies: Arrays, inputs: Arrays, answers: Arrays) -> tuple[Arrays, list[Request]]:
    starts = [0, *itertools.accumulate(map(_marks, bodies))]

    def branch(number: int) -> tuple[Arrays, list[Request]]:
        outputs, own = _answered(bodies[number], inputs[1:], answers[starts[number] :])
        requests: list[Request] = [(False, [jnp.zeros_like(x) for x in answers[0]])] * starts[-1]
        requests[starts[number] : starts[number + 1]] = own
        return outputs, requests

    return lax.switch(inputs[0], [functools.partial(branch, n) for n in range(len(bodies))])


def _evaluate(program: Any, args: Arrays, marked: Callable[..., Arrays]) -> Arrays:
    """Runs a jaxpr, leaving the equations that hold a mark to `marked`."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs, primitive = [read(atom) for atom in equation.invars], equation.primitive
        if _marks_in(equation):
            outputs = marked(equation, inputs)
        else:
            outputs = primitive.bind(*inputs, **equation.params)
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _marks(program: Any) -> int:
    return sum(map(_marks_in, program.eqns))


def _marks_in(equation: core.JaxprEqn) -> int:
    nested = core.jaxprs_in_params(equation.params)
    return (equation.primitive is _mark_p) + sum(map(_marks, nested))
