"""Times `cflat run --data DIR` on a few classes of 30 images, and tests the model on fresh ones.

    python -m benchmarks.photos.first_run --data cifar100

Each seed draws other classes. Test images of all the remaining classes stand for unknown ones.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.markdown import table
from benchmarks.photos import samples
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.data.dataset import Dataset
from cflat_jax.experiment import Results, evaluate, load

IMAGES, KNOWN_TESTS, UNKNOWN_TESTS = 30, 40, 3
HEAD = ["Seed", "Seconds", "Its estimate", "Fresh images", "Calibration error"]
HEAD += ["Known kept", "Unknown rejected"]


def measured(
    dataset: Dataset, classes: int, seed: int, root: Path, flags: list[str]
) -> list[float]:
    labels = samples.drawn_classes(dataset, classes, seed, IMAGES)
    others = np.setdiff1d(dataset.train.labels, labels)
    samples.write(dataset.train, labels, IMAGES, root / "mine")
    samples.write(dataset.test, labels, KNOWN_TESTS, root / "fresh")
    samples.write(dataset.test, others, UNKNOWN_TESTS, root / "fresh")

    command = [sys.executable, "-m", "cflat_jax", "run", "--data", "mine", "--out", "run", *flags]
    began = time.perf_counter()
    subprocess.run(command, cwd=root, check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - began

    results = Results.load(root / "run")
    way = results if results.predicts_by == "classifier" else results.nearest_mean
    found = evaluate(load(root / "run"), root / "fresh")
    assert way and found.known_rejected is not None
    trust = [found.calibration_error, 100 - found.known_rejected, found.unknown_rejected]
    return np.array([seconds, way.last, found.accuracy, *trust], float).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="As for cflat run, with a test split.")
    parser.add_argument("--classes", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=5)
    args, flags = parser.parse_known_args()
    keep_scratch_memory()
    dataset = samples.opened(args.data)
    rows = {}
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as root:
            rows[str(seed)] = measured(dataset, args.classes, seed, Path(root), flags)
    rows["Mean"] = np.mean(list(rows.values()), 0).tolist()
    print(table([HEAD, *([name, *(f"{v:.1f}" for v in row)] for name, row in rows.items())]))


if __name__ == "__main__":
    main()
