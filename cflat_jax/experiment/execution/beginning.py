"""Readies a run for its tasks: its first state, its place in them, its log and its tools."""

import time
from typing import NamedTuple

import jax

from cflat_jax.backends.hosts import is_first_host, on_all_hosts
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.execution.course import Course
from cflat_jax.experiment.execution.equipment import Tools, equip
from cflat_jax.experiment.execution.log import Log
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.models.backbones import Variables
from cflat_jax.progress import Progress
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.run_folder import RunFolder


class Origin(NamedTuple):
    """What follows from a run's seed and weights alone, however far the run has come."""

    variables: Variables
    """The backbone's first ones."""
    method_key: jax.Array
    tasks_key: jax.Array

    @classmethod
    def of(cls, plan: Plan) -> "Origin":
        backbone_key, *keys = jax.random.split(jax.random.key(plan.config.recipe.seed), 3)
        variables = plan.backbone.first_variables(backbone_key, plan.config.pipeline.shape)
        return cls(plan.backend.devices.place(variables), *keys)


def course_for(
    plan: Plan,
    folder: RunFolder,
    progress: Progress,
    callback: Callback | None,
    tools: Tools,
) -> Course:
    began = time.monotonic()
    origin = Origin.of(plan)
    if plan.stream.new_tasks:
        progress.note(_introduction(plan))
    first_state = plan.method.init(origin.variables, origin.method_key)
    position = plan.start.position(plan.method, first_state, progress)
    _refuse_disagreeing_hosts(position.checkpoint_number, plan.data_checksum)
    folder.begin(plan.manifest, position.history.curves)
    listeners: list[Callback] = [folder.add_row]
    if callback and is_first_host():
        listeners.append(callback)
    equipment = equip(plan, progress, folder.scratch, tools.reader)
    return Course(
        plan=plan,
        folder=folder,
        log=Log(position.history, listeners, began),
        equipment=equipment,
        new_trainer=tools.trainer,
        key=origin.tasks_key,
        first_state=first_state,
        state=position.state,
        saved=position.phases,
    )


def _refuse_disagreeing_hosts(*numbers: int) -> None:
    if any(len(set(on_all_hosts(number))) > 1 for number in numbers):
        raise ExperimentError("The hosts see different data or checkpoints. Share both folders.")


def _introduction(plan: Plan) -> str:
    config = plan.manifest.config
    count = plan.backend.devices.count
    devices = f", {count} devices" if count > 1 else ""
    devices += " with split weights" if plan.backend.devices.splits_weights else ""
    training = f" with {config['optimizer']}, seed {config['seed']}" if plan.steps else ""
    return (
        f"{config['method']} on {config['backbone']}{training}: "
        f"{len(plan.stream.train):,} training images, {plan.feed.name} "
        f"feed{devices}"
    )
