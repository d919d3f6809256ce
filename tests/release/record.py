"""Records what a release stores, for the tests beside this file.

    python -m tests.release.record NAME   # in a checkout of that release

It writes NAME.tar.xz here. The networks are tiny, and start from random weights.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from cflat_jax import experiment
from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.storage import checkpoints, folder

TINY = {
    "tiny-resnet": ResNet((1, 1), (4, 8), projection=False),
    "tiny-vit": ViT(width=8, depth=5, heads=2, mlp_size=8, patch_size=4),
}
COMMON = {"data": "data.npz", "image_size": 8, "batch_size": 8, "epochs": 4, "progress": False}
RESNET = COMMON | {"backbone": "tiny-resnet", "optimizer": "vanilla"}
VIT = COMMON | {"backbone": "tiny-vit", "optimizer": "vanilla"}
FINISHED = dict.fromkeys(("finetune", "replay", "icarl", "memo"), RESNET) | {
    "simplecil": VIT,
    "l2p": VIT | {"lr": 0.01, "epochs": 20, "prompt_choice": "batch"},
    "dualprompt": VIT | {"lr": 0.05},
    "ranpac": VIT | {"adapter_size": 2, "projection_size": 20},
    "ease": VIT | {"adapter_size": 2},
    "duct": VIT,
}
INTERRUPTED = {  # The options, and the steps of each phase of the second task.
    "turbo": (RESNET | {"optimizer": "turbo", "trigger": None, "k": 3, "k_growth": 0}, [6]),
    "looksam": (RESNET | {"optimizer": "looksam", "method": "duct", "k": 3}, [8, 4]),
}


def write_data():
    rng = np.random.default_rng(0)
    patterns, arrays = rng.choice([40, 215], (4, 2, 2, 3)).repeat(4, 1).repeat(4, 2), {}
    for split, count in (("train", 8), ("test", 4)):
        labels = np.repeat(np.arange(4), count)
        images = patterns[labels] + rng.integers(-30, 31, (len(labels), 8, 8, 3))
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez("data.npz", **arrays)
    return arrays["x_test"]


def interrupt(out, options, steps):
    save = checkpoints.save

    def save_then_stop(out, history, *rest):
        path = save(out, history, *rest)
        if len(history.stages) == 1 and [phase.cost.steps for phase in history.phases] == steps:
            raise KeyboardInterrupt
        return path

    stopping = mock.patch.object(checkpoints, "save", save_then_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        experiment.run(out=out, checkpoint_seconds=0, **options)
    shutil.rmtree(folder.checkpoints_in(out)[1])


def write_runs():
    images, predictions = write_data(), {}
    for method, options in FINISHED.items():
        experiment.run(method=method, out=f"finished/{method}", **options)
        predictions[method] = experiment.predict(f"finished/{method}", images)
    Path("predictions.json").write_text(json.dumps(predictions))
    for name, (options, steps) in INTERRUPTED.items():
        interrupt(Path("interrupted", name), options, steps)
        experiment.run(out=f"uninterrupted/{name}", checkpoints=False, **options)
    compared = {k: v for k, v in INTERRUPTED["turbo"][0].items() if k != "optimizer"}
    experiment.compare(optimizers="vanilla,turbo", out="comparison", checkpoints=False, **compared)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(sys.argv[1])
    BUILT_IN.update(TINY)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_runs()
        with tarfile.open(target.with_suffix(".tar.xz"), "w:xz") as archive:
            archive.add(".")
