"""Merges what a folder has saved with what is asked now, before anything is written."""

import os
from typing import NamedTuple, TypeAlias

from cflat_jax.config.checking import check_options
from cflat_jax.config.schema import TAKE_OBJECTS, Values, as_json
from cflat_jax.storage.run_folder import RunFolder

PresetName: TypeAlias = str | os.PathLike[str] | None


class Asked(NamedTuple):
    preset: PresetName
    options: Values
    settled: Values
    """These take the place of defaults, which may have changed since the work began."""


def asked_of_run(folder: RunFolder, preset: PresetName, given: Values) -> Asked:
    """Saved options come first, then those given. One that conflicts with saved work is refused."""
    saved = folder.saved
    if saved is None:
        return Asked(preset, given, {})
    preset = preset or saved.preset
    if not folder.has_work:
        return Asked(preset, {**saved.options, **given}, {})

    checked = as_json(check_options({**saved.options, **given}))
    # None asks for a default, which only the plan can work out.
    stated = {name: checked[name] for name in given if checked[name] is not None}
    saved.refuse_options(stated, folder.path)
    # An option that merely repeats a saved value would displace those that follow from it.
    repeated = (stated.keys() & saved.binding().keys()) - {*TAKE_OBJECTS}
    new = {name: value for name, value in given.items() if name not in repeated}
    return Asked(preset, {**saved.options, **new}, saved.config)
