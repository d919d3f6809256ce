"""Compares the optimizers over many seeds, tuned on validation images.

With --out it runs the settings, or goes on with them, and saves their scores. It then prints the
tables of all saved scores.
"""

import argparse
from pathlib import Path

from benchmarks.study import scores
from benchmarks.study.protocol import study
from benchmarks.study.settings import SETTINGS
from benchmarks.study.tables import figure, tables
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.progress import Progress
from cflat_jax.report.formats import markdown
from cflat_jax.report.plots import png


def _run(args: argparse.Namespace) -> None:
    (where := WorkerOptions(workers=args.workers, scheduler=args.scheduler)).prepare(None)
    keep_scratch_memory()
    with where.opened(None) as executor:
        for name in args.settings:
            kind = SETTINGS[name].images.source
            if (source := getattr(args, kind)) is None:
                raise ExperimentError(f"{name} needs --{kind}.")
            dataset = load_dataset(SourceOptions(data=source), Progress())
            file = args.results / f"{name}.csv"
            known = scores.read(file) if args.only_missing and file.exists() else {}
            scores.write(file, study(SETTINGS[name], dataset, args.out / name, executor, known))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, help="Folder for the runs.")
    add("--fashion", help="Fashion-MNIST, as for cflat run --data.")
    add("--cifar", help="CIFAR-100, likewise.")
    add("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add("--results", type=Path, default=Path(__file__).with_name("results"))
    add("--only-missing", action="store_true", help="Run only what the saved scores lack.")
    add("--workers", type=int, help="As for cflat compare.")
    add("--scheduler", help="Likewise.")
    add("--plot", type=Path, help="A PNG file for accuracy against cost.")
    args = parser.parse_args()
    try:
        _run(args) if args.out else None
    except ExperimentError as error:
        parser.error(str(error))
    files = {name: args.results / f"{name}.csv" for name in SETTINGS}
    found = {name: scores.read(file) for name, file in files.items() if file.exists()}
    print("\n".join(map(markdown, tables(found))))
    if args.plot:
        args.plot.write_bytes(png(figure(found)))


if __name__ == "__main__":
    main()
