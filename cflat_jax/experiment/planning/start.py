"""Where a run takes up its tasks: at the beginning, at a checkpoint, or after an earlier run."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from cflat_jax.data.editing import Edit
from cflat_jax.experiment.trained.saved_run import SavedRun
from cflat_jax.methods import Method
from cflat_jax.methods.core.abilities import Forgets, KeepsImages, its
from cflat_jax.methods.core.bank import WithBank
from cflat_jax.progress import Progress
from cflat_jax.storage.checkpoints import History
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.phases import SavedPhase
from cflat_jax.wording import counted


class Position(NamedTuple):
    state: object
    """The method's, after the tasks that the history has."""
    history: History
    phases: Sequence[SavedPhase] = ()
    """What has been done of the next task."""
    checkpoint_number: int = 0


@dataclasses.dataclass(frozen=True)
class New:
    def position(self, method: Method, first_state: object, progress: Progress) -> Position:
        return Position(first_state, History())


@dataclasses.dataclass(frozen=True)
class Resumed:
    folder: RunFolder

    def position(self, method: Method, first_state: object, progress: Progress) -> Position:
        checkpoint = self.folder.newest_checkpoint(progress)
        history = checkpoint.history
        tasks_done = len(history.stages)
        state = checkpoint.state(method.layout(first_state, tasks_done))
        steps = sum(phase.cost.steps for phase in history.phases)
        progress.note(
            f"  resuming after {counted(tasks_done, 'task')} and {counted(steps, 'step')}"
        )
        return Position(state, history, checkpoint.phases(), int(checkpoint.path.name))


@dataclasses.dataclass(frozen=True)
class Later:
    run: SavedRun
    edit: Edit

    def position(self, method: Method, first_state: object, progress: Progress) -> Position:
        """Accuracies carry over, but costs and curves begin anew."""
        state = self.run.state
        if self.edit.is_dropped.any():
            state = its(self.run.method, KeepsImages).without_images(state, self.edit.is_dropped)
        state = method.grown(state, method.layout(first_state, len(self.run.seen)))
        names = zip(self.run.manifest.label_names, self.edit.table.names, strict=True)
        forgotten = [n for n, (old, new) in enumerate(names) if old is not None and new is None]
        if forgotten:
            state = its(method, Forgets).forget(state, forgotten)
        if isinstance(method, WithBank):
            state = method.within(state, self.edit.table)
        # Without a new task, the last one is tested again.
        done = min(len(self.run.seen), len(method.tasks) - 1)
        earlier = self.run.history
        history = History(
            stages=earlier.stages[:done], nearest_mean_stages=earlier.nearest_mean_stages[:done]
        )
        return Position(state, history)


Start: TypeAlias = New | Resumed | Later
"""Its `position` reads the arrays, so a comparison can hold the plans of all its runs."""
