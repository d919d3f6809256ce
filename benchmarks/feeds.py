"""The most images a second that a run can take: Turbo, on a backbone that does next to nothing.

    python benchmarks/feeds.py --beside OTHER_CHECKOUT

Each checkout has a process of its own, and all settings take turns.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

# The side of stored images and of their views, the batch size, and the images of a run.
SETTINGS = [
    (32, 32, 16, 40_000),
    (32, 32, 128, 40_000),
    (32, 224, 32, 2_000),
    (256, 224, 32, 1_000),
]
_STORED = 1_000


def serve() -> None:
    """Answers each line of options with a speed."""
    import flax.linen as nn
    import numpy as np

    from cflat_jax import experiment

    class Corner(nn.Module):
        def __call__(self, images: Any) -> Any:
            return images[:, 0, 0]

    with contextlib.suppress(ImportError):  # Some releases do it in `run`.
        from cflat_jax.backends.cpu import keep_scratch_memory

        keep_scratch_memory()
    for line in sys.stdin:
        (side, size, batch_size, count), options = json.loads(line)
        images = np.random.default_rng(0).integers(0, 256, (_STORED, side, side, 3), np.uint8)
        labels = np.arange(_STORED) % 2
        options |= {"image_size": size, "batch_size": batch_size, "epochs": count // _STORED}
        options |= {"data": ((images, labels), (images[:2], labels[:2])), "progress": False}
        results = experiment.run(method="finetune", backbone=Corner(), optimizer="turbo", **options)
        print(results.images_per_second, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--beside", type=Path, help="Another checkout, timed with its defaults.")
    parser.add_argument("--rounds", type=int, default=3)
    args, here = parser.parse_args(), Path(__file__).resolve().parents[1]
    arms = {f"--feed {feed}": (here, {"feed": feed}) for feed in ("device", "host")}
    arms |= {"--beside": (args.beside.resolve(), {})} if args.beside else {}
    with contextlib.ExitStack() as stack:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers: dict[Path, Any] = {
            root: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "serve"],
                    env=os.environ | {"PYTHONPATH": str(root)},
                    **pipes,
                )
            )
            for root in {root for root, _ in arms.values()}
        }

        def speed(setting: Any, root: Path, options: dict[str, str]) -> float:
            print(json.dumps([setting, options]), file=workers[root].stdin, flush=True)
            return float(workers[root].stdout.readline())

        print("Images a second, median (range), for", ", ".join(arms))
        for setting in SETTINGS:
            # The first round compiles what the feeds need, and is dropped.
            rounds = [[speed(setting, *a) for a in arms.values()] for _ in range(1 + args.rounds)]
            cells = (
                f"{statistics.median(s):,.0f} ({min(s):,.0f}–{max(s):,.0f})"
                for s in zip(*rounds[1:], strict=True)
            )
            print("{} px to {} px, batch {}".format(*setting), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
