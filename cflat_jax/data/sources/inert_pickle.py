"""Reads a pickle of plain values and byte arrays, without importing or calling what it names."""

import io
import pickle
import pickletools
from typing import Any, ClassVar

import numpy as np


class _Record:
    """Stands in for NumPy's constructors, and only keeps what they would be given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    _STAND_INS: ClassVar = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, _: text.encode("latin-1")
        if module.split(".")[0] == "numpy" and name in self._STAND_INS:
            return type(name, (_Record,), {})  # Anew, since a pickle can alter what it is given.
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def load_dictionary(content: bytes) -> dict[str, Any]:
    """Raises ValueError for anything else."""
    try:
        # Unlike the unpickler, this reserves no memory for a length before it has seen the bytes.
        for count, (operation, argument, _) in enumerate(pickletools.genops(content)):
            if operation.name.endswith("PUT") and int(argument or 0) > count + 1:
                raise ValueError("it numbers more objects than it holds")
        items = _Unpickler(io.BytesIO(content), encoding="bytes").load().items()
        return {k.decode() if isinstance(k, bytes) else k: _plain(v) for k, v in items}
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(str(error) or type(error).__name__) from None


def _plain(value: Any) -> Any:
    if not isinstance(value, _Record):
        return value
    if value.state:
        _, shape, dtype, is_fortran, buffer = value.state
    else:  # Protocol 5.
        buffer, dtype, shape, order = value.arguments
        is_fortran = order == "F"
    kind = np.dtype(dtype.arguments[0])
    if kind.kind not in "iu":
        raise ValueError(f"it holds an array of {kind}")
    return np.frombuffer(buffer, kind).reshape(shape, order="F" if is_fortran else "C")
