"""What do the optimizers cost in a user's own loop, where passes over the weights matter?

    python -m benchmarks.step_cost

Memory is what XLA reserves for a step with AdamW and donated buffers, in copies of the parameters.
Time is that of ResNet-18 at batch 10, over its gradients times the plain step's.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cflat_jax
from benchmarks.markdown import table
from cflat_jax.backends import Devices, choose_backend
from cflat_jax.backends.base import reserved_bytes
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.models.resnet import RESNETS
from cflat_jax.models.vit import VITS

PLAIN = "The base optimizer"
Choices = dict[str, tuple[Any, float]]
OPTIMIZERS: Choices = {
    PLAIN: (None, 1),
    "SAM on a quarter": (cflat_jax.sam(), 0.25),
    "SAM": (cflat_jax.sam(), 1),
    "C-Flat on a quarter": (cflat_jax.cflat(), 0.25),
    "C-Flat": (cflat_jax.cflat(), 1),
    "Turbo": (cflat_jax.cflat_turbo(), 1),
    "steady": (cflat_jax.steady(), 1),
}
"""Each with its share of the batch."""
_CLASSES = 10


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: tuple[int, ...]
    base: optax.GradientTransformation

    def init(self) -> Any:
        return self.model.init(jax.random.key(0), jnp.zeros(self.inputs))["params"]

    def batch(self, seed: int) -> tuple[np.ndarray, ...]:
        """Its weight varies from batch to batch, so that Turbo's triggers fire now and then."""
        rng, size = np.random.default_rng(seed), self.inputs[0]
        weights = np.full(size, rng.lognormal(0, 0.3), np.float32)
        return (
            rng.standard_normal(self.inputs, np.float32),
            rng.integers(_CLASSES, size=size),
            weights,
        )

    def loss(self, params: Any, batch: Any) -> jax.Array:
        images, labels, weights = batch
        # Given no statistics, BatchNorm makes its own anew, which this loop has no use for.
        features, _ = self.model.apply({"params": params}, images, mutable=True)
        return jnp.mean(weights * optax.softmax_cross_entropy_with_integer_labels(features, labels))

    def start(self, flat: Any) -> tuple[Any, Any, Any]:
        params = self.init()
        return params, flat and flat.init(params), self.base.init(params)

    def step(self, flat: Any, share: float) -> Any:
        def step(carry: Any, batch: Any) -> Any:
            params, flat_state, state = carry
            if flat is None:
                grads = jax.grad(self.loss)(params, batch)
            else:
                loss_and_grad = cflat_jax.value_and_grad(flat, self.loss, share=share)
                _, grads, flat_state = loss_and_grad(flat_state, params, batch)
            updates, state = self.base.update(grads, state, params)
            return optax.apply_updates(params, updates), flat_state, state

        return jax.jit(step, donate_argnums=0)


class Training(nn.Module):
    backbone: nn.Module

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.backbone(images, train=True)


def memory_table(optimizers: Choices) -> str:
    layers: list[Any] = [part for _ in range(20) for part in (nn.Dense(1024), nn.tanh)]
    workloads = {
        "20 dense layers, batch 16": Workload(nn.Sequential(layers), (16, 1024), optax.adamw(1e-3)),
        "ViT-S at 64 px, batch 8": Workload(VITS["vit-small"], (8, 64, 64, 3), optax.adamw(1e-3)),
    }

    def copies(work: Workload, flat: Any, share: float) -> str:
        carry = jax.eval_shape(functools.partial(work.start, flat))
        program = work.step(flat, share).lower(carry, work.batch(0)).compile()
        return f"{reserved_bytes(program) / (4 * optax.tree.size(carry[0])):.2f}"

    rows = [
        [name, *(copies(work, *choice) for work in workloads.values())]
        for name, choice in optimizers.items()
    ]
    return table([["Copies of the parameters", *workloads], *rows])


def stepper(work: Workload, flat: Any, share: float) -> Callable[[int], tuple[float, int]]:
    """Returns a function that takes the next step, and gives its seconds and its gradients."""
    carry = jax.jit(functools.partial(work.start, flat))()
    lowered = work.step(flat, share).lower(carry, work.batch(0))
    program = choose_backend(Devices()).compile(lowered)

    def gradients_so_far() -> int:
        return int(carry[1].grad_evals)

    def advance(number: int) -> tuple[float, int]:
        nonlocal carry
        batch = jax.block_until_ready(jax.device_put(work.batch(number)))
        before = gradients_so_far() if flat else 0
        began = time.perf_counter()
        carry = jax.block_until_ready(program(carry, batch))
        return time.perf_counter() - began, gradients_so_far() - before if flat else 1

    return advance


def time_table(optimizers: Choices, batch_size: int, steps: int) -> str:
    resnet = RESNETS["resnet18"].clone(stem="imagenet", layers=choose_backend(Devices()).layers)
    work = Workload(Training(resnet), (batch_size, 64, 64, 3), optax.sgd(0.01, momentum=0.9))
    steppers = {name: stepper(work, *choice) for name, choice in optimizers.items()}
    taken: dict[str, list[tuple[float, int]]] = {name: [] for name in steppers}
    for number in range(steps + 1):  # In turns, so that a drift in the machine meets all alike.
        for name, advance in steppers.items():
            taken[name].append(advance(number))

    seconds = {name: statistics.mean(s for s, _ in own[1:]) for name, own in taken.items()}
    rows = []
    for name, own in taken.items():
        gradients = statistics.mean(count for _, count in own[1:])
        ratio = seconds[name] / (gradients * seconds[PLAIN])
        rows.append([name, f"{gradients:.2f}", f"{batch_size / seconds[name]:.1f}", f"{ratio:.2f}"])
    head = [f"Batch {batch_size}", "Gradients a step", "Images/s", "Time ÷ (gradients × plain)"]
    return table([head, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=("memory", "time"))
    parser.add_argument("--batch-size", type=int, default=10)
    parser.add_argument("--steps", type=int, default=90, help="a multiple of steady's 9 is fairest")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    args = parser.parse_args()
    optimizers = {name: OPTIMIZERS[name] for name in (PLAIN, *args.optimizers)}
    keep_scratch_memory()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    if args.only != "time":
        print(memory_table(optimizers), end="\n\n", flush=True)
    if args.only != "memory":
        print(time_table(optimizers, args.batch_size, args.steps))


if __name__ == "__main__":
    main()
