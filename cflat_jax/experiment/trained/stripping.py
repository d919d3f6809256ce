"""Copies a finished run without its images and without the paths of this machine."""

import dataclasses
import os
import tempfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from cflat_jax.config.schema import Values
from cflat_jax.data.dataset import Split
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import Method
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage import arrays, files
from cflat_jax.storage.learned import Learned
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.results import Results
from cflat_jax.storage.run_folder import RunFolder


def strip(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    method: type[Method] | None = None,
    backbone: Any = None,
) -> Path:
    """Makes a copy of a finished run that can be passed on, and returns its path.

    The copy predicts, evaluates and exports as the run does. It learns further too, unless its
    method needs stored images or their features. It keeps the class names and a checksum of each
    image.

    Args:
        run: The finished run's folder, which is only read.
        out: The folder for the copy, which must be new or empty.
        method: The method's class, if it was your own.
        backbone: The backbone's module, if it was your own.
    """
    target = user_path(out)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ExperimentError(f"{target} already exists. Choose another --out.")
    saved = SavedRun.open(run, method, backbone, Progress(False))
    saved.refuse_unfinished()
    with files.explaining_failure(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        # The copy gets its name only once it is whole.
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            copy = Path(scratch, "run")
            copy.mkdir()
            _write(saved, copy)
            copy.replace(target)
    return target


def _write(saved: SavedRun, copy: Path) -> None:
    results = saved.contents.load(Results)
    results = results.model_copy(
        update={"config": _without_paths(results.config), "preset": _last_name(results.preset)}
    )
    learned = dataclasses.replace(saved.learned() or Learned.nothing(), exemplars=Split.empty())

    folder = RunFolder(copy)
    folder.begin(_stripped(saved.manifest), saved.history.curves)
    folder.save_checkpoint(saved.history, saved.method.stripped(saved.state))
    folder.finish(results, learned, saved.manifest.pipeline.shape)
    arrays.forget_paths(copy)


def _stripped(manifest: Manifest) -> Manifest:
    fields = manifest.model_dump(exclude={"format_version"})
    fields["config"] = _without_paths(manifest.config)
    fields["options"] = _without_paths(manifest.options)
    fields["preset"] = _last_name(manifest.preset)
    fields["places"] = []
    if manifest.continues:
        fields["continues"] |= {"run": _last_name(manifest.continues.run), "old_data": None}
    return Manifest(**fields)


def _without_paths(values: Values) -> dict[str, Any]:
    return {name: _last_name(value) for name, value in values.items()}


def _last_name(value: Any) -> Any:
    """Shortens an absolute path of any system to its last name, and leaves other values alone."""
    if not isinstance(value, str):
        return value
    for path in (PurePosixPath(value), PureWindowsPath(value)):
        if path.is_absolute() or value.startswith("~"):
            return path.name
    return value
