"""Starts `pytorch_worker` on the model and the images that we are timing."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.speed.workloads import Workload
from cflat_jax.models.backbones import describe_backbone

Ask: TypeAlias = Callable[[str], float]
"""Gives the seconds of a step, for a request such as "cflat channels-last"."""


def pytorch_beside(
    python: str, work: Workload, steps: int
) -> contextlib.AbstractContextManager[Ask]:
    settings = work.config.flat() | {"model": describe_backbone(work.backbone), "steps": steps}
    batch = next(work.chunks()).turn(0).batch
    return pytorch_on(python, settings, batch.images, batch.labels)


@contextlib.contextmanager
def pytorch_on(python: str, settings: dict[str, Any], images: Any, labels: Any) -> Iterator[Ask]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "batch.npz")
        np.savez(file, images=images, labels=labels)
        script = Path(__file__).with_name("pytorch_worker.py")
        command = [python, str(script), json.dumps(settings), str(file)]
        worker: Any
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:

            def timed(request: str) -> float:
                worker.stdin.write(f"{request}\n".encode())
                worker.stdin.flush()
                answer = worker.stdout.readline()
                if not answer:
                    raise SystemExit(f"{python} needs torch and infty, or leave out --pytorch.")
                return float(answer)

            yield timed
