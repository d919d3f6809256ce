"""Compares one run with `rho="auto"` with the base optimizer, and with a sweep of that.

It adds to the saved scores whatever the named problems lack, and prints the tables of them all.
"""

import argparse
from pathlib import Path

from benchmarks.radius import protocol
from benchmarks.radius.catalogue import PROBLEMS
from benchmarks.radius.tables import tables
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.report.formats import markdown


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.radius", description=__doc__)
    add = parser.add_argument
    add("--problems", nargs="+", choices=[*PROBLEMS, "all"], default=[])
    add("--fashion", help="Fashion-MNIST, as for cflat run --data.")
    add("--cifar", help="CIFAR-100, likewise.")
    add("--ett", type=Path, help="The file ETTh1.csv.")
    add("--results", type=Path, default=Path(__file__).with_name("results"))
    args = parser.parse_args()
    chosen = PROBLEMS if "all" in args.problems else {n: PROBLEMS[n] for n in args.problems}
    for name, entry in chosen.items():
        if entry.needs and not getattr(args, entry.needs):
            parser.error(f"{name} needs --{entry.needs}.")
    keep_scratch_memory()
    args.results.mkdir(parents=True, exist_ok=True)
    for name, entry in chosen.items():
        problem = entry.make(getattr(args, entry.needs)) if entry.needs else entry.make()
        protocol.complete(problem, entry.seeds, entry.is_error, args.results / f"{name}.csv")
    print("\n".join(map(markdown, tables(args.results))))


if __name__ == "__main__":
    main()
