"""One run, from its options."""

import os
from typing import Any

from cflat_jax.backends.devices import is_first_host
from cflat_jax.experiment.learning import go_on
from cflat_jax.experiment.notes import announce
from cflat_jax.experiment.plan import Planner
from cflat_jax.experiment.resuming import merge
from cflat_jax.experiment.runner import execute
from cflat_jax.progress import Progress
from cflat_jax.results import Results
from cflat_jax.storage.manifest import Manifest


def run(
    *,
    preset: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Results:
    """Trains and evaluates one method with one optimizer, task by task.

    Args:
        preset: The name of one of the paper's experiments, or a TOML file. `options` override it.
        out: The run's folder. With None, nothing is written.
        progress: Whether to show progress on standard error.
        **options: The flags of `cflat run`, with underscores: `method="icarl", resume=True`.
            `data`, `method`, `backbone` and `base_optimizer` also take objects of your own.

    Raises:
        ExperimentError: For a wrong option or unusable data, before any training; or when
            training diverges or cannot be saved.
    """
    display = Progress(progress and is_first_host())
    output, preset, options, settled = asked = merge(Manifest, out, preset, options)
    if (saved := output.saved(Manifest)) and saved.continues:
        return go_on(saved.continues.run, None, asked, display)
    plan = Planner(preset, display, settled).plan(options)
    with output.claimed():
        announce([plan], display)
        return execute(plan, output, display)
