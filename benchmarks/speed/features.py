"""Times reading features with a frozen backbone at 224 px, in turns with PyTorch.

    python -m benchmarks.speed.features

Ours takes as many images at a time as a run would. PyTorch gets that number and the whole batch,
in both of its memory layouts, and its best counts.
"""

import argparse
import collections
import functools
import itertools
import sys
import timeit

import jax
import numpy as np

from benchmarks.markdown import table
from benchmarks.speed.pytorch import pytorch_on
from benchmarks.speed.workloads import VIT
from cflat_jax.backends import Backend, Devices, choose_backend
from cflat_jax.backends.cpu import keep_scratch_memory
from cflat_jax.models.backbones import describe_backbone, features_of, open_backbone
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT

BACKBONES = ["facebook/dinov2-small", VIT, "timm/resnet18.a1_in1k"]
SHAPE = 224, 224, 3


def row(name: str, backend: Backend, args: argparse.Namespace) -> list[str]:
    source = open_backbone(name)
    variables = source.first_variables(jax.random.key(0), SHAPE)
    assert isinstance(source.module, ResNet | ViT)
    module = source.module.clone(layers=backend.layers)
    images = np.random.default_rng(0).normal(size=(args.images, *SHAPE)).astype(np.float32)
    size = backend.reading_size(args.images, SHAPE)
    groups = jax.device_put(np.split(images, range(size, args.images, size)))

    def read() -> None:
        jax.block_until_ready([features_of(module, variables, group) for group in groups])

    settings = {"model": describe_backbone(module), "method": "probe", "steps": 1}
    settings["precision"] = backend.layers.precision
    layouts = ["contiguous"] + ["channels-last"] * isinstance(module, ResNet)
    seconds = collections.defaultdict(list)
    with pytorch_on(args.pytorch, settings, images, np.zeros(args.images)) as ask:
        timers = {"ours": functools.partial(timeit.timeit, read, number=1)}
        for layout, at_a_time in itertools.product(layouts, {size, args.images}):
            request = f"features {layout} {at_a_time}"
            timers[request] = functools.partial(ask, request)
        for _ in range(1 + args.rounds):
            for key, timer in timers.items():
                seconds[key].append(timer())

    ours, *others = (np.array(samples[1:]) for samples in seconds.values())  # The first compiles.
    theirs = min(others, key=lambda samples: float(np.median(samples)))
    speeds = (f"{args.images / np.median(samples):.1f}" for samples in (ours, theirs))
    ratio = "{:.2f} ({:.2f}–{:.2f})".format(*np.percentile(theirs / ours, [50, 25, 75]))
    return [name, *speeds, ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pytorch", default=sys.executable, help="A Python with torch and infty.")
    args = parser.parse_args()
    keep_scratch_memory()
    backend = choose_backend(Devices())
    with backend.active():
        rows = [row(name, backend, args) for name in args.backbones]
    print(table([["Images/s", "Ours", "PyTorch", "Ratio, with quartiles"], *rows]))


if __name__ == "__main__":
    main()
