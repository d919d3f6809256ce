"""Takes methods through two short tasks with Turbo, on the default devices and on the CPU.

    python -m benchmarks.agreement icarl ease

Exit status 1 means that they disagree.
"""

import argparse
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.markdown import row, table
from cflat_jax.experiment import run
from cflat_jax.methods import METHODS
from cflat_jax.methods.core.abilities import Trains, its
from cflat_jax.models import backbones

OPTIONS: dict[str, Any] = {"max_classes": 4, "increment": 2}
OPTIONS |= {"train_per_class": 32, "test_per_class": 25}
OPTIONS |= {"epochs": 2, "batch_size": 16, "image_size": 16, "projection_size": 100, "k": 2}
# Without the trigger, rounding cannot send the two down different branches. They share a feed,
# since the feeds' resizing differs by enough to exceed the tolerances in so short a run.
OPTIONS |= {"trigger": None, "beta": 0.8, "feed": "device", "progress": False}
LOSS_TOLERANCE, ACCURACY_TOLERANCE = 0.01, 2.0
HEAD = table([["Method", "Avg here", "Avg on the CPU", "Largest change in a loss", "Verdict"]])


def compared(method: str, data: str) -> tuple[list[str], bool]:
    cpu, draw = jax.devices("cpu")[0], backbones.initial_variables
    backbone = "vit-micro" if its(METHODS[method], Trains).wants_pretrained else "resnet8"
    options: Any = OPTIONS | {"data": data, "method": method, "backbone": backbone, "lr": 0.01}

    def drawn_on_the_cpu(module: Any, key: jax.Array, shape: Any) -> Any:
        """XLA's generator differs by platform."""
        return jax.device_put(jax.device_get(draw(module, jax.device_put(key, cpu), shape)))

    with mock.patch.object(backbones, "initial_variables", drawn_on_the_cpu):
        ours = run(**options)
        with jax.default_device(cpu):
            cpus = run(**options)
    change = np.max(np.abs(np.divide(ours.final_loss, cpus.final_loss) - 1), initial=0)
    agrees = bool(change <= LOSS_TOLERANCE) and abs(ours.avg - cpus.avg) <= ACCURACY_TOLERANCE
    verdict = "agrees" if agrees else "**differs**"
    return [method, f"{ours.avg:.2f}", f"{cpus.avg:.2f}", f"{change:.3%}", verdict], agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="+", choices=METHODS)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--rows-only", action="store_true")
    args, verdicts = parser.parse_args(), []
    if not args.rows_only:
        print(HEAD)
    for method in args.methods:
        cells, agrees = compared(method, args.data)
        print(row(cells), flush=True)
        verdicts.append(agrees)
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()
