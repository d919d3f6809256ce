"""A single run, from its options: on its own, or after a run that is finished."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import jax

from cflat_jax.backends.hosts import is_first_host
from cflat_jax.config.schema import TAKE_OBJECTS, SavingOptions, Values
from cflat_jax.data.changes import Changes
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.execution.estimating import Estimator, announce_cost
from cflat_jax.experiment.execution.log import checked_callback
from cflat_jax.experiment.execution.runner import execute
from cflat_jax.experiment.planning.asking import Asked, asked_of_run
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import is_method
from cflat_jax.models.own import is_own
from cflat_jax.options import within, without
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage import products
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.in_place import updating
from cflat_jax.storage.manifest import Continuation, Manifest
from cflat_jax.storage.results import Planned, Results
from cflat_jax.storage.run_folder import RunFolder


class _Continuing(NamedTuple):
    """What `learn` is given besides options."""

    old_data: object
    sync: bool
    relearn: list[str]

    @classmethod
    def of(cls, saved: Continuation) -> "_Continuing":
        return cls(saved.old_data, saved.sync, saved.relearn)


@overload
def run(*, dry_run: Literal[True], **options: Any) -> Planned: ...
@overload
def run(**options: Any) -> Results: ...
def run(
    *,
    preset: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Results | Planned:
    """Trains and evaluates one method with one optimizer, task by task.

    For your own images, `data` is all that it needs: it chooses the backbone and the method.

    Args:
        preset: The name of one of the paper's experiments, a TOML file, or a JSON file of PILOT's.
            `options` override it.
        out: The run's folder. With None, nothing is written.
        dry_run: Only time a few steps and passes, and return what the run would cost.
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
    if continues and folder.results and not (given or preset or dry_run) and _stands_alone(folder):
        display.note(f"{folder.path} is finished already")
        return folder.results
    asked = asked_of_run(folder, preset, given)
    earlier = None
    if continues:
        earlier = _earlier(continues.run, asked, display, _Continuing.of(continues))
    plan = _planned(asked, folder, earlier, display)
    if dry_run:
        announce([plan], display)
        with display.bar("estimating the cost", None):
            return Estimator().of(plan, "", folder)
    return _carry_out(plan, folder, display, callback)


