"""Records what a release stores, for the tests beside this file.

    python tests/release/record.py NAME   # with that release on the path

It writes NAME.tar.xz here. The networks are tiny, and start from random weights.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from cflat_jax import experiment
from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT

HERE = Path(__file__).resolve().parent
TINY = {
    "tiny-resnet": ResNet((1, 1), (4, 8), projection=False),
    "tiny-vit": ViT(width=8, depth=5, heads=2, mlp_size=8, patch_size=4),
}
COMMON = {"data": "data.npz", "backbone": "tiny-resnet", "image_size": 8, "batch_size": 8}
COMMON |= {"epochs": 4, "progress": False}
TURBO = COMMON | {"optimizer": "turbo", "trigger": None, "k": 3, "k_growth": 0}
FINISHED = ("replay", "derpp")


def write_data(file, seed, first_label):
    rng = np.random.default_rng(seed)
    patterns, arrays = rng.choice([40, 215], (4, 2, 2, 3)).repeat(4, 1).repeat(4, 2), {}
    for split, count in (("train", 8), ("test", 4)):
        labels = np.repeat(np.arange(4), count)
        images = patterns[labels] + rng.integers(-30, 31, (len(labels), 8, 8, 3))
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": first_label + labels}
    np.savez(file, **arrays)


def stop_in_second_task(row):
    if (row["task"], row.get("epoch")) == (1, 1):
        raise KeyboardInterrupt


def write_runs():
    write_data("data.npz", seed=0, first_label=0)
    write_data("later.npz", seed=1, first_label=4)
    for method in FINISHED:
        experiment.run(method=method, optimizer="vanilla", out=method, **COMMON)
    experiment.learn("replay", data="later.npz", max_classes=2, out="learned")
    experiment.evaluate(experiment.load("replay"), "data.npz", out="replay/evaluation")

    experiment.run(out="uninterrupted", checkpoints=False, **TURBO)
    with contextlib.suppress(KeyboardInterrupt):
        experiment.run(
            out="interrupted", checkpoint_seconds=0, callback=stop_in_second_task, **TURBO
        )
    grid = {"methods": "replay", "optimizers": "vanilla", "sweep": "lr=0.05,1e-9"}
    experiment.compare(out="comparison", checkpoints=False, **grid, **COMMON)

    with tarfile.open(HERE / "248cf8f.tar.xz") as archive:
        archive.extractall("first", filter="data")
    experiment.learn("first/finished/replay", data="later.npz", max_classes=2, out="from-format-1")
    shutil.rmtree("first")

    images = np.load("data.npz")["x_test"]
    runs = (*FINISHED, "learned", "from-format-1")
    scores = {run: experiment.load(run).scores(images).tolist() for run in runs}
    Path("scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    BUILT_IN.update(TINY)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_runs()
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "w:xz") as archive:
            archive.add(".")
