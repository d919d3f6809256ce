"""Copies a finished run without its images and without the paths of this machine."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from cflat_jax.config.presets import built_in_presets
from cflat_jax.config.schema import FIELDS, Values
from cflat_jax.data.dataset import Split
from cflat_jax.data.sources import is_named_data
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import Method
from cflat_jax.methods.core.abilities import HasParts, its
from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.pretrained.files import is_from_the_hub
from cflat_jax.options import OWN_PREFIX
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage import arrays, files
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.results import Results
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.wording import some_of

_REMOVED = "(removed)"
_UNFINISHED = "UNFINISHED-COPY"
"""This file marks a copy that was cut off, which the next `strip` may replace."""


def strip(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    method: type[Method] | None = None,
    backbone: object = None,
) -> Path:
    """Makes a copy of a finished run that can be passed on, and returns its path.

    The copy predicts, evaluates and exports as the run does. It learns further too, unless its
    method needs stored images or their features. It keeps the names of its classes and a checksum
    of each image. It warns of a class of one example, which its weights may give away.

    Args:
        run: The finished run's folder, which is only read.
        out: The folder for the copy, which must be new or empty.
        method: The method's class, if it was your own.
        backbone: The backbone's module, if it was your own.
    """
    target = user_path(out)
    is_empty = target.is_dir() and not any(target.iterdir())
    if target.exists() and not (is_empty or (target / _UNFINISHED).exists()):
        raise ExperimentError(f"{target} already exists. Choose another --out.")
    saved = SavedRun.open(run, method, backbone, Progress(False))
    saved.refuse_unfinished()
    table = saved.table() or Table.empty()
    try:
        with files.explaining_failure(target):
            _clear(target)
            target.mkdir(parents=True, exist_ok=True)
            (target / _UNFINISHED).touch()
            _write(saved, table, target)
            (target / _UNFINISHED).unlink()
    except BaseException:
        _clear(target)
        with contextlib.suppress(OSError):
            if not is_empty:
                target.rmdir()
        raise
    _warn_of_lone_examples(table, saved.manifest)
    return target


def _clear(copy: Path) -> None:
    """Removes the files of an unfinished copy."""
    if (copy / _UNFINISHED).exists():
        shutil.rmtree(copy / "checkpoints", ignore_errors=True)
        for name in ("run.json", "results.json", "learned.zip", "curves.jsonl"):
            (copy / name).unlink(missing_ok=True)
            (copy / f".{name}.partial").unlink(missing_ok=True)
        (copy / _UNFINISHED).unlink()


def _warn_of_lone_examples(table: Table, manifest: Manifest) -> None:
    trained = table.trained
    pairs = np.unique(np.stack([trained.labels, trained.fingerprints], 1), axis=0)
    lone = [str(manifest.label_names[n]) for n in np.flatnonzero(np.bincount(pairs[:, 0]) == 1)]
    if lone:
        example = "row" if "vector_size" in manifest.config else "image's features"
        Progress().warn(
            f"These classes have a single example: {some_of(lone)}. The {example} can be worked "
            "out from the copy. To prevent that, forget them first."
        )


def _write(saved: SavedRun, table: Table, copy: Path) -> None:
    manifest = _stripped(saved.manifest)
    results = saved.contents.load(Results)
    private: dict[str, Any] = {"changes": None, "doubts": [], "doubles": []}
    public = {"config": manifest.config, "preset": manifest.preset}
    table = dataclasses.replace(table, exemplars=Split.empty(), origins=np.full(len(table), None))

    with contextlib.closing(RunFolder(copy)) as folder:
        folder.begin(manifest, saved.history.curves)
        folder.save_checkpoint(saved.history, its(saved.method, HasParts).stripped(saved.state))
        folder.finish(results.model_copy(update=private | public), table, manifest.pipeline.shape)
    arrays.forget_paths(copy)


def _stripped(manifest: Manifest) -> Manifest:
    fields = manifest.model_dump(exclude={"format_version", "places", "forgotten"})
    fields["config"] = _public(manifest.config, manifest)
    fields["options"] = _public(manifest.options, manifest)
    if manifest.preset not in (None, *(preset.name for preset in built_in_presets())):
        fields["preset"] = _REMOVED
    if manifest.continues:
        fields["continues"] = {
            "run": _REMOVED,
            "old_data": None,
            "chosen": manifest.continues.chosen,
        }
    return Manifest(**fields)


def _public(values: Values, manifest: Manifest) -> dict[str, Any]:
    """Any part of a path may name someone, and so may a class that has been forgotten."""
    public = {n: _REMOVED if _is_private(n, value) else value for n, value in values.items()}
    if isinstance(public.get("class_order"), list):
        public["class_order"] = [n for n in public["class_order"] if n in manifest.label_names]
    return public


def _is_private(name: str, value: object) -> bool:
    if not isinstance(value, str) or value.startswith(OWN_PREFIX):
        return False
    if name == "data":
        return not is_named_data(value)
    if name == "backbone":
        return not (value in BUILT_IN or is_from_the_hub(value))
    return name == "data_dir" or (name not in FIELDS and bool({"/", "\\"} & {*value}))
