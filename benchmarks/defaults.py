"""Tries settings on pretrained backbones, on a validation split of CIFAR-100's training images.

    python -m benchmarks.defaults --data cifar100 --backbone dinov2 icarl icarl:defaults=published

Each is a method, with any options after a colon. Test images play no part.
"""

import argparse
import time
from typing import Any

from benchmarks.markdown import row
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.experiment import ExperimentError, run
from cflat_jax.experiment.grid import variants

# Images are small, so that a CPU can train all three.
BACKBONES = {
    "dinov2": {"backbone": "facebook/dinov2-small", "image_size": 70},
    "resnet18": {"backbone": "timm/resnet18.a1_in1k", "image_size": 96},
    "vit-b": {"backbone": "google/vit-base-patch16-224", "image_size": 80},
}
PROTOCOL = {"max_classes": 8, "increment": 4, "train_per_class": 40, "validation": 0.6}
PROTOCOL |= {"batch_size": 16, "epochs": 5, "memory": 32}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="cifar100")
    parser.add_argument("--backbone", choices=BACKBONES, required=True)
    parser.add_argument("settings", nargs="+", metavar="METHOD[:NAME=VALUE,...]")
    args = parser.parse_args()
    keep_scratch_memory()
    for setting in args.settings:
        ((method, own),), began = variants(setting), time.monotonic()
        options: Any = PROTOCOL | BACKBONES[args.backbone] | {"data": args.data, "method": method}
        options |= own
        try:
            results = run(preset=None, out=None, progress=False, **options)
            cells = [f"{results.avg:.1f}", f"{results.last:.1f}"]
            cells += [f"{results.nearest_mean.last:.1f}" if results.nearest_mean else ""]
        except ExperimentError as error:
            cells = [str(error)]
        print(
            row([args.backbone, setting, *cells, f"{time.monotonic() - began:.0f} s"]), flush=True
        )


if __name__ == "__main__":
    main()
