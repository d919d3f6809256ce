"""What XLA reserves on each device for a step of Turbo with AdamW, with all weights trained.

    python -m benchmarks.split_weights --backbone vit-large

It only compiles, and on a CPU the devices are simulated.
"""

import argparse
import dataclasses

import jax
import numpy as np

from benchmarks.markdown import table
from benchmarks.speed.workloads import Workload
from cflat_jax.backends.base import reserved_bytes
from cflat_jax.training.chunk import train_chunk
from cflat_jax.training.optimizers import OptimizerSettings
from cflat_jax.training.step import start


def gibibytes(options: dict[str, object]) -> float:
    images = np.random.default_rng(0).integers(0, 256, (200, 32, 32, 3), np.uint8)
    work = Workload((images, np.arange(len(images)) % 10), options)
    turbo = OptimizerSettings.of(work.config.optimizer, 1, jax.random.key(0))
    problem = dataclasses.replace(work.problem, optimizer=turbo)
    with work.backend.active():
        # Simulated devices share one memory, which could not hold a whole carry for each.
        starting = start.lower(problem, work.params, work.stats).compile()
        carry = starting.out_info
        program = train_chunk.lower(problem, carry, next(work.chunks())).compile()
    return reserved_bytes(program) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backbone", default="vit-large")
    parser.add_argument("--devices", type=int, default=8, help="To simulate on a CPU.")
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    options: dict[str, object] = {
        "method": "finetune",
        "optimizer": "turbo",
        "base_optimizer": "adamw",
    }
    options |= {"backbone": args.backbone, "image_size": 224, "batch_size": args.batch_size}
    found = [gibibytes(options | {"split_weights": splits}) for splits in (False, True)]
    print(
        table([["GiB a device", "Copied", "Split"], [args.backbone, *(f"{x:.2f}" for x in found)]])
    )


if __name__ == "__main__":
    main()
