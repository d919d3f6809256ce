"""Turbo's speed in whole runs of iCaRL, from the folders of `cflat compare`, which it fills first.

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
    runs = comparison.runs
    speed = {name: np.array([r.images_per_second for r in own]) for name, own in runs.items()}
    gradients = np.array([run.grad_evals_per_step for run in runs["turbo"]])
    rows = {f"Images/s, {name}": _median(own, 0) for name, own in speed.items()}
    rows["Turbo's gradients a step"] = _median(gradients)
    rows["Turbo's time ÷ (its gradients × vanilla's)"] = _median(
        speed["vanilla"] / speed["turbo"] / gradients
    )
    for name in (name for name in runs if name != "turbo"):
        rows[f"Turbo's speed ÷ {name}'s"] = _median(speed["turbo"] / speed[name])
    return table([["", "Median (range) over seeds"], *rows.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--out", required=True)
    args, flags = parser.parse_known_args()
    if status := cli.main(["compare", *FLAGS.split(), "--out", args.out, *flags]):
        raise SystemExit(status)
    print(summary(Comparison.load(args.out)))


if __name__ == "__main__":
    main()
