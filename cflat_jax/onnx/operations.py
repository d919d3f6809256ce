"""ONNX's form of each JAX operation that a network needs in order to predict.

A rule takes the graph, its first result, the operation's inputs, and its parameters by name.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode
from onnx import TensorProto

from cflat_jax.onnx.graph import Graph, Value

_ELEMENTWISE = {
    **{
        name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "abs", "max", "min")
    },
    **{
        name: name.capitalize()
        for name in ("exp", "log", "pow", "sqrt", "tanh", "erf", "and", "or")
    },
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"logistic": "Sigmoid", "copy": "Identity", "stop_gradient": "Identity"},
}


def _elementwise(operation: str, graph: Graph, out: Value, *inputs: Value, **_: Any) -> str:
    return graph.add(operation, *inputs)


def _power(graph: Graph, out: Value, x: Value, y: float, **_: Any) -> str:
    return graph.add("Pow", x, out.dtype.type(y))


def _rsqrt(graph: Graph, out: Value, x: Value, **_: Any) -> str:
    return graph.add("Reciprocal", graph.add("Sqrt", x))


def _erfc(graph: Graph, out: Value, x: Value, **_: Any) -> str:
    return graph.add("Sub", out.dtype.type(1), graph.add("Erf", x))


def _cast(graph: Graph, out: Value, x: Value, **_: Any) -> str:
    return graph.add("Cast", x, to=out.onnx_type)


def _select(graph: Graph, out: Value, which: Value, *cases: Value) -> str:
    if which.dtype != bool:
        raise NotImplementedError
    if out.dtype == bool:  # ONNX Runtime has no Where for these.
        if_not = graph.add("And", graph.add("Not", which), cases[0])
        return graph.add("Or", graph.add("And", which, cases[1]), if_not)
    return graph.add("Where", which, cases[1], cases[0])


def _reduce(operation: str, graph: Graph, out: Value, x: Value, axes: Any, **_: Any) -> str:
    return graph.add(operation, x, list(axes), keepdims=0, noop_with_empty_axes=1)


def _reshape(graph: Graph, out: Value, x: Value, dimensions: Any = None, **_: Any) -> str:
    return graph.reshaped(x if dimensions is None else graph.transposed(x, dimensions), out.shape)


def _squeeze(graph: Graph, out: Value, x: Value, **_: Any) -> str:
    return graph.reshaped(x, out.shape)


def _transpose(graph: Graph, out: Value, x: Value, permutation: Any) -> str:
    return graph.add("Transpose", x, perm=[int(axis) for axis in permutation])


def _broadcast(graph: Graph, out: Value, x: Value, broadcast_dimensions: Any, **_: Any) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(len(out.shape)))
    reshaped = graph.reshaped(x, shape)
    return reshaped if shape == out.shape else graph.add("Expand", reshaped, graph.sizes(out.shape))


def _concatenate(graph: Graph, out: Value, *parts: Value, dimension: int) -> str:
    return graph.add("Concat", *parts, axis=dimension)


def _stack(graph: Graph, out: Value, *parts: Value, axis: int) -> str:
    return graph.add("Concat", *(graph.add("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def _unstack(graph: Graph, out: Value, x: Value, axis: int) -> list[str]:
    return [graph.add("Gather", x, np.int64(at), axis=axis) for at in range(x.shape[axis])]


def _slice(
    graph: Graph, out: Value, x: Value, start_indices: Any, limit_indices: Any, strides: Any
) -> str:
    axes = list(range(len(x.shape)))
    bounds = map(graph.sizes, (start_indices, limit_indices))
    return graph.add("Slice", x, *bounds, axes, list(strides or [1] * len(axes)))


def _pad(graph: Graph, out: Value, x: Value, filling: Value, padding_config: Any) -> str:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise NotImplementedError
    padded = graph.add("Pad", x, [max(size, 0) for size in (*before, *after)], filling)
    if min(*before, *after) >= 0:
        return padded
    starts = [max(-size, 0) for size in before]
    stops = [start + size for start, size in zip(starts, out.shape, strict=True)]
    return graph.add("Slice", padded, starts, graph.sizes(stops))


def _top_k(graph: Graph, out: Value, x: Value, k: int, axis: int = -1, **_: Any) -> list[str]:
    values, indices = graph.add("TopK", x, [k], axis=axis, outputs=2)
    return [values, graph.add("Cast", indices, to=TensorProto.INT32)]


def _gather(
    graph: Graph,
    out: Value,
    x: Value,
    indices: Value,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    **_: Any,
) -> str:
    """Handles one block at fixed indices; or single elements of some axes, and all of the rest."""
    indexed = list(dimension_numbers.start_index_map)
    whole = [axis for axis in range(len(x.shape)) if axis not in indexed]
    if dimension_numbers.operand_batching_dims or any(slice_sizes[a] != x.shape[a] for a in whole):
        raise NotImplementedError
    is_clipped = mode == GatherScatterMode.CLIP
    lasts = [x.shape[axis] - slice_sizes[axis] for axis in indexed]
    if len(indices.shape) == 1 and indices.array is not None:
        starts = np.asarray(indices.array).tolist()
        if is_clipped:
            starts = [min(max(start, 0), last) for start, last in zip(starts, lasts, strict=True)]
        stops = [start + slice_sizes[axis] for start, axis in zip(starts, indexed, strict=True)]
        return graph.reshaped(graph.add("Slice", x, starts, graph.sizes(stops), indexed), out.shape)
    if any(slice_sizes[axis] != 1 for axis in indexed):
        raise NotImplementedError

    places = graph.add("Cast", indices, to=TensorProto.INT64)
    if is_clipped:
        places = graph.add("Min", graph.add("Max", places, [0]), graph.sizes(lasts))
    gathered = graph.add("GatherND", graph.transposed(x, indexed + whole), places)
    # That has the indices' axes, then the whole ones. JAX says where in the result each goes.
    kept = [a for a in range(len(x.shape)) if a not in dimension_numbers.collapsed_slice_dims]
    position_of = dict(zip(kept, dimension_numbers.offset_dims, strict=True))
    positions = [at for at in range(len(out.shape)) if at not in dimension_numbers.offset_dims]
    positions += [position_of[axis] for axis in whole]
    return graph.reshaped(graph.transposed(gathered, np.argsort(positions).tolist()), out.shape)


def _product(graph: Graph, out: Value, a: Value, b: Value, dimension_numbers: Any, **_: Any) -> str:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    if len(b.shape) == 2 and not a_batch and [*a_summed, *b_summed] == [len(a.shape) - 1, 0]:
        return graph.add("MatMul", a, b)
    left = list(string.ascii_lowercase[: len(a.shape)])
    right = list(string.ascii_lowercase[len(a.shape) :][: len(b.shape)])
    for of_a, of_b in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        right[of_b] = left[of_a]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    result = [left[axis] for axis in a_batch] + free
    return graph.add(
        "Einsum", a, b, equation="{},{}->{}".format(*map("".join, (left, right, result)))
    )


def _pads(padding: Sequence[Sequence[int]]) -> list[int]:
    if np.min(padding) < 0:
        raise NotImplementedError
    return [int(pair[side]) for side in (0, 1) for pair in padding]


def _convolution(graph: Graph, out: Value, x: Value, kernel: Value, **parameters: Any) -> str:
    if set(parameters["lhs_dilation"]) != {1} or parameters["batch_group_count"] != 1:
        raise NotImplementedError
    of_input, of_kernel, of_output = parameters["dimension_numbers"]
    convolved = graph.add(
        "Conv",
        graph.transposed(x, of_input),
        graph.transposed(kernel, of_kernel),
        strides=list(parameters["window_strides"]),
        dilations=list(parameters["rhs_dilation"]),
        pads=_pads(parameters["padding"]),
        group=parameters["feature_group_count"],
    )
    return graph.transposed(convolved, np.argsort(of_output).tolist())


def _pool(operation: str, graph: Graph, x: Value, parameters: dict[str, Any], **more: Any) -> str:
    """Of images whose channels come last."""
    window = parameters["window_dimensions"]
    dilations = {*parameters["base_dilation"], *parameters["window_dilation"]}
    if len(window) != 4 or {window[0], window[3]} != {1} or dilations != {1}:
        raise NotImplementedError
    pooled = graph.add(
        operation,
        graph.transposed(x, (0, 3, 1, 2)),
        kernel_shape=list(window[1:3]),
        strides=list(parameters["window_strides"][1:3]),
        pads=_pads(parameters["padding"][1:3]),
        **more,
    )
    return graph.transposed(pooled, (0, 2, 3, 1))


def _window_max(graph: Graph, out: Value, x: Value, **parameters: Any) -> str:
    return _pool("MaxPool", graph, x, parameters)


def _window_sum(graph: Graph, out: Value, x: Value, **parameters: Any) -> str:
    means = _pool("AveragePool", graph, x, parameters, count_include_pad=1)
    return graph.add("Mul", means, out.dtype.type(np.prod(parameters["window_dimensions"])))


RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_elementwise, ours) for name, ours in _ELEMENTWISE.items()},
    "square": functools.partial(_power, y=2),
    "integer_pow": _power,
    "rsqrt": _rsqrt,
    "erfc": _erfc,
    "convert_element_type": _cast,
    "select_n": _select,
    "reduce_sum": functools.partial(_reduce, "ReduceSum"),
    "reduce_max": functools.partial(_reduce, "ReduceMax"),
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "stack": _stack,
    "unstack": _unstack,
    "slice": _slice,
    "pad": _pad,
    "top_k": _top_k,
    "gather": _gather,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _window_max,
    "reduce_window_sum": _window_sum,
}
