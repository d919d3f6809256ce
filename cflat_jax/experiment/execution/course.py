"""Takes a method through its tasks. After each one, it is tested and saved."""

import dataclasses
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from cflat_jax.data.online import Arrivals, taught_tasks
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.execution.equipment import Equipment
from cflat_jax.experiment.execution.log import Log
from cflat_jax.experiment.metrics import better_way
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.methods import Method
from cflat_jax.methods.core.abilities import HasParts, KeepsImages, its
from cflat_jax.methods.core.bank import WithBank
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.report.cells import Number
from cflat_jax.storage.checkpoints import History, leaf_names
from cflat_jax.storage.results import Stage
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.phases import Cost, SavedPhase, Snapshot, total_cost
from cflat_jax.training.trainer import Callbacks, Trainer


class Ending(NamedTuple):
    """What a method is left with after its last task."""

    state: object
    history: History
    kept_images: np.ndarray
    parameters: int


@dataclasses.dataclass
class Course:
    plan: Plan
    folder: RunFolder
    log: Log
    equipment: Equipment
    new_trainer: Callable[..., Trainer]
    key: jax.Array
    first_state: object
    """The method's, before all tasks."""
    state: object
    """The method's, after the last finished task."""
    saved: Sequence[SavedPhase]
    """What a checkpoint has of the training under way."""
    _trainer: Trainer | None = None
    """That of the training under way. With hidden tasks, one lasts for the whole run."""

    def finish(self) -> Ending:
        """Goes through the tasks that are left."""
        method = self.plan.method
        for task in self.plan.stream.tasks[self.log.tasks_done :]:
            if self.plan.config.stream.online:
                self._learn_online(task)
            else:
                self._learn(task)
            _check_layout(method, self.first_state, self.state, task.number + 1)
        kept_images = its(method, KeepsImages).kept_images(self.state)
        parameters = optax.tree.size(its(method, HasParts).model_parameters(self.state))
        return Ending(self.state, self._history(), kept_images, parameters)

    def _learn(self, task: Task) -> None:
        """Trains on all of the task, and then tests and saves."""
        trainer = self._trainer_for(task)
        state = self.state
        if task in self.plan.stream.new_tasks or isinstance(self.plan.method, WithBank):
            state = self._learned(state, trainer)
        self._end(task, state, self._tested(state, task), is_last_taught=True)

    def _learn_online(self, task: Task) -> None:
        """Pauses within the task for tests.

        At each pause the method learns from its start again, while the trainer goes on from the
        step that it has reached. So no test restarts the optimizer.
        """
        options = self.plan.config.stream
        taught = taught_tasks(self.plan.stream.tasks, options)[0] if options.hide_tasks else task
        trainer = self._trainer or self._trainer_for(taught)
        start = self.first_state if options.hide_tasks else self.state
        state = self.state
        tests_done = sum(row["task"] == task.number for row in self.log.online_tests)
        for given in self._arrivals.pauses(task)[tests_done:]:
            arrived = self._arrivals.arrived(task, given)
            if isinstance(self.plan.method, Untrained):
                state = self._with_latest_images(state, trainer, arrived)
            else:
                trainer.receive(given)
                state = self._learned(start, trainer)
            stages = self._tested(state, task)
            self.log.add_online_test(total_cost(trainer.finished), arrived, *stages)
        self._end(task, state, stages, is_last_taught=task.stop == taught.stop)

    def _with_latest_images(self, state: object, trainer: Trainer, arrived: int) -> object:
        """A method without steps can add to what it knows, so it reads no image twice."""
        order = self._arrivals.order
        before = max((row["arrived"] for row in self.log.online_tests), default=0)
        if arrived == before:
            return state
        trainer.receive(order[before:arrived])
        trainer.earlier_counts = Counter(trainer.labels[order[:before]].tolist())
        return self._learned(state, trainer)

    @functools.cached_property
    def _arrivals(self) -> Arrivals:
        recipe = self.equipment.setup.recipe
        return Arrivals.of(
            self.plan.stream, self.plan.config.stream, recipe.seed, recipe.batch_size
        )

    def _trainer_for(self, task: Task) -> Trainer:
        callbacks = Callbacks(self.log.add_row, self._save, self.folder.checkpoint_seconds)
        stream = self.plan.stream
        from_earlier: tuple[Any, ...] = ()
        if task.number == min(stream.earlier_tasks, len(stream.tasks) - 1):
            from_earlier = stream.revisited, stream.earlier_counts
        self._trainer = self.new_trainer(
            task, self.equipment.setup, callbacks, self.saved, *from_earlier
        )
        self.saved = ()
        return self._trainer

    def _learned(self, state: object, trainer: Trainer) -> object:
        key = jax.random.fold_in(self.key, trainer.task.number)
        return self.plan.method.learn(self._placed(state), trainer, key)

    def _placed(self, state: object) -> object:
        """Puts the state on the devices. NumPy arrays stay on the host."""
        place = self.plan.backend.devices.place
        return jax.tree.map(lambda x: place(x) if isinstance(x, jax.Array) else x, state)

    def _tested(self, state: object, task: Task) -> tuple[Stage, Stage | None]:
        state = jax.block_until_ready(self._placed(state))
        began = time.perf_counter()
        stages = self.equipment.scorer(state, task)
        self.log.add_cost(Cost(eval_seconds=time.perf_counter() - began))
        return stages

    def _end(
        self, task: Task, state: object, stages: tuple[Stage, Stage | None], is_last_taught: bool
    ) -> None:
        """`is_last_taught` says that the method's training ends with this task."""
        assert self._trainer
        training = total_cost(self._trainer.finished)
        way = better_way(*stages, self.plan.stream.is_cross_validated)
        self.log.end_task(training, *stages, way)
        if is_last_taught:
            self.log.add_cost(training)
            self._trainer = None
        self.state = self._placed(state)
        self._save(self._trainer.paused if self._trainer else ())
        self.equipment.setup.progress.note(self._outcome(task, stages[0]))

    def _save(self, phases: Sequence[Snapshot]) -> None:
        self.folder.save_checkpoint(self._history(), self.state, phases)

    def _history(self) -> History:
        return self.log.history(self.plan.backend.peak_bytes())

    def _outcome(self, task: Task, stage: Stage) -> str:
        stream = self.plan.stream
        if stream.earlier_tasks and not math.isnan(stage.new):
            found = f"new {Number(stage.new, suffix='%')}, old {Number(stage.old, suffix='%')}"
        else:
            classes = len({*stream.label_names[: task.stop]} - {None})
            tested = sum(not math.isnan(accuracy) for accuracy in stage.by_class)
            some = f"{tested} of " if 0 < tested < classes else ""
            found = f"{Number(stage.pooled, suffix='%')} on {some}{classes} classes"
        return f"  task {task.number + 1}/{len(stream.tasks)}: {found}"


def _check_layout(method: Method, first_state: object, state: object, tasks_done: int) -> None:
    """Found now, a wrong layout costs one task. Found on resuming, it would cost the run."""
    if leaf_names(state) != leaf_names(method.layout(first_state, tasks_done)):
        raise ExperimentError(
            f"The state of {type(method).__name__} has changed its tree structure, so no "
            "checkpoint could be loaded into it. Describe that in the method's `layout`."
        )
