"""Records what a release stores and offers, for the tests beside this file.

    python -m tests.release.record NAME   # in a checkout of that release

It writes NAME.tar.xz and NAME.json here. The networks are tiny, and start from random weights.
"""

import contextlib
import importlib
import inspect
import json
import shutil
import sys
import tarfile
import tempfile
import typing
from pathlib import Path
from unittest import mock

import numpy as np

from cflat_jax import experiment
from cflat_jax.cli.parser import FIELDS, build_parser, subparsers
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
MODULES = ("", ".linen", ".nnx", ".experiment", ".extend", ".diagnostics")


def signature(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def surface():
    """Every public name, with its parameters or fields; and every flag, with its default."""
    offered = {}
    for module in (importlib.import_module(f"cflat_jax{suffix}") for suffix in MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                offered[name] = {"parameters": signature(value)}
                continue
            fields = getattr(value, "__dataclass_fields__", getattr(value, "model_fields", ()))
            offered[name] = {"tuple": [*getattr(value, "_fields", ())]}
            offered |= {f"{name}.{field}": {} for field in fields if field[0] != "_"}
            for member, code in inspect.getmembers(value):
                code = getattr(code, "fget", code)
                home = getattr(code, "__module__", None) or ""
                if member[0] != "_" and inspect.isroutine(code) and home.startswith("cflat_jax"):
                    offered[f"{name}.{member}"] = {"parameters": signature(code)}
    for command, parser in subparsers(build_parser()).items():
        for action in parser._actions:
            field = FIELDS.get(action.dest)
            default = None if field is None or field.is_required() else repr(field.default)
            kind = field and field.annotation
            choices = [*typing.get_args(kind)] if typing.get_origin(kind) is typing.Literal else []
            for word in action.option_strings or [action.dest]:
                offered[f"cflat {command} {word}"] = {"default": default, "choices": choices}
    return offered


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
    lines = (f"{json.dumps(name)}: {json.dumps(what)}" for name, what in surface().items())
    target.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    BUILT_IN.update(TINY)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_runs()
        with tarfile.open(target.with_suffix(".tar.xz"), "w:xz") as archive:
            archive.add(".")
