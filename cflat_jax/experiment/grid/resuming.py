"""Merges a saved comparison with what is asked now. A comparison only grows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cflat_jax.config.checking import check_group, check_options
from cflat_jax.config.schema import Values, value_of
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.grid.axes import ComparisonOptions
from cflat_jax.experiment.planning.asking import Asked, PresetName
from cflat_jax.options import flag
from cflat_jax.storage.comparison_folder import ComparisonFolder
from cflat_jax.storage.manifest import Manifest, changed


def asked_of_comparison(
    folder: ComparisonFolder, begun: Sequence[Manifest], preset: PresetName, given: Values
) -> Asked:
    """Checks only the axes. Each of the `begun` runs checks the other options for itself."""
    saved = folder.saved
    if saved is None:
        if folder.saving.resume and folder.contents and folder.contents.work:
            raise ExperimentError(f"{folder.path} holds other work. Choose another --out.")
        return Asked(preset, given, {})
    preset = preset or saved.preset
    before = dict(saved.options)
    now = {**saved.options, **given}
    if not folder.has_work:
        return Asked(preset, now, {})

    if given.get("methods") and not before.get("methods"):  # Its one method becomes the first.
        of_runs = [run.config["method"] for run in begun[:1]]
        before["methods"] = [now.pop("method")] if "method" in now else of_runs
    elif before.get("methods") and "method" in given and not given.get("methods"):
        now["methods"] = [now.pop("method")]
    old_axes = check_group(ComparisonOptions, before)
    new_axes = check_group(ComparisonOptions, now)
    _refuse_change(folder.path, "sweep", old_axes.swept(), new_axes.swept())
    for name in ("seed", "order_seed"):
        _refuse_change(folder.path, name, _value(name, before), _value(name, now))
    return Asked(preset, now | old_axes.grown_by(new_axes), saved.settled)


def _value(name: str, options: Values) -> Any:
    return check_options({name: value_of(name, options)})[name]


def _refuse_change(out: Path | None, name: str, old: object, new: object) -> None:
    if old != new:
        raise changed(out, f"with {flag(name)} {old or 0}, not {new}")
