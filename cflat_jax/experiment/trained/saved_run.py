"""Opens a run's folder as a method with its state."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from cflat_jax.backends import Backend
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.config.schema import MethodChoice, check_group
from cflat_jax.methods import Method, is_method, method_type
from cflat_jax.models.backbones import Variables, initial_variables, rebuild_backbone
from cflat_jax.options import OWN_PREFIX
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage.checkpoints import Checkpoint, History
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.storage.run_journal import STATE


def open_manifest(run: str | os.PathLike[str]) -> tuple[Path, Manifest]:
    out = user_path(run)
    if (out / Request.file_name).exists():
        raise ExperimentError(
            f"{out} is a comparison. Choose one of its runs, such as turbo/seed-0."
        )
    if not (out / Manifest.file_name).exists():
        raise ExperimentError(f"{out} has no {Manifest.file_name}. Give the --out folder of a run.")
    return out, Manifest.load(out)


def blank_variables(method: Method, image_size: int) -> Variables:
    """The backbone's, with their shapes but no values."""
    shapes = initial_variables.eval_shape(method.backbone, jax.random.key(0), image_size)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    folder: Path
    manifest: Manifest
    method: Method
    """Each image chooses its own prompts."""
    state: Any
    """After the last finished task."""
    history: History

    @classmethod
    def open(
        cls, run: str | os.PathLike[str], own_method: Any, own_backbone: Any, progress: Progress
    ) -> Self:
        """The backbone has the layers that run on any platform."""
        out, manifest = open_manifest(run)
        config: dict[str, Any] = manifest.config | {"prompt_choice": "image"}
        for name, own in (("method", own_method), ("backbone", own_backbone)):
            if str(config[name]).startswith(OWN_PREFIX) and own is None:
                raise ExperimentError(
                    f"This run has a {name} of your own, {config[name].removeprefix(OWN_PREFIX)}. "
                    f"Pass it again: as `{name}=...` from Python, or as --{name} FILE.py:NAME."
                )
        if not (own_method is None or is_method(own_method)) or isinstance(own_backbone, str):
            raise ExperimentError(
                "The run knows its method and backbone, unless they are your own."
            )
        kind = own_method or method_type(check_group(MethodChoice, config).method)
        size = manifest.pipeline.image_size
        module = rebuild_backbone(manifest.architecture, own_backbone, size, Backend())
        tasks = tuple(Task(*task) for task in manifest.tasks)
        method = kind(module, tasks, check_group(kind.options_type, config))

        checkpoint = Checkpoint.newest(out, progress)
        if checkpoint is None or not (done := len(checkpoint.history.stages)):
            raise ExperimentError(f"{out} has no checkpoint of a finished task. Let the run go on.")
        first_state = method.init(blank_variables(method, size), jax.random.key(0))
        state = checkpoint.restore(STATE, method.layout(first_state, done))
        return cls(out, manifest, method, state, checkpoint.history)

    @property
    def seen(self) -> tuple[Task, ...]:
        return self.method.tasks[: len(self.history.stages)]
