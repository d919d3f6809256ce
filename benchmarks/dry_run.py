"""Sets what a dry run expects beside what the run then takes. Each has a process of its own."""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import jax

from benchmarks.markdown import row, table
from cflat_jax import experiment
from cflat_jax.backends.cpu import keep_scratch_memory

_VIT = {"backbone": "facebook/dinov2-small", "max_classes": 10, "increment": 2}
RUNS: dict[str, dict[str, Any]] = {
    "iCaRL on ResNet-8, with Turbo": {
        **{"method": "icarl", "backbone": "resnet8", "optimizer": "turbo"},
        **{"max_classes": 10, "increment": 2, "epochs": 10},
    },
    "DER on ResNet-8, with SAM": {
        **{"method": "der", "backbone": "resnet8", "optimizer": "sam"},
        **{"max_classes": 6, "increment": 2, "epochs": 6},
    },
    "EASE on DINOv2-small, with C-Flat": {
        **{"method": "ease", "optimizer": "cflat", "image_size": 56, "batch_size": 8},
        **{"train_per_class": 40, "test_per_class": 40, "epochs": 2, **_VIT},
    },
    "FeCAM on DINOv2-small": {"method": "fecam", "train_per_class": 60, **_VIT},
}


def _figures(options: dict[str, Any], is_dry: bool) -> tuple[float, int, int]:
    """Returns the seconds, and the bytes of memory and of disk."""
    keep_scratch_memory()
    jax.config.update("jax_enable_compilation_cache", False)
    if is_dry:
        planned = experiment.run(dry_run=True, progress=False, **options)
        return planned.seconds, planned.memory_bytes, planned.disk_bytes
    with tempfile.TemporaryDirectory() as out:
        results = experiment.run(out=out, progress=False, **options)
        disk = sum(file.stat().st_size for file in Path(out).rglob("*") if file.is_file())
    return results.wall_seconds or 0, results.peak_device_bytes or 0, disk


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dry_run", description=__doc__)
    parser.add_argument("--data", default="cifar100")
    args = parser.parse_args()
    print(table([["Expected, and real", "Seconds", "Memory, MiB", "Disk, MiB"]]))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for name, options in RUNS.items():
            both = fresh.map(_figures, [options | {"data": args.data}] * 2, (True, False))
            seconds, *sizes = zip(*both, strict=True)
            cells = [f"{dry / 2**20:,.1f} and {real / 2**20:,.1f}" for dry, real in sizes]
            print(row([name, "{:.0f} and {:.0f}".format(*seconds), *cells]), flush=True)


if __name__ == "__main__":
    main()
