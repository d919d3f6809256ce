"""Opens a run's folder as a method with its state."""

import dataclasses
import os
from pathlib import Path
from typing import Self

import jax
import numpy as np

from cflat_jax.backends import Backend
from cflat_jax.config.checking import check_group
from cflat_jax.config.schema import MethodChoice
from cflat_jax.data.stream import Task
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError
from cflat_jax.methods import Method, is_method, method_type
from cflat_jax.methods.core.abilities import ReadsItsBatch, its
from cflat_jax.models.backbones import Shape, Variables, initial_variables, rebuild_backbone
from cflat_jax.options import OWN_PREFIX
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage import in_place, learned
from cflat_jax.storage.checkpoints import Checkpoint, History
from cflat_jax.storage.contents import Contents
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.storage.results import Results


def blank_variables(method: Method, shape: Shape) -> Variables:
    """Returns the backbone's variables, with their shapes but no values."""
    shapes = initial_variables.eval_shape(method.backbone, jax.random.key(0), shape)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    contents: Contents
    manifest: Manifest
    method: Method
    """It predicts each image by itself, with layers that run on any platform."""
    state: object
    """The method's, after the last finished task."""
    history: History

    @classmethod
    def open(
        cls,
        run: str | os.PathLike[str],
        own_method: type[Method] | None,
        own_backbone: object,
        progress: Progress,
    ) -> Self:
        while True:
            contents = Contents.read(in_place.newest(user_path(run)))
            try:
                return cls._of(contents, own_method, own_backbone, progress)
            except ExperimentError:
                # Otherwise another process has replaced the run while it was being read.
                if Contents.read(in_place.newest(user_path(run))) == contents:
                    raise

    @classmethod
    def _of(
        cls,
        contents: Contents,
        own_method: type[Method] | None,
        own_backbone: object,
        progress: Progress,
    ) -> Self:
        manifest = _manifest(contents)
        method = _method(manifest, own_method, own_backbone)
        checkpoint = None
        if contents.checkpoints:
            checkpoint = Checkpoint.newest(contents.checkpoints, progress)
        if checkpoint is None or not checkpoint.history.stages:
            remedy = "Let the run go on"
            if contents.has(Results):
                remedy = "Run it again without --no-checkpoints"
            raise ExperimentError(
                f"{contents.path} has no checkpoint of a finished task. {remedy}."
            )
        variables = blank_variables(method, manifest.pipeline.shape)
        first_state = method.init(variables, jax.random.key(0))
        state = checkpoint.state(method.layout(first_state, len(checkpoint.history.stages)))
        return cls(contents, manifest, method, state, checkpoint.history)

    @property
    def folder(self) -> Path:
        return self.contents.path

    @property
    def seen(self) -> tuple[Task, ...]:
        return self.method.tasks[: len(self.history.stages)]

    @property
    def is_finished(self) -> bool:
        has_all_tasks = len(self.seen) == len(self.method.tasks)
        return has_all_tasks and (self.contents.has(Results) or self.keeps_images)

    @property
    def keeps_images(self) -> bool:
        return (self.folder / learned.FILE_NAME).exists()

    def refuse_unfinished(self) -> None:
        if not self.is_finished:
            raise ExperimentError(
                f"{self.folder} is not finished. Let it go on with --resume first."
            )

    def table(self) -> Table | None:
        """Returns what a finished run keeps of its images, or None if it never kept anything."""
        if self.keeps_images:
            return learned.load(self.folder)
        if not self.manifest.has_learned_file:
            return None
        raise ExperimentError(
            f"{self.folder} lacks its {learned.FILE_NAME}, which says what it has learned. Restore "
            "that file. To pass a run on without images, use `cflat strip`."
        )


def _manifest(contents: Contents) -> Manifest:
    if contents.has(Request):
        raise ExperimentError(
            f"{contents.path} is a comparison. Choose one of its runs, such as turbo/seed-0."
        )
    if not contents.has(Manifest):
        raise ExperimentError(
            f"{contents.path} has no {Manifest.file_name}. Give the --out folder of a run."
        )
    return contents.load(Manifest)


def _method(manifest: Manifest, own_method: type[Method] | None, own_backbone: object) -> Method:
    config = manifest.config
    for name, own in (("method", own_method), ("backbone", own_backbone)):
        if str(config[name]).startswith(OWN_PREFIX) and own is None:
            raise ExperimentError(
                f"This run has a {name} of your own, {config[name].removeprefix(OWN_PREFIX)}. "
                f"Pass it again: as `{name}=...` from Python, or as --{name} FILE.py:NAME."
            )
    if not (own_method is None or is_method(own_method)) or isinstance(own_backbone, str):
        raise ExperimentError("The run knows its method and backbone, unless they are your own.")
    kind = own_method or method_type(check_group(MethodChoice, config).method)
    shape = manifest.pipeline.shape
    backbone = rebuild_backbone(manifest.architecture, own_backbone, shape, Backend())
    tasks = tuple(Task(*task) for task in manifest.tasks)
    options = config | its(kind, ReadsItsBatch).unbatched_options
    return kind(backbone, tasks, check_group(kind.options_type, options))
