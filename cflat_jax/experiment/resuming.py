"""Merges what a folder has saved with what is asked now, before anything is written."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.config import (
    TAKE_OBJECTS,
    ComparisonOptions,
    as_json,
    check_group,
    check_options,
)
from cflat_jax.experiment.output import Output
from cflat_jax.options import flag
from cflat_jax.storage import folder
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
) -> Asked:
    """Saved options come first, then those given. One that conflicts with saved work is refused."""
    saving = {name: options[name] for name in OutputOptions.model_fields if name in options}
    given = {name: value for name, value in options.items() if name not in saving}
    output = Output.at(out, saving, kind)
    if output.folder is None or (saved := output.saved(kind)) is None:
        return Asked(output, preset, given, {})

    has_work = bool(folder.work_in(output.folder))
    if isinstance(saved, Request):
        given = _extending(saved, given, output, has_work)
    elif isinstance(saved, Manifest) and has_work:
        given = _continuing(saved, given, output)
    output = Output.at(out, saved.saving | saving, kind)
    settled = saved.defaults() if has_work else {}
    return Asked(output, preset or saved.preset, saved.options | given, settled)


def _continuing(saved: Manifest, given: dict[str, Any], output: Output) -> dict[str, Any]:
    """Those of the given options that say something new, such as where the data now is."""
    checked = as_json(check_options(saved.options | given))
    # None asks for a default, which only the plan can work out.
    stated = {name: checked[name] for name in given if checked[name] is not None}
    saved.refuse_options(stated, output.folder)
    repeated = (stated.keys() & saved.binding().keys()) - {*TAKE_OBJECTS}
    return {name: value for name, value in given.items() if name not in repeated}


def _extending(
    saved: Request, given: dict[str, Any], output: Output, has_work: bool
) -> dict[str, Any]:
    """A comparison only grows. Each of its runs checks the other options for itself."""
    sides = saved.options, saved.options | given
    old, new = (check_group(ComparisonOptions, options) for options in sides)
    if not has_work:
        return given
    seeds = [check_options({"seed": options.get("seed", 0)})["seed"] for options in sides]
    for name, (before, now) in {"seed": seeds, "sweep": (old.swept(), new.swept())}.items():
        if before != now:
            raise changed(output.folder, f"with {flag(name)} {before or 0}, not {now}")
    if len(set(new.optimizers)) < len(new.optimizers):
        raise ExperimentError("--optimizers must name each optimizer once.")
    return given | {
        "optimizers": tuple(dict.fromkeys(old.optimizers + new.optimizers)),
        "seeds": max(old.seeds, new.seeds),
        "control": old.control or new.control,
    }
