"""Compares backbones and methods on ten classes of each data set, at several sizes.

    python -m benchmarks.photos.choices --data DIR [DIR ...] --out OUT

Each backbone reads each image once, and the methods then run on those features. The same command
goes on with the features that OUT holds.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.markdown import table
from benchmarks.photos import samples
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.experiment import evaluate, load, run

DEFAULT = "facebook/dinov2-small"
BACKBONES = [DEFAULT, "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-base"]
METHODS: dict[str, dict[str, Any]] = {
    "probe, by the better way": {},
    "probe, by the classifier": {"predict_by": "classifier"},
    "probe, by the nearest mean": {"predict_by": "nearest-mean"},
    "simplecil": {"method": "simplecil"},
    "ranpac": {"method": "ranpac", "projection_size": 2000},
    "fecam": {"method": "fecam"},
    "anacp": {"method": "anacp"},
    "a linear head trained by SGD": {"method": "finetune"},
}
CLASSES, TESTS = 10, 15
SIZES = (1, 3, 10, 30)
DETAILED_SIZE = 10
WHOLE: dict[str, Any] = {"increment": "all", "test_fraction": 0, "progress": False}


def sampled(data: str, folder: Path) -> None:
    if not (folder / "done").exists():
        dataset = samples.opened(data)
        labels = samples.drawn_classes(dataset, CLASSES, seed=0, least_images=max(SIZES))
        samples.write(dataset.train, labels, max(SIZES), folder / "train")
        samples.write(dataset.test, labels, TESTS, folder / "test")
        (folder / "done").touch()


def features(folder: Path, backbone: str) -> dict[str, np.ndarray]:
    file = folder / f"{backbone.replace('/', '-')}.npz"
    if not file.exists():
        with tempfile.TemporaryDirectory() as out:
            few: dict[str, Any] = {"train_per_class": 1, "test_per_class": 1, "max_classes": 2}
            run(data=folder, backbone=backbone, out=out, progress=False, **few)
            model = load(out)
        arrays: dict[str, Any] = {}
        for split in ("train", "test"):
            paths = sorted(folder.glob(f"{split}/*/*.png"))
            arrays[f"x_{split}"] = model.features(paths)
            arrays[f"y_{split}"] = [path.parent.name for path in paths]
        np.savez(file, **arrays)
    return dict(np.load(file))


def accuracy(arrays: dict[str, np.ndarray], size: int, options: dict[str, Any]) -> float:
    """Returns the mean over up to three training sets of that size, which share no image."""
    x, y = arrays["x_train"], arrays["y_train"]
    parts = np.tile(np.arange(max(SIZES)) // size, CLASSES)
    found = []
    for part in range(min(3, max(SIZES) // size)):
        with tempfile.TemporaryDirectory() as out:
            run(data=(x[parts == part], y[parts == part]), out=out, **WHOLE, **options)
            found.append(evaluate(load(out), (arrays["x_test"], arrays["y_test"])).accuracy)
    return float(np.mean(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", required=True, help="Each as for cflat run.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    keep_scratch_memory()
    folders = [args.out / str(number) for number in range(len(args.data))]
    for data, folder in zip(args.data, folders, strict=True):
        sampled(data, folder)

    cases = [(DEFAULT, method) for method in args.methods]
    cases += [(backbone, next(iter(METHODS))) for backbone in args.backbones if backbone != DEFAULT]
    rows: list[list[str]] = [["Backbone", "Method", *map(str, SIZES), "Each data set, at 10"]]
    for backbone, method in cases:
        sets = [features(folder, backbone) for folder in folders]
        found = np.array([[accuracy(s, size, METHODS[method]) for size in SIZES] for s in sets])
        each = ", ".join(f"{value:.0f}" for value in found[:, SIZES.index(DETAILED_SIZE)])
        rows.append([backbone, method, *(f"{mean:.1f}" for mean in found.mean(0)), each])
    print(table(rows))


if __name__ == "__main__":
    main()
