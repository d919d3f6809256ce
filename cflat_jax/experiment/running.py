"""One run, from its options: on its own, or after a run that is finished."""

import os
from collections.abc import Iterable
from typing import Any, Literal, overload

from cflat_jax.backends.hosts import is_first_host
from cflat_jax.config.schema import TAKE_OBJECTS, SavingOptions
from cflat_jax.data.changes import Changes
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.log import checked_callback
from cflat_jax.experiment.planning.asking import Asked, asked_of_run
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.plan import Plan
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

    For your own images, `data` is all that it needs: it chooses the backbone and the method.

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
    return _carry_out(_planned(asked, folder, earlier, display), folder, display, callback)


@overload
def learn(run: str | os.PathLike[str], *, dry_run: Literal[True], **options: Any) -> Changes: ...
@overload
def learn(run: str | os.PathLike[str], **options: Any) -> Results: ...
def learn(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    old_data: Any = None,
    dry_run: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Results | Changes:
    """Takes a finished run through new or changed data, as a new run.

    It knows the run's images by their content, and so finds renamed classes and relabelled images.
    Those that the data lacks stay learned.

    Args:
        run: The finished run's folder, which is only read.
        out: The new run's folder. Once finished, it needs neither `run` nor any image.
        old_data: The earlier data, if it has moved; or any test images of the known classes.
        dry_run: Only return what has changed, and write nothing.
        progress: Whether to show progress on standard error.
        callback: Gets each row of the curves as a dictionary, after an epoch or a task.
        **options: `data`, and any other options of `run`, which replace the finished run's. A
            method, backbone or optimizer of your own has to be passed again.
    """
    display = Progress(progress and is_first_host())
    callback = checked_callback(callback)
    saving = within(options, SavingOptions)
    given = without(options, SavingOptions)
    folder = RunFolder() if dry_run else _later_folder(run, out, saving)
    continues = folder.saved.continues if folder.saved else None
    if folder.begun and not continues:
        raise ExperimentError(f"{out} holds a run that continues no other. Choose another --out.")
    if continues and old_data is None:
        old_data = continues.old_data
    asked = asked_of_run(folder, given.pop("preset", None), given)
    plan = _planned(asked, folder, _earlier(run, old_data, asked, display), display)
    assert plan.revision
    if dry_run:
        return plan.revision.changes
    if plan.revision.changes.is_empty and not plan.stream.new_tasks:
        raise ExperimentError("The run has met every training image of --data. Give new ones.")
    return _carry_out(plan, folder, display, callback)


def forget(
    run: str | os.PathLike[str],
    classes: str | Iterable[str],
    *,
    out: str | os.PathLike[str] | None = None,
    old_data: Any = None,
    progress: bool = True,
    **options: Any,
) -> Results:
    """Makes a new run that never predicts these classes, and has none of their images.

    The results' `changes.still_in_weights` names those on which the weights were trained. For the
    others, the new run is as if it had never learned them.

    Args:
        run: The finished run's folder, which is only read, and so still holds the classes.
        classes: Their names.
        out: The new run's folder.
        old_data: As for `learn`, to test what is left.
        progress: Whether to show progress on standard error.
        **options: `overwrite`, and any method, backbone or optimizer of your own.
    """
    display = Progress(progress and is_first_host())
    names = [classes] if isinstance(classes, str) else [str(name) for name in classes]
    if not names:
        raise ExperimentError("Name a class to forget.")
    for name in options:
        if name == "data" or name not in (*TAKE_OBJECTS, "overwrite"):
            raise ExperimentError(f"forget has no option {name!r}.")
    folder = _later_folder(run, out, within(options, SavingOptions))
    asked = Asked(None, without(options, SavingOptions), {})
    earlier = Earlier(_saved(run, asked, display), old_data, display, names)
    return _carry_out(_planned(asked, folder, earlier, display), folder, display, None)


def _later_folder(
    run: str | os.PathLike[str], out: str | os.PathLike[str] | None, saving: dict[str, Any]
) -> RunFolder:
    if out is not None:
        _refuse_overlap(run, out, saving)
    return RunFolder(out, saving)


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
    if "data" not in folder.saved.options:  # It has only forgotten classes.
        return True
    paths = [folder.saved.continues.run, folder.saved.config["data"]]
    return not all(user_path(path).exists() for path in paths)


def _earlier(
    run: str | os.PathLike[str], old_data: object, asked: Asked, progress: Progress
) -> Earlier:
    if asked.preset is not None:
        raise ExperimentError("Later tasks take their run's options, and flags; not a --preset.")
    if "data" not in asked.options:
        raise ExperimentError("Give the new images as --data.")
    return Earlier(_saved(run, asked, progress), old_data, progress)


def _saved(run: str | os.PathLike[str], asked: Asked, progress: Progress) -> SavedRun:
    method = asked.options.get("method")
    backbone = asked.options.get("backbone")
    own_method = method if is_method(method) else None
    own_backbone = backbone if is_own(backbone) else None
    return SavedRun.open(run, own_method, own_backbone, progress)


def _planned(asked: Asked, folder: RunFolder, earlier: Earlier | None, progress: Progress) -> Plan:
    begun = [folder.begun] if folder.begun else []
    planner = Planner(asked.preset, progress, asked.settled, begun)
    return planner.plan(asked.options, folder=folder, earlier=earlier, may_choose=True)


def _carry_out(
    plan: Plan, folder: RunFolder, progress: Progress, callback: Callback | None
) -> Results:
    with folder.claimed():
        announce([plan], progress)
        return execute(plan, folder, progress, callback)