@overload
def learn(run: str | os.PathLike[str], *, dry_run: Literal[True], **options: Any) -> Changes: ...
@overload
def learn(run: str | os.PathLike[str], **options: Any) -> Results: ...
def learn(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    sync: bool = False,
    in_place: bool = False,
    relearn: str | Iterable[str] = (),
    old_data: object = None,
    dry_run: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> Results | Changes:
    """Takes a finished run through new or changed data, as a new run.

    It knows the run's images by their content, and so finds renamed classes and relabelled images.
    If nothing has changed, the new run is like the old one.

    Args:
        run: The finished run's folder, which is only read unless it is updated `in_place`.
        out: The new run's folder. Once finished, it needs neither `run` nor any image.
        sync: Also remove the images and classes that the data lacks. Otherwise they stay learned.
        in_place: Replace `run` itself, once the new run is whole.
        relearn: Classes that `forget` has removed, and that are to be learned again.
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
    how = _Continuing(old_data, sync, _names(relearn))
    if in_place and (out is not None or saving):
        raise ExperimentError("--in-place takes no --out, and no option about saving.")
    if dry_run:
        return _changes(_later_plan(run, RunFolder(), given, display, how))
    if in_place:
        return _learn_in_place(user_path(run), given, display, callback, how)
    folder = _later_folder(run, out, saving)
    return _carry_out(_later_plan(run, folder, given, display, how), folder, display, callback)


def _later_plan(
    run: str | os.PathLike[str],
    folder: RunFolder,
    given: dict[str, Any],
    progress: Progress,
    how: _Continuing,
) -> Plan:
    continues = folder.saved.continues if folder.saved else None
    if folder.begun and not continues:
        raise ExperimentError(
            f"{folder.path} holds a run that continues no other. Choose another --out."
        )
    if continues:
        pairs = zip(how, _Continuing.of(continues), strict=True)
        how = _Continuing._make(given_now or saved for given_now, saved in pairs)
    asked = asked_of_run(folder, given.pop("preset", None), given)
    return _planned(asked, folder, _earlier(run, asked, progress, how), progress)


def _changes(plan: Plan) -> Changes:
    assert plan.edit
    return plan.edit.changes


def _learn_in_place(
    run: Path,
    given: dict[str, Any],
    progress: Progress,
    callback: Callback | None,
    how: _Continuing,
) -> Results:
    if jax.process_count() > 1:
        raise ExperimentError("--in-place is for a single host. Give --out instead.")
    Manifest.load(run)  # Nothing is to be written in any other folder.
    with updating(run) as scratch:
        folder = RunFolder(scratch)
        plan = _later_plan(run, folder, given, progress, how)
        if _changes(plan).deleted and not len(plan.table_before):
            raise ExperimentError(
                f"--data has none of the images that {run} has learned, so all of them would be "
                "lost. If that is meant, save the new run elsewhere, with --out."
            )
        results = _carry_out(plan, folder, progress, callback, "give the same command again")
    if stale := [name for name in products.PRODUCTS if (run / name).is_dir()]:
        progress.note(f"note: these are still of the earlier model: {', '.join(stale)}")
    return results


def _names(classes: str | Iterable[str]) -> list[str]:
    return [classes] if isinstance(classes, str) else [str(name) for name in classes]


def forget(
    run: str | os.PathLike[str],
    classes: str | Iterable[str],
    *,
    out: str | os.PathLike[str] | None = None,
    old_data: object = None,
    progress: bool = True,
    **options: Any,
) -> Results:
    """Makes a new run that never predicts these classes, and has none of their images.

    `learn` then leaves them out of its data, until it is told to `relearn` them.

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
    names = _names(classes)
    if not names:
        raise ExperimentError("Name a class to forget.")
    for name in options:
        if name == "data" or name not in (*TAKE_OBJECTS, "overwrite"):
            raise ExperimentError(f"forget has no option {name!r}.")
    folder = _later_folder(run, out, within(options, SavingOptions))
    asked = Asked(None, without(options, SavingOptions), {})
    earlier = Earlier(_saved(run, asked, display), old_data, display, names)
    plan = _planned(asked, folder, earlier, display)
    return _carry_out(plan, folder, display, None, "give the same command again, with --overwrite")


def _later_folder(
    run: str | os.PathLike[str], out: str | os.PathLike[str] | None, saving: Values
) -> RunFolder:
    if out is not None:
        _refuse_overlap(run, out, saving)
    return RunFolder(out, saving)


def _refuse_overlap(
    run: str | os.PathLike[str], out: str | os.PathLike[str], saving: Values
) -> None:
    earlier = user_path(run).resolve()
    later = user_path(out).resolve()
    if later.is_relative_to(earlier):
        raise ExperimentError(
            f"{run} is to stay as it is. Choose an --out outside it. `learn` also has --in-place."
        )
    if saving.get("overwrite") and earlier.is_relative_to(later):
        raise ExperimentError(f"{run} is to stay as it is. Choose an --out that does not hold it.")


def _stands_alone(folder: RunFolder) -> bool:
    """Says whether what a run continued is gone, which is its right once it is finished."""
    assert folder.saved and folder.saved.continues
    if "data" not in folder.saved.options:  # It has only forgotten classes.
        return True
    if folder.path and user_path(folder.saved.continues.run).resolve() == folder.path.resolve():
        return True
    paths = [folder.saved.continues.run, folder.saved.config["data"]]
    return not all(user_path(path).exists() for path in paths)


def _earlier(
    run: str | os.PathLike[str], asked: Asked, progress: Progress, how: _Continuing
) -> Earlier:
    if asked.preset is not None:
        raise ExperimentError("Later tasks take their run's options, and flags; not a --preset.")
    if "data" not in asked.options:
        raise ExperimentError("Give the new images as --data.")
    return Earlier(_saved(run, asked, progress), progress=progress, **how._asdict())


def _saved(run: str | os.PathLike[str], asked: Asked, progress: Progress) -> SavedRun:
    method = asked.options.get("method")
    backbone = asked.options.get("backbone")
    own_method = method if is_method(method) else None
    own_backbone = backbone if is_own(backbone) else None
    return SavedRun.open(run, own_method, own_backbone, progress)


def _planned(asked: Asked, folder: RunFolder, earlier: Earlier | None, progress: Progress) -> Plan:
    begun = [folder.begun] if folder.begun else []
    planner = Planner(asked.preset, progress, asked.settled, begun)
    return planner.plan(asked.options, folder=folder, earlier=earlier, is_alone=True)


def _carry_out(
    plan: Plan,
    folder: RunFolder,
    progress: Progress,
    callback: Callback | None,
    again: str = "pass --resume",
) -> Results:
    with folder.claimed(again):
        announce([plan], progress)
        announce_cost(plan, folder, progress)
        return execute(plan, folder, progress, callback)
