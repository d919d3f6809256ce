"""Compares the optimizers over many seeds, tuned on validation images.

With --out it runs the settings, or goes on with them, and saves their scores. It then prints the
tables of all saved scores.
"""

import argparse
from pathlib import Path

from benchmarks.study import scores
from benchmarks.study.protocol import Study
from benchmarks.study.settings import SETTINGS
from benchmarks.study.tables import figure, headline, tables
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.progress import Progress
from cflat_jax.report.formats import markdown
from cflat_jax.report.style import png


def _dataset(args: argparse.Namespace, name: str) -> Dataset:
    source = SETTINGS[name].images.source
    data = getattr(args, source)
    if data is None:
        raise ExperimentError(f"{name} needs --{source}.")
    return load_dataset(SourceOptions(data=data), Progress())


def _run(args: argparse.Namespace) -> None:
    where = WorkerOptions(workers=args.workers, scheduler=args.scheduler)
    where.prepare(None)
    keep_scratch_memory()
    with where.opened(None) as executor:
        for name in args.settings:
            study = Study(SETTINGS[name], _dataset(args, name), args.out / name, executor)
            file = args.results / f"{name}.csv"
            arms = scores.read(file) if args.only_missing and file.exists() else {}
            for arm, tested in study.further_arms(dict(arms)):
                arms[arm] = tested
                scores.write(file, arms)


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
    add("--plots", type=Path, help="A folder for the plots.")
    args = parser.parse_args()
    try:
        if args.out:
            _run(args)
    except ExperimentError as error:
        parser.error(str(error))
    files = {name: args.results / f"{name}.csv" for name in SETTINGS}
    found = {name: scores.read(file) for name, file in files.items() if file.exists()}
    print("\n".join(map(markdown, tables(found))))
    if args.plots:
        (args.plots / "accuracy-against-cost.png").write_bytes(png(figure(found)))
        (args.plots / "turbo-and-cflat.png").write_bytes(png(headline(found)))


if __name__ == "__main__":
    main()
