"""One run, from its options."""

import os
from typing import Any

from cflat_jax.backends.devices import is_first_host
from cflat_jax.experiment.learning import go_on
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.plan import Planner
from cflat_jax.experiment.resuming import merge
from cflat_jax.experiment.runner import execute
from cflat_jax.progress import Progress
from cflat_jax.storage.results import Results
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.manifest import Manifest


def run(
    *,
    preset: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Results:
    """Trains and evaluates one method with one optimizer, task by task.

    Args:
        preset: The name of one of the paper's experiments, a TOML file, or a JSON file of PILOT's.
            `options` override it.
        out: The run's folder. With None, nothing is written.
        progress: Whether to show progress on standard error.
        callback: Gets each row of the curves as a dictionary, after an epoch or a task.
        **options: The flags of `cflat run`, with underscores: `method="icarl", resume=True`.
            `data`, `method`, `backbone`, `optimizer` and `base_optimizer` also take objects of
            your own.

    Raises:
        ExperimentError: For a wrong option or unusable data, before any training; or when
            training diverges or cannot be saved.
    """
    display = Progress(progress and is_first_host())
    output, preset, options, settled = asked = merge(Manifest, out, preset, options, callback)
    if (saved := output.saved(Manifest)) and saved.continues:
        return go_on(saved.continues.run, None, asked, display)
    plan = Planner(preset, display, settled).plan(options)
    with output.claimed():
        announce([plan], display)
        return execute(plan, output, display)
