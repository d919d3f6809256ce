"""Compares the optimizers over many seeds, each tuned on validation images.

Every finished run is saved at once, and never run again. With all of them saved, this needs no
images, and only prints the tables.
"""

import argparse
from pathlib import Path

from benchmarks.study.ledger import Ledger
from benchmarks.study.protocol import study
from benchmarks.study.settings import SETTINGS
from benchmarks.study.tables import tables
from cflat_jax.errors import ExperimentError
from cflat_jax.report.formats import markdown


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("--fashion", help="Fashion-MNIST, as for cflat run --data.")
    add("--cifar", help="CIFAR-100, likewise.")
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--results", type=Path, default=Path(__file__).with_name("results"))
    add("--workers", type=int, default=2, help="Runs at a time. Choose 1 on an accelerator.")
    args = parser.parse_args()

    ledger = Ledger(args.results, {"fashion": args.fashion, "cifar": args.cifar}, args.workers)
    try:
        found = {name: study(name, ledger) for name in args.settings}
    except ExperimentError as error:
        parser.error(str(error))
    finally:
        ledger.close()
    print("\n".join(map(markdown, tables(found))))


if __name__ == "__main__":
    main()
