"""How much of the gradient, the sharpness term and the flatness term survives each precision?

Each is computed at the same float32 weights and batches, after a short training. A CPU has no TF32,
so there the operands of every product are rounded to it.

    python -m benchmarks.precision --data cifar100
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from benchmarks.markdown import row, table
from benchmarks.speed.workloads import VIT, Stepper, Workload
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.training.chunk import Chunk
from cflat_jax.training.step import Carry, Problem

RADII, TRAINING_STEPS, BATCHES = (0.05, 0.005), 20, 3
_SMALL_VIT = {"backbone": VIT, "image_size": 48, "batch_size": 8}
MODELS: dict[str, dict[str, Any]] = {
    "resnet32": {"method": "replay", "backbone": "resnet32", "batch_size": 32},
    "vit-adapters": _SMALL_VIT | {"method": "ease"},
    "vit-whole": _SMALL_VIT | {"method": "replay"},
}
ROUNDED = ("tf32", "bfloat16")
_COLUMNS = "Precision", "ρ", "g", "g_s − g", "g_f"
HEAD = table([["Cosine with float32's (length ÷ its length)", *_COLUMNS]])


def _round_to_tf32(operation: Any) -> Any:
    if operation.name in ("stablehlo.dot_general", "stablehlo.convolution"):
        with ir.InsertionPoint(operation), operation.location:
            for side in (0, 1):
                operation.operands[side] = stablehlo.reduce_precision(
                    operation.operands[side], 8, 10
                )
    return ir.WalkResult.ADVANCE


def terms(work: Workload, carry: Carry) -> Callable[[float], Iterator[list[Any]]]:
    """Returns a function from the radius to g, g_s − g and g_f, one batch at a time."""

    def gradient(params: Any, problem: Problem, chunk: Chunk) -> Any:
        return jax.grad(problem.loss_on(chunk.turn(chunk.start), carry.stats), has_aux=True)(
            params
        )[0]

    chunks = list(itertools.islice(work.chunks(), BATCHES))
    with work.backend.active():
        lowered = jax.jit(gradient).lower(carry.params, work.problem, chunks[0])
    if (work.backend.layers.precision, work.backend.devices.platform) == ("tf32", "cpu"):
        module: Any = lowered.compiler_ir()
        with module.context:
            module.operation.walk(_round_to_tf32)
    program, difference = work.backend.compile(lowered), jax.jit(optax.tree.sub)

    def of_batch(chunk: Chunk, rho: float) -> list[Any]:
        plain = program(origin := carry.params, work.problem, chunk)
        sharp = difference(program(_moved(origin, plain, rho), work.problem, chunk), plain)
        at_proxy = program(proxy := _moved(origin, sharp, rho), work.problem, chunk)
        flat = difference(program(_moved(proxy, at_proxy, rho), work.problem, chunk), at_proxy)
        return [plain, sharp, flat]

    return lambda rho: (of_batch(chunk, rho) for chunk in chunks)


@jax.jit
def _moved(point: Any, direction: Any, rho: float) -> Any:
    return optax.tree.add_scale(point, rho / optax.tree.norm(direction), direction)


@jax.jit
def _cosine_and_length(exact: Any, rounded: Any) -> tuple[Any, Any]:
    lengths = optax.tree.norm(exact), optax.tree.norm(rounded)
    product = optax.tree.sum(optax.tree.mul(exact, rounded))
    return product / lengths[0] / lengths[1], lengths[1] / lengths[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="cifar100")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--options", type=json.loads, default={}, help="For all models, as JSON.")
    parser.add_argument("--rows-only", action="store_true")
    args = parser.parse_args()
    keep_scratch_memory()
    jax.config.update("jax_default_device", jax.devices()[0])
    if not args.rows_only:
        print(HEAD)
    for name in args.models:
        options = MODELS[name] | args.options | {"precision": "float32"}
        with (work := Workload(args.data, options)).backend.active():
            (stepper := Stepper(work, "vanilla")).train(work, TRAINING_STEPS)
        exact = terms(work, stepper.carry)
        for precision in ROUNDED:
            rounded = terms(Workload(args.data, options | {"precision": precision}), stepper.carry)
            for rho in RADII:
                pairs = zip(exact(rho), rounded(rho), strict=True)
                means = np.mean([list(map(_cosine_and_length, *pair)) for pair in pairs], 0)
                cells = (f"{cosine:.3f} ({length:.2f})" for cosine, length in means)
                print(row([name, precision, rho, *cells]), flush=True)


if __name__ == "__main__":
    main()
