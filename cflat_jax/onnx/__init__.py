"""Writes a JAX function of one batch as an ONNX model, through the `onnx` library.

It reads only JAX's public description of a function. jax2onnx patches JAX's internals instead, and
fails on jax 0.12.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core as jax_core
import numpy as np
import onnx

from cflat_jax.errors import ExperimentError
from cflat_jax.onnx.graph import Graph, Value
from cflat_jax.onnx.operations import RULES

_OPSET = 18
_IR_VERSION = 8
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""For each operation that only calls a function, the parameter that holds it."""


class _Step(NamedTuple):
    equation: Any
    inputs: list[Value]
    outputs: list[Value]


def to_onnx(function: Callable[[Any], Any], batch: jax.ShapeDtypeStruct) -> onnx.ModelProto:
    """The first axis of `batch` is symbolic. The model takes "inputs", and gives "scores"."""
    traced = jax.make_jaxpr(function)(batch)
    given = Value(batch, "inputs")
    steps: list[_Step] = []
    (result,) = _inlined(traced, [given], steps)
    graph = Graph(given)
    for step in _needed(steps, result):
        _translate(step, graph)
    return onnx.helper.make_model(
        graph.finished(result, "scores"),
        producer_name="cflat_jax",
        ir_version=_IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
    )


def _inlined(traced: Any, arguments: list[Value], steps: list[_Step]) -> list[Value]:
    """Adds the function's operations to `steps`, and returns its results."""
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, array in zip(jaxpr.constvars, traced.consts, strict=True):
        values[variable] = Value(variable.aval, array=array)

    def value_of(variable: Any) -> Value:
        is_literal = isinstance(variable, jax_core.Literal)
        return Value(variable.aval, array=variable.val) if is_literal else values[variable]

    for equation in jaxpr.eqns:
        inputs = [value_of(variable) for variable in equation.invars]
        if parameter := _CALLS.get(equation.primitive.name):
            outputs = _inlined(equation.params[parameter], inputs, steps)
        else:
            outputs = [Value(variable.aval) for variable in equation.outvars]
            steps.append(_Step(equation, inputs, outputs))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [value_of(variable) for variable in jaxpr.outvars]


def _needed(steps: list[_Step], result: Value) -> list[_Step]:
    wanted = {result}
    needed = []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            needed.append(step)
    return needed[::-1]


def _translate(step: _Step, graph: Graph) -> None:
    """What does not depend on the batch is computed now, and becomes a constant."""
    primitive = step.equation.primitive
    parameters = step.equation.params
    is_constant = all(value.array is not None for value in step.inputs)
    if is_constant and all(value.has_fixed_shape for value in step.outputs):
        arrays = [np.asarray(value.array, value.type.dtype) for value in step.inputs]
        results = jax.tree.leaves(primitive.bind(*arrays, **parameters))
        for value, array in zip(step.outputs, results, strict=True):
            value.array = array
        return
    try:
        names = RULES[primitive.name](graph, step.outputs[0], *step.inputs, **parameters)
    except (KeyError, NotImplementedError):
        raise ExperimentError(
            f"The model uses JAX's {primitive.name} in a way that cannot be written as ONNX. "
            "Choose --format jax."
        ) from None
    for value, name in zip(step.outputs, jax.tree.leaves(names), strict=True):
        value.name = name
