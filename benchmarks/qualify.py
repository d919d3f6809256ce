"""Qualifies an accelerator: its speed beside PyTorch, its precisions, and each method's results.

    python -m benchmarks.qualify --out OUT

Each part is a process of its own, so one that fails or runs out of time costs no other. On a GPU,
all that is not timed runs side by side, and compiles for what is. The same command goes on with
the parts that are missing. Exit status 1 means that some are, or that a method disagrees.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import agreement, precision
from cflat_jax.methods import METHODS

BATCH_SIZES = {"resnet32": 128, "resnet18": 128, "vit-adapters": 48}
TOYS = {"resnet32": "resnet8", "vit-adapters": "vit-micro"}
# XLA leaves these out of CUDA graphs by default. They are tried here, and are off everywhere else.
GRAPHS = "--xla_gpu_enable_command_buffer=+CONVOLUTION,+WHILE --xla_gpu_graph_min_graph_size=1"
_UNTIMED_SHARE = 0.6


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    """A module of this package, and its arguments."""
    xla_flags: str = ""

    def run(self, out: Path, deadline: float) -> None:
        """Leaves NAME.md if it succeeds, and NAME.log in any case."""
        if (done := out / f"{self.name}.md").exists() or time.monotonic() >= deadline:
            return
        print(self.name, file=sys.stderr, flush=True)
        environment = os.environ | {
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {self.xla_flags}".strip(),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Others share the device.
        }
        command = [sys.executable, "-m", f"benchmarks.{self.command[0]}", *self.command[1:]]
        printed = done.with_suffix(".out")
        with printed.open("w") as output, done.with_suffix(".log").open("w") as log:
            process = psutil.Popen(command, stdout=output, stderr=log, env=environment)
            try:
                if process.wait(max(0, deadline - time.monotonic())) == 0:
                    printed.rename(done)
            except psutil.TimeoutExpired:
                for member in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()

    def text(self, out: Path) -> str:
        """What it printed, even if it then failed."""
        files = filter(Path.exists, (out / f"{self.name}.{kind}" for kind in ("md", "out")))
        found = filter(None, (file.read_text().strip() for file in files))
        return next(found, f"| {self.name} | missing: out of time, or see its log |")


def write_data(file: Path) -> None:
    """Like ten classes of CIFAR: each is a coarse pattern, under coarse and fine noise."""
    rng, labels = np.random.default_rng(0), np.arange(6000) % 10
    coarse = rng.normal(0, 12, (10, 8, 8, 3))[labels] + rng.normal(0, 40, (len(labels), 8, 8, 3))
    images = rng.normal(128 + coarse.repeat(4, 1).repeat(4, 2), 15).clip(0, 255)
    np.savez(file, images=images.astype(np.uint8), labels=labels)


def sections(args: argparse.Namespace, platform: str) -> dict[str, list[Part]]:
    """Each one's heading, and its parts."""

    def flags(name: str, **options: Any) -> list[str]:
        options |= {"backbone": args.vit} if name.startswith("vit") else {}
        options |= {"backbone": TOYS[name], "image_size": 16, "batch_size": 8} if args.toy else {}
        return ["--data", args.data, "--models", name, "--options", json.dumps(options)]

    def speed(name: str, *more: str) -> list[str]:
        options = flags(name, batch_size=BATCH_SIZES[name], precision=args.precision)
        return ["speed", "--main-three", "--cached", *options, *more]

    timed, rounded = (TOYS, TOYS) if args.toy else (BATCH_SIZES, precision.MODELS)
    has_pytorch = platform != "tpu" and all(map(importlib.util.find_spec, ("torch", "infty")))
    pytorch = ["--pytorch-compiled", "--pytorch"] * has_pytorch
    beside = "beside PyTorch" if has_pytorch else "without PyTorch, for lack of torch or infty here"
    return {
        f"## Speed in {args.precision}, {beside}\n": [
            Part(f"speed-{name}", speed(name, *pytorch)) for name in timed
        ],
        f"## Precision\n\n{precision.HEAD}": [
            Part(f"precision-{name}", ["precision", "--rows-only", *flags(name)])
            for name in rounded
        ],
        f"## Against the CPU\n\n{agreement.HEAD}": [
            Part(f"method-{name}", ["agreement", name, "--rows-only", "--data", args.data])
            for name in METHODS
        ],
    } | (
        {f"## With {GRAPHS}\n": [Part("speed-graphs", speed("resnet32"), GRAPHS)]}
        if platform == "gpu"
        else {}
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.qualify", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="A folder for report.md and each part's files.")
    add("--data", help="As for cflat run, with ten classes or more. Default: generated.")
    add("--vit", default="vit-base", help="Pretrained weights make the precision table real.")
    add("--precision", default="float32", help="Of the timed steps.")
    add("--minutes", type=float, default=9.5)
    add("--toy", action="store_true", help="Small models, to try the command on a CPU.")
    args, began = parser.parse_args(), time.monotonic()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.data is None:
        args.data = str(args.out / "data.npz")
        write_data(Path(args.data))
    # A process that has met a TPU keeps it from all others.
    probe = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
    planned = sections(args, platform := device.split()[0])
    parts = [part for section in planned.values() for part in section]

    def run_all(parts: list[Part], workers: int, share: float) -> None:
        deadline = began + 60 * args.minutes * share
        with concurrent.futures.ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda part: part.run(args.out, deadline), parts))

    timed = [part for part in parts if part.name.startswith("speed")]
    if platform != "tpu":
        rehearsals = [
            Part(f"rehearsal-{part.name}", [*part.command, "--rounds", "1"], part.xla_flags)
            for part in timed
        ] * (platform == "gpu")
        untimed = [part for part in parts if part not in timed]
        run_all(rehearsals + untimed, os.cpu_count() or 1, _UNTIMED_SHARE)
    run_all(parts, 1, 1)

    lines = [f"# {device}"]
    for heading, section in planned.items():
        lines += ["", heading, *(part.text(args.out) + "\n" * (part in timed) for part in section)]
    (args.out / "report.md").write_text(report := "\n".join(lines) + "\n", "utf-8")
    print(report)
    raise SystemExit(not all((args.out / f"{part.name}.md").exists() for part in parts))


if __name__ == "__main__":
    main()
