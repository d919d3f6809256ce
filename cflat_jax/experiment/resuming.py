"""Merges what a folder has saved with what is asked now, before anything is written."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cflat_jax.config.schema import (
    FIELDS,
    TAKE_OBJECTS,
    as_json,
    check_group,
    check_options,
)
from cflat_jax.experiment.grid.axes import ComparisonOptions
from cflat_jax.experiment.output import Output
from cflat_jax.options import flag, within, without
from cflat_jax.storage import folder
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.folder import OutputOptions
from cflat_jax.storage.manifest import Description, Manifest, Request, changed


class Asked(NamedTuple):
    output: Output
    preset: str | os.PathLike[str] | None
    options: dict[str, Any]
    """Without those about saving."""
    settled: dict[str, Any]
    """Takes the place of defaults, which may have changed since the work began."""


def merge(
    kind: type[Description],
    out: str | os.PathLike[str] | None,
    preset: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
    callback: Callback | None = None,
) -> Asked:
    """Saved options come first, then those given. One that conflicts with saved work is refused."""
    saving, given = within(options, OutputOptions), without(options, OutputOptions)
    output = Output.at(out, saving, kind).watched(callback)
    if output.folder is None or (saved := output.saved(kind)) is None:
        return Asked(output, preset, given, {})

    has_work = bool(folder.work_in(output.folder))
    if isinstance(saved, Request) and has_work:
        given = _extended(saved, given, output.folder)
    else:
        is_bound = isinstance(saved, Manifest) and has_work
        given = saved.options | (_continuing(saved, given, output) if is_bound else given)  # type: ignore[arg-type]
    output = Output.at(out, saved.saving | saving, kind).watched(callback)
    settled = saved.defaults() if has_work else {}
    return Asked(output, preset or saved.preset, given, settled)


def _continuing(saved: Manifest, given: dict[str, Any], output: Output) -> dict[str, Any]:
    """Those of the given options that say something new, such as where the data now is."""
    checked = as_json(check_options(saved.options | given))
    # None asks for a default, which only the plan can work out.
    stated = {name: checked[name] for name in given if checked[name] is not None}
    saved.refuse_options(stated, output.folder)
    repeated = (stated.keys() & saved.binding().keys()) - {*TAKE_OBJECTS}
    return {name: value for name, value in given.items() if name not in repeated}


def _extended(saved: Request, given: dict[str, Any], out: Path) -> dict[str, Any]:
    """A comparison only grows. Each of its runs checks the other options for itself."""
    before, options = dict(saved.options), saved.options | given
    if given.get("methods") and not before.get("methods"):  # Its one method becomes the first.
        runs = [Manifest.load(run).config["method"] for run in folder.runs_in(out)[:1]]
        before["methods"] = [options.pop("method")] if "method" in options else runs
    elif before.get("methods") and "method" in given and not given.get("methods"):
        options["methods"] = [options.pop("method")]
    old, new = (check_group(ComparisonOptions, side) for side in (before, options))
    fixed = {"sweep": [old.swept(), new.swept()]}
    for name in ("seed", "order_seed"):
        default = FIELDS[name].default
        fixed[name] = [check_options({name: s.get(name, default)})[name] for s in (before, options)]
    for name, (then, now) in fixed.items():
        if then != now:
            raise changed(out, f"with {flag(name)} {then or 0}, not {now}")
    return options | old.grown_by(new)
