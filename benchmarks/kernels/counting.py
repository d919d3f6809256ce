"""Counts what a compiled program launches, on each way through its conditionals."""

import collections
import itertools
import re
from typing import NamedTuple, TypeAlias

Launches: TypeAlias = collections.Counter[str]
"""`kernels`, `conditionals`, BatchNorm's `norm_exchanges`, and other `exchanges`. Among the
kernels, `copies` and `products` too."""

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_OPERATION = re.compile(r" ([a-z][a-z0-9-]*)\(")
_CALLED = re.compile(r"(?:body|calls|to_apply)=%([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{.*?\}|true_computation=\S+ \S+")
_NAME = re.compile(r"%([\w.-]+)")
_EXCHANGE = re.compile("all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute")
_PRODUCT = re.compile(r'op_name="[^"]*(dot_general|conv_general_dilated|convolution)"')
_PRECISION = re.compile(r'operand_precision(?:=\{|":\[")(\w+)')
_BATCH_NORM = re.compile(r'op_name="[^"]*ResNet[^"]*norm')
_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "partition-id"}


class _Instruction(NamedTuple):
    operation: str
    text: str


class Program:
    """The scheduled HLO of `Compiled.as_text()`."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[_Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            lines = body.splitlines()
            self._computations[name] = [_Instruction(_operation(line), line) for line in lines]
            if is_entry:
                self._entry = name

    def ways(self, inside_loop: bool = False) -> list[Launches]:
        """Returns one count for each way. `inside_loop` takes the body of the outermost loop."""
        if not inside_loop:
            return self._ways(self._entry)
        loops = [one for one in self._computations[self._entry] if one.operation == "while"]
        bodies = [self._ways(_called(loop)) for loop in loops]
        return max(bodies, key=lambda ways: ways[0]["kernels"])

    def precisions(self) -> set[tuple[str, str]]:
        """Returns each precision that a `convolution` or a `product` of matrices has."""
        found = set()
        for operation, text in itertools.chain(*self._computations.values()):
            is_convolution = "__cudnn$conv" in text
            if is_convolution or operation == "dot" or "__cublas" in text:
                named = _PRECISION.search(text)
                precision = named[1].lower() if named else "default"
                found.add(("convolution" if is_convolution else "product", precision))
        return found

    def _ways(self, computation: str) -> list[Launches]:
        ways: list[Launches] = [collections.Counter()]
        for instruction in self._computations[computation]:
            ways = [way + more for more in self._of(instruction) for way in ways]
        return ways

    def _of(self, instruction: _Instruction) -> list[Launches]:
        operation, text = instruction
        if operation in _BOOKKEEPING or operation.endswith("-done"):
            return [collections.Counter()]
        if operation == "conditional":
            names = _NAME.findall(_BRANCHES.findall(text)[0])
            asking = collections.Counter(conditionals=1)
            return [asking + way for name in names for way in self._ways(name)]
        if operation in ("call", "while", "async-start"):
            return self._ways(_called(instruction))
        if _EXCHANGE.match(operation):
            is_of_norm = _BATCH_NORM.search(text) and "conv_general_dilated" not in text
            return [collections.Counter(["norm_exchanges" if is_of_norm else "exchanges"])]
        is_product = operation == "custom-call" or "gemm" in text
        return [
            collections.Counter(
                kernels=1,
                copies=int(self._is_copy(instruction)),
                products=int(is_product and bool(_PRODUCT.search(text))),
            )
        ]

    def _is_copy(self, instruction: _Instruction) -> bool:
        if instruction.operation != "fusion":
            return instruction.operation == "copy"
        fused = {inner.operation for inner in self._computations[_called(instruction)]}
        return fused - _BOOKKEEPING == {"copy"}


def _operation(line: str) -> str:
    return _OPERATION.findall(line)[0]


def _called(instruction: _Instruction) -> str:
    return _CALLED.findall(instruction.text)[0]
