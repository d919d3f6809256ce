"""Compiles the training step for an H100, and counts what each kind of step would launch.

It needs no card, and runs nothing on one, so these are counts and not times. A small kernel takes
microseconds whatever it does, so their number bounds the speed of a small model. The host waits at
each conditional.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import optax

from benchmarks import step_cost
from benchmarks.kernels.card import absent_cards, described
from benchmarks.kernels.counting import Launches, Program
from benchmarks.kernels.programs import Programs, Setting
from benchmarks.markdown import row, table
from cflat_jax.backends import Devices
from cflat_jax.backends.base import reserved_bytes
from cflat_jax.training.optimizers import OPTIMIZERS

EXPERIMENTS: dict[str, dict[str, Any]] = {
    "resnet8": {"method": "replay", "backbone": "resnet8", "batch_size": 128},
    "resnet32": {"method": "replay", "backbone": "resnet32", "batch_size": 128},
    "vit-adapters": {"method": "ease", "backbone": "vit-base", "image_size": 224, "batch_size": 48},
}
OWN_LOOP = "own-loop"
"""Twelve dense layers with LayerNorm, under AdamW, through `cflat_jax.value_and_grad`."""
_HEAD = ["Model", "Step", "Kernels", "÷ plain", "Conditionals", "Copies", "Exchanges", "MiB"]


def _experiment(name: str, optimizer: str, share: float, cards: Devices) -> jax.stages.Lowered:
    options = EXPERIMENTS[name] | {"optimizer": optimizer, "share": share, "increment": 50}
    programs = Programs.of(options, classes=50)
    return programs.lowered("step", Setting("H100", cards.count, "pytorch"))


def _own_loop(optimizer: str, share: float, cards: Devices) -> jax.stages.Lowered:
    layers: list[Any] = [
        part for _ in range(12) for part in (nn.Dense(256), nn.LayerNorm(use_bias=False), nn.tanh)
    ]
    work = step_cost.Workload(nn.Sequential(layers), (128, 256), optax.adamw(1e-3))
    flat = None if optimizer == "vanilla" else OPTIMIZERS[optimizer]()
    carry = described(jax.eval_shape(lambda: work.start(flat)), cards)
    return work.step(flat, share).lower(carry, described(work.batch(0), cards, 0))


def _kinds(ways: list[Launches], plain: Launches) -> dict[str, Launches]:
    """Names the cheapest way, and the dearest for each number of gradients."""
    ways = sorted(ways, key=lambda way: way["kernels"])
    by_gradients = {round(way["products"] / plain["products"]): way for way in ways}
    kinds = {f"{count} gradient{'s' * (count > 1)}": way for count, way in by_gradients.items()}
    return kinds if len(ways) == 1 else {"idle": ways[0]} | dict(sorted(kinds.items()))


def _rows(name: str, args: argparse.Namespace, cards: Devices) -> Iterator[list[Any]]:
    plain = None
    for optimizer in ("vanilla", *args.optimizers):
        share = 1 if optimizer == "vanilla" else args.share
        if name == OWN_LOOP:
            lowered = _own_loop(optimizer, share, cards)
        else:
            lowered = _experiment(name, optimizer, share, cards)
        began = time.perf_counter()
        compiled = lowered.compile()
        seconds = time.perf_counter() - began
        text = compiled.as_text() or ""
        if args.programs:
            (args.programs / f"{name}-{optimizer}.hlo").write_text(text, "utf-8")
        ways = Program(text).ways(inside_loop=name != OWN_LOOP)
        plain = plain or ways[0]
        for kind, way in _kinds(ways, plain).items():
            yield [
                name,
                f"{optimizer}, {kind}",
                way["kernels"],
                f"{way['kernels'] / plain['kernels']:.2f}",
                *(way[count] for count in ("conditionals", "copies", "exchanges")),
                reserved_bytes(compiled) >> 20,
                f"{seconds:.0f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    models = [*EXPERIMENTS, OWN_LOOP]
    add("--models", nargs="+", choices=models, default=models)
    add("--optimizers", nargs="+", choices=("turbo", "steady", "cflat", "sam"), default=["turbo"])
    add("--share", type=float, default=1, help="Then the gradients named are passes of any size.")
    add("--cards", type=int, default=1, help="The batch is shared out among them.")
    add("--programs", type=Path, help="A folder for the compiled programs, as text.")
    args = parser.parse_args()
    cards = absent_cards(args.cards)
    if args.programs:
        args.programs.mkdir(parents=True, exist_ok=True)
    print(f"jax {jax.__version__}, compiled for {args.cards} × H100\n")
    print(table([[*_HEAD, "Compilation, s"]]))
    for name in args.models:
        for cells in _rows(name, args, cards):
            print(row(cells), flush=True)


main()
