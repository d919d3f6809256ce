"""Repeats published experiments, and prints the table of all saved results.

It runs those whose data is given and whose results are missing. If it is stopped, the same command
goes on. To repeat the saved ones, give an empty folder as --results.
"""

import argparse
import subprocess
from pathlib import Path

from benchmarks.forecaster import forecasting
from benchmarks.published import cifar, samformer
from benchmarks.published.table import table
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.errors import ExperimentError

_HORIZONS = {f"etth1-{horizon}": horizon for horizon in samformer.HORIZONS}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.published", description=__doc__)
    names = [*_HORIZONS, *cifar.EXPERIMENTS]
    add = parser.add_argument
    add("--ett", type=Path, help="The file ETTh1.csv, from zhouhaoyi/ETDataset.")
    add("--cifar", help="CIFAR-100, as for cflat run --data. With cifar100, it is downloaded.")
    add("--only", nargs="+", choices=names, default=names)
    add("--results", type=Path, default=Path(__file__).with_name("results"))
    add("--work", type=Path, default=Path("runs/published"), help="For features and checkpoints.")
    args = parser.parse_args()
    keep_scratch_memory()
    args.results.mkdir(parents=True, exist_ok=True)
    try:
        for name in args.only:
            if name in _HORIZONS and args.ett:
                file = samformer.file_of(args.results, _HORIZONS[name])
                samformer.complete(forecasting(args.ett, _HORIZONS[name]), file)
            if name in cifar.EXPERIMENTS and args.cifar:
                cifar.complete(name, args.cifar, args.work, args.results)
    except (ExperimentError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{error}\n")
    print(table(args.results))


if __name__ == "__main__":
    main()
