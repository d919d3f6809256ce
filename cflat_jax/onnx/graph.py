"""An ONNX graph as it grows, whose shapes may be multiples of the batch size."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx


@dataclasses.dataclass(eq=False)
class Value:
    type: Any
    """It has a `shape` and a `dtype`."""
    name: str | None = None
    """In the graph, once it is there."""
    array: Any = None
    """Set for a constant."""

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        """Few runtimes compute in half precision, so float32 takes its place."""
        is_half = self.type.dtype in (jnp.bfloat16, jnp.float16)
        return np.dtype(np.float32 if is_half else self.type.dtype)

    @property
    def onnx_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self.dtype)

    @property
    def has_fixed_shape(self) -> bool:
        return not any(map(jax.export.is_symbolic_dim, self.shape))


class Graph:
    def __init__(self, given: Value) -> None:
        self._given = given
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add(self, operation: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Returns the name of the result, or a list of several.

        An input is a name, a `Value`, or numbers. A list of whole numbers becomes int64.
        """
        given = [self._name(each) for each in inputs]
        names = [f"{operation}_{len(self._nodes)}_{number}" for number in range(outputs)]
        self._nodes.append(onnx.helper.make_node(operation, given, names, **attributes))
        return names[0] if outputs == 1 else names

    def sizes(self, shape: Sequence[Any]) -> Any:
        """Returns a shape as an input."""
        batch = self._given.shape[0]
        multiples = [size // batch if jax.export.is_symbolic_dim(size) else 0 for size in shape]
        if any(map(jax.export.is_symbolic_dim, multiples)):
            raise NotImplementedError
        rests = [int(size - times * batch) for size, times in zip(shape, multiples, strict=True)]
        if not any(multiples):
            return rests
        return self.add("Add", self.add("Mul", self._batch_size, multiples), rests)

    def reshaped(self, x: Any, shape: Sequence[Any]) -> str:
        return self.add("Reshape", x, self.sizes(shape))

    def transposed(self, x: Any, axes: Sequence[int]) -> Any:
        order = [int(axis) for axis in axes]
        if isinstance(x, Value) and x.array is not None:  # Quantisers need a bare constant.
            return np.asarray(x.array).astype(x.dtype).transpose(order)
        return x if order == sorted(order) else self.add("Transpose", x, perm=order)

    def finished(self, result: Value, name: str) -> onnx.GraphProto:
        self._nodes.append(onnx.helper.make_node("Identity", [self._name(result)], [name]))
        inputs, outputs = (
            [onnx.helper.make_tensor_value_info(label, end.onnx_type, ["batch", *end.shape[1:]])]
            for label, end in ((self._name(self._given), self._given), (name, result))
        )
        return onnx.helper.make_graph(self._nodes, "model", inputs, outputs, self._constants)

    @functools.cached_property
    def _batch_size(self) -> str:
        return self.add("Shape", self._given, end=1)

    def _name(self, x: Any) -> str:
        if isinstance(x, str):
            return x
        if isinstance(x, Value):
            x.name = x.name or self._name(np.asarray(x.array).astype(x.dtype))
            return x.name
        array = np.asarray(x, np.int64 if isinstance(x, list | tuple) else None)
        name = f"constant_{len(self._constants)}"
        self._constants.append(onnx.numpy_helper.from_array(array, name))
        return name
