"""Says what a run will cost, by going through it with a sample of its steps and passes."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Sequence

from cflat_jax.backends.hosts import on_any_host
from cflat_jax.data.table import Table
from cflat_jax.experiment.execution.equipment import Tools
from cflat_jax.experiment.execution.runner import go_through
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.start import Resumed
from cflat_jax.progress import Progress
from cflat_jax.report.costs import cost_sentence
from cflat_jax.storage import arrays
from cflat_jax.storage.checkpoints import History
from cflat_jax.storage.results import Planned, Results
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.features import Rows
from cflat_jax.training.phases import Snapshot
from cflat_jax.training.sampling import SamplingReader, SamplingTrainer, Tally, bytes_of

_PATIENCE_SECONDS = 30
_OF_A_REPEAT = ("seed", "order_seed", "split_seed", "class_order")
_CHECKPOINTS_WHILE_SAVING = arrays.KEPT + 1


@dataclasses.dataclass
class Estimator:
    """Its runs share compiled programs and features, as those of a comparison do."""

    tally: Tally = dataclasses.field(default_factory=Tally)
    features: dict[str, Rows] = dataclasses.field(default_factory=dict)
    """These are made up, so no real run may get them."""
    repeats: dict[str, list[Planned]] = dataclasses.field(default_factory=dict)
    largest_step: int = 0

    def of(self, plan: Plan, name: str, folder: RunFolder, patience: float = math.inf) -> Planned:
        """After `patience` seconds, it takes the remaining tasks to be like the last one."""
        config = plan.manifest.config
        if folder.results:
            return Planned(name, config["optimizer"], plan.steps, is_finished=True)
        kind = ascii({option: v for option, v in config.items() if option not in _OF_A_REPEAT})
        alike = [] if isinstance(plan.start, Resumed) else self.repeats.setdefault(kind, [])
        # The second costs less than the first, which compiles. All further ones are like it.
        if len(alike) < 2:
            alike.append(self._sampled(plan, folder.saving.checkpoints, patience))
        return dataclasses.replace(alike[-1], run=name, steps=plan.steps)

    def _sampled(self, plan: Plan, is_saved: bool, patience: float) -> Planned:
        plan = dataclasses.replace(plan, features=self.features)
        tools = Tools(
            functools.partial(SamplingReader, tally=self.tally),
            functools.partial(SamplingTrainer, tally=self.tally),
        )
        meter = _Meter(self.tally, len(plan.stream.tasks), patience)
        with contextlib.suppress(_OutOfPatience), plan.backend.active():
            go_through(plan, meter, Progress(False), None, tools)

        # The process's peak may be that of an earlier run, whose step was larger.
        self.largest_step = max(self.largest_step, meter.step_bytes)
        peak = plan.backend.peak_bytes() or self.largest_step
        return Planned(
            run="",
            optimizer=plan.manifest.config["optimizer"],
            steps=plan.steps,
            seconds=meter.seconds + meter.seconds_beyond,
            memory_bytes=max(peak - self.largest_step, 0) + meter.step_bytes,
            disk_bytes=(meter.final_bytes + meter.exemplar_bytes) * is_saved,
            peak_disk_bytes=_CHECKPOINTS_WHILE_SAVING * meter.most_bytes * is_saved,
        )


class _OutOfPatience(Exception):
    pass


class _Meter(RunFolder):
    """A folder that measures what it is given, and saves nothing."""

    def __init__(self, tally: Tally, tasks: int, patience: float) -> None:
        super().__init__()
        self._tally = tally
        self._tasks = tasks
        self._patience = patience
        self._began = time.perf_counter()
        self._skipped_before = tally.skipped_seconds
        self._compiled_before = tally.compile_seconds
        self._task_ends: list[float] = []
        self.seconds_beyond = 0.0
        self.step_bytes = self.final_bytes = self.most_bytes = self.exemplar_bytes = 0

    @property
    def seconds(self) -> float:
        """What the run would have taken so far."""
        skipped = self._tally.skipped_seconds - self._skipped_before
        return time.perf_counter() - self._began + skipped

    def save_checkpoint(
        self, history: History, state: object, phases: Sequence[Snapshot] = ()
    ) -> None:
        """It is called after each task."""
        of_phases = (phase.cost.step_bytes for phase, _ in phases)
        self.step_bytes = max(self.step_bytes, history.cost.step_bytes, *of_phases)
        self.final_bytes = bytes_of(state)
        self.most_bytes = max(self.most_bytes, self.final_bytes + self._tally.carry_bytes)

        self._task_ends.append(self.seconds)
        compiling = self._tally.compile_seconds - self._compiled_before
        spent = time.perf_counter() - self._began - compiling
        left = self._tasks - len(history.stages)
        if on_any_host(left > 0 and len(self._task_ends) > 1 and spent > self._patience):
            self.seconds_beyond = left * (self._task_ends[-1] - self._task_ends[-2])
            raise _OutOfPatience

    def finish(self, results: Results, table: Table, shape: tuple[int, ...]) -> None:
        self.exemplar_bytes = len(table.exemplars) * math.prod(shape)


def announce_cost(plan: Plan, folder: RunFolder, progress: Progress) -> None:
    """Says what a long run will cost. A short one would only be held up by that."""
    stream = plan.stream
    inputs = plan.steps * plan.config.recipe.batch_size + len(stream.train) + len(stream.test)
    is_long = inputs * math.prod(plan.config.pipeline.shape) >= plan.backend.long_work
    if not on_any_host(is_long and progress.enabled and not folder.results):
        return
    if plan.backend.devices.platform == "cpu":
        progress.note("note: JAX has found no GPU or TPU, so this long run takes the CPU")
    # Any real fault shows in the run itself. One that made-up features cause must not stop it.
    with contextlib.suppress(Exception), progress.bar("  estimating the cost", None):
        progress.note(cost_sentence(Estimator().of(plan, "", folder, _PATIENCE_SECONDS)))
