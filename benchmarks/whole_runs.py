"""The optimizers' speed in whole runs, from the folders of `cflat compare`, which it fills first.

    python -m benchmarks.whole_runs --data cifar100 --out OUT

The optimizers take turns, seed by seed. Further flags go to `cflat compare`.
"""

import argparse
from collections.abc import Iterable

import numpy as np

from benchmarks.markdown import table
from cflat_jax import cli
from cflat_jax.experiment import Comparison

FLAGS = (
    "--method icarl --backbone resnet8 --batch-size 32 --epochs 6 --max-classes 20 --increment 5 "
    "--train-per-class 50 --memory 200 --seeds 3 --resume"
)


def _median(values: Iterable[float], digits: int = 2) -> str:
    middle, low, high = np.percentile(list(values), [50, 0, 100])
    return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def summary(comparison: Comparison) -> str:
    plain = np.array([run.images_per_second for run in comparison.runs["vanilla"]])
    rows = []
    for name, runs in comparison.runs.items():
        speed = np.array([run.images_per_second for run in runs])
        gradients = np.array([run.grad_evals_per_step for run in runs])
        cells = _median(speed, 0), _median(gradients), _median(plain / speed / gradients)
        rows.append([name, *cells])
    head = [
        "Median (range) over seeds",
        "Images/s",
        "Gradients a step",
        "Time ÷ (gradients × plain)",
    ]
    return table([head, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--out", required=True)
    args, flags = parser.parse_known_args()
    if status := cli.main(["compare", *FLAGS.split(), "--out", args.out, *flags]):
        raise SystemExit(status)
    print(summary(Comparison.load(args.out)))


if __name__ == "__main__":
    main()
