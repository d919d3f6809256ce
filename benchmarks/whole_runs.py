"""The optimizers' speed in whole runs, beside the authors' C-Flat in PyTorch.

    python -m benchmarks.whole_runs --data cifar100 --pytorch

All take turns, seed by seed, and each ratio is taken within a turn. Our times include loading and
augmentation. PyTorch's are bare steps on one batch, which favours it.
"""

import argparse
import collections
import contextlib
import json
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.markdown import table
from benchmarks.speed.pytorch import pytorch_beside
from benchmarks.speed.workloads import Workload
from cflat_jax import experiment
from cflat_jax.backends.cpu import keep_scratch_memory

_RESNET = {"method": "replay", "backbone": "resnet32", "batch_size": 64, "memory": 64}
_VIT = {"method": "ease", "backbone": "facebook/dinov2-small", "image_size": 112, "batch_size": 8}
MODELS: dict[str, dict[str, Any]] = {
    "resnet": _RESNET | {"train_per_class": 128, "epochs": 25},
    "vit": _VIT | {"train_per_class": 40, "epochs": 10},
}
"""A task takes 100 steps or more. In a far shorter one, Turbo would hardly fill its caches."""
STREAM = {"max_classes": 4, "increment": 2, "test_per_class": 4, "progress": False}
AUTHORS = "the authors' C-Flat"
_PYTORCH_STEPS = 5


def _median(values: Iterable[float], digits: int = 2) -> str:
    middle, low, high = np.percentile(list(values), [50, 0, 100])
    return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def measured(name: str, args: argparse.Namespace) -> str:
    options = MODELS[name] | args.options
    speeds = collections.defaultdict(list)
    gradients = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        if args.pytorch:
            work = Workload(args.data, options)
            ask = stack.enter_context(pytorch_beside(args.pytorch, work, _PYTORCH_STEPS))
            request = "cflat " + ("channels-last" if name == "resnet" else "contiguous")
            ask(request)  # A warm-up.
        for seed in range(args.seeds):
            for label in args.optimizers:
                run = experiment.run(data=args.data, seed=seed, optimizer=label, **STREAM | options)
                speeds[label].append(run.images_per_second)
                gradients[label].append(run.grad_evals_per_step)
            if args.pytorch:
                speeds[AUTHORS].append(options["batch_size"] / ask(request))
                gradients[AUTHORS].append(4)

    rivals = [label for label in ("vanilla", AUTHORS) if label in speeds]
    rows = [[name, "Images/s", "Gradients a step", *(f"Speed ÷ {label}" for label in rivals)]]
    for label, own in speeds.items():
        ratios = (_median(np.divide(own, speeds[rival])) for rival in rivals)
        rows.append([label, _median(own, 1), _median(gradients[label]), *ratios])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", default="cifar100", help="As for cflat run.")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--options", type=json.loads, default={}, help='For all models: {"batch_size": 64}.')
    add("--optimizers", nargs="+", default=["vanilla", "turbo"])
    add("--seeds", type=int, default=3)
    add("--pytorch", nargs="?", const=sys.executable, help="A Python with torch and infty.")
    args = parser.parse_args()
    keep_scratch_memory()
    for name in args.models:
        print(measured(name, args), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
