"""One task of a run: the method learns it, is tested, and is saved."""

import dataclasses
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax

from cflat_jax.data.online import Arrivals, taught_tasks
from cflat_jax.data.stream import Task
from cflat_jax.experiment.log import Log
from cflat_jax.experiment.metrics import better_way
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.scoring import Scorer
from cflat_jax.methods.core.bank import WithBank
from cflat_jax.methods.core.untrained import Untrained
from cflat_jax.report.cells import Number
from cflat_jax.storage.results import Stage
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.phases import Cost, SavedPhase, Snapshot, total_cost
from cflat_jax.training.trainer import Callbacks, Setup, Trainer


@dataclasses.dataclass
class Run:
    plan: Plan
    folder: RunFolder
    log: Log
    setup: Setup
    scorer: Scorer
    new_trainer: Callable[..., Trainer]
    state: Any
    """The method's, after the last finished task."""
    saved: Sequence[SavedPhase]
    """What a checkpoint has of the training under way."""
    _trainer: Trainer | None = None
    """That of the training under way. With hidden tasks, one lasts for the whole run."""

    def learn(self, task: Task, key: jax.Array) -> None:
        """Trains on all of the task, and then tests and saves."""
        trainer = self._trainer_for(task)
        state = self.state
        if task in self.plan.stream.new_tasks or isinstance(self.plan.method, WithBank):
            state = self._learned(state, trainer, key)
        self._end(task, state, self._tested(state, task), is_last_taught=True)

    def learn_online(self, task: Task, first_state: Any, key: jax.Array) -> None:
        """Pauses within the task for tests.

        At each pause the method learns from its start again, while the trainer goes on from the
        step that it has reached. So no test restarts the optimizer.
        """
        options = self.plan.config.stream
        taught = taught_tasks(self.plan.stream.tasks, options)[0] if options.hide_tasks else task
        trainer = self._trainer or self._trainer_for(taught)
        start = first_state if options.hide_tasks else self.state
        state = self.state
        tests_done = sum(row["task"] == task.number for row in self.log.online_tests)
        for given in self._arrivals.pauses(task)[tests_done:]:
            arrived = self._arrivals.arrived(task, given)
            if isinstance(self.plan.method, Untrained):
                state = self._with_latest_images(state, trainer, arrived, key)
            else:
                trainer.receive(given)
                state = self._learned(start, trainer, key)
            stages = self._tested(state, task)
            self.log.add_online_test(total_cost(trainer.finished), arrived, *stages)
        self._end(task, state, stages, is_last_taught=task.stop == taught.stop)

    def _with_latest_images(
        self, state: Any, trainer: Trainer, arrived: int, key: jax.Array
    ) -> Any:
        """A method without steps can add to what it knows, so it reads no image twice."""
        order = self._arrivals.order
        before = max((row["arrived"] for row in self.log.online_tests), default=0)
        if arrived == before:
            return state
        trainer.receive(order[before:arrived])
        trainer.earlier_counts = Counter(trainer.labels[order[:before]].tolist())
        return self._learned(state, trainer, key)

    @functools.cached_property
    def _arrivals(self) -> Arrivals:
        recipe = self.setup.recipe
        return Arrivals.of(
            self.plan.stream, self.plan.config.stream, recipe.seed, recipe.batch_size
        )

    def _trainer_for(self, task: Task) -> Trainer:
        callbacks = Callbacks(self.log.add_row, self._save, self.folder.checkpoint_seconds)
        stream = self.plan.stream
        from_earlier: tuple[Any, ...] = ()
        if task.number == min(stream.earlier_tasks, len(stream.tasks) - 1):
            from_earlier = stream.revisited, stream.earlier_counts
        self._trainer = self.new_trainer(task, self.setup, callbacks, self.saved, *from_earlier)
        self.saved = ()
        return self._trainer

    def _learned(self, state: Any, trainer: Trainer, key: jax.Array) -> Any:
        key = jax.random.fold_in(key, trainer.task.number)
        return self.plan.method.learn(self._placed(state), trainer, key)

    def _placed(self, state: Any) -> Any:
        """Puts the state on the devices. NumPy arrays stay on the host."""
        place = self.plan.backend.devices.place
        return jax.tree.map(lambda x: place(x) if isinstance(x, jax.Array) else x, state)

    def _tested(self, state: Any, task: Task) -> tuple[Stage, Stage | None]:
        state = jax.block_until_ready(self._placed(state))
        began = time.perf_counter()
        stages = self.scorer(state, task)
        self.log.add_cost(Cost(eval_seconds=time.perf_counter() - began))
        return stages

    def _end(
        self, task: Task, state: Any, stages: tuple[Stage, Stage | None], is_last_taught: bool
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
        self.setup.progress.note(self._outcome(task, stages[0]))

    def _save(self, phases: Sequence[Snapshot]) -> None:
        self.folder.save_checkpoint(self.log.history(), self.state, phases)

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
