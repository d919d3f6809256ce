"""Takes one method with one optimizer through the tasks of its plan."""

import contextlib

from cflat_jax.experiment.execution.beginning import course_for
from cflat_jax.experiment.execution.equipment import Tools
from cflat_jax.experiment.execution.outcome import outcome_of
from cflat_jax.experiment.execution.yardstick import class_means_last
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.progress import Progress
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.results import Results
from cflat_jax.storage.run_folder import RunFolder


def execute(
    plan: Plan, folder: RunFolder, progress: Progress, callback: Callback | None = None
) -> Results:
    """Carries out a plan that was made for this folder, which has to be claimed."""
    if folder.results:
        progress.note(f"{folder.path} is finished already")
        return folder.results
    with plan.backend.active(), contextlib.closing(folder):
        return go_through(plan, folder, progress, callback, Tools())


def go_through(
    plan: Plan, folder: RunFolder, progress: Progress, callback: Callback | None, tools: Tools
) -> Results:
    course = course_for(plan, folder, progress, callback, tools)
    ending = course.finish()
    floor = class_means_last(course.equipment, ending.history.cost.images)
    results, table = outcome_of(plan, ending, floor)
    folder.finish(results, table, plan.config.pipeline.shape)
    return results
