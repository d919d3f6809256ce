"""One run, from its options: on its own, or after a run that is finished."""

import os
from typing import Any

from cflat_jax.backends.devices import is_first_host
from cflat_jax.config.schema import SavingOptions
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.log import checked_callback
from cflat_jax.experiment.planning.asking import Asked, asked_of_run
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.experiment.runner import execute
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import is_method
from cflat_jax.models.own import is_own
from cflat_jax.options import within, without
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.results import Results
from cflat_jax.storage.run_folder import RunFolder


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
    callback = checked_callback(callback)
    saving = within(options, SavingOptions)
    given = without(options, SavingOptions)
    folder = RunFolder(out, saving)
    continues = folder.saved.continues if folder.saved else None
    if continues and folder.results and not (given or preset) and _stands_alone(folder):
        display.note(f"{folder.path} is finished already")
        return folder.results
    asked = asked_of_run(folder, preset, given)
    earlier = _earlier(continues.run, continues.old_data, asked, display) if continues else None
    return _carry_out(asked, folder, earlier, display, callback)


def learn(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    old_data: Any = None,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Results:
    """Takes a finished run through the classes or domains of new data, as a new run.

    Args:
        run: The finished run's folder, which is only read.
        out: The new run's folder. Once finished, it needs neither `run` nor any image.
        old_data: The earlier data, if it has moved; or any test images of the known classes.
        progress: Whether to show progress on standard error.
        callback: Gets each row of the curves as a dictionary, after an epoch or a task.
        **options: `data`, and any other options of `run`, which replace the finished run's. A
            method, backbone or optimizer of your own has to be passed again.
    """
    display = Progress(progress and is_first_host())
    callback = checked_callback(callback)
    saving = within(options, SavingOptions)
    given = without(options, SavingOptions)
    if out is not None:
        _refuse_overlap(run, out, saving)
    folder = RunFolder(out, saving)
    continues = folder.saved.continues if folder.saved else None
    if folder.begun and not continues:
        raise ExperimentError(f"{out} holds a run that continues no other. Choose another --out.")
    if continues and old_data is None:
        old_data = continues.old_data
    asked = asked_of_run(folder, given.pop("preset", None), given)
    return _carry_out(asked, folder, _earlier(run, old_data, asked, display), display, callback)


def _refuse_overlap(
    run: str | os.PathLike[str], out: str | os.PathLike[str], saving: dict[str, Any]
) -> None:
    earlier = user_path(run).resolve()
    later = user_path(out).resolve()
    if later.is_relative_to(earlier):
        raise ExperimentError(f"{run} is to stay as it is. Choose an --out outside it.")
    if saving.get("overwrite") and earlier.is_relative_to(later):
        raise ExperimentError(f"{run} is to stay as it is. Choose an --out that does not hold it.")


def _stands_alone(folder: RunFolder) -> bool:
    """Says whether what a run continued is gone, which is its right once it is finished."""
    assert folder.saved and folder.saved.continues
    paths = [folder.saved.continues.run, folder.saved.config["data"]]
    return not all(user_path(path).exists() for path in paths)


def _earlier(
    run: str | os.PathLike[str], old_data: object, asked: Asked, progress: Progress
) -> Earlier:
    if asked.preset is not None:
        raise ExperimentError("Later tasks take their run's options, and flags; not a --preset.")
    if "data" not in asked.options:
        raise ExperimentError("Give the new images as --data.")
    method = asked.options.get("method")
    backbone = asked.options.get("backbone")
    own_method = method if is_method(method) else None
    own_backbone = backbone if is_own(backbone) else None
    return Earlier(SavedRun.open(run, own_method, own_backbone, progress), old_data, progress)


def _carry_out(
    asked: Asked,
    folder: RunFolder,
    earlier: Earlier | None,
    progress: Progress,
    callback: Callback | None,
) -> Results:
    begun = [folder.begun] if folder.begun else []
    planner = Planner(asked.preset, progress, asked.settled, begun)
    plan = planner.plan(asked.options, folder=folder, earlier=earlier)
    with folder.claimed():
        announce([plan], progress)
        return execute(plan, folder, progress, callback)
