"""Carries out a grid of runs, in this process or through an executor. One may fail alone."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from cflat_jax.experiment.execution.estimating import Estimator
from cflat_jax.experiment.execution.outcome import options_of
from cflat_jax.experiment.grid.attempt import Order, attempt, attempt_elsewhere
from cflat_jax.experiment.grid.jobs import Arms, Finished, Job, Jobs, Outcome, in_turns, message_of
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.storage.comparison_folder import ComparisonFolder
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.manifest import Request
from cflat_jax.storage.results import Comparison, Planned, Results
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.wording import counted


class Grid(Protocol):
    """What a comparison and a table of the paper each tell the driver."""

    @property
    def request(self) -> Request | None:
        """What the folder needs to resume the grid without being told its options again."""

    @property
    def chosen(self) -> Collection[str] | None:
        """The options that came from the user, if not all that the jobs have."""

    @property
    def needs_fresh_processes(self) -> bool: ...

    def certain_jobs(self) -> Jobs:
        """Returns the jobs that are known before anything has run."""

    def likely_jobs(self) -> Jobs:
        """Returns stand-ins for the jobs that depend on results."""

    def carry_out(self, run: Callable[[Arms], Finished]) -> Comparison: ...

    def plot(self, comparison: Comparison) -> bytes | None: ...


@dataclasses.dataclass(frozen=True)
class Driver:
    planner: Planner
    folder: ComparisonFolder
    progress: Progress
    callback: Callback | None = None

    def drive(
        self, grid: Grid, where: WorkerOptions, executor: concurrent.futures.Executor | None
    ) -> Comparison:
        """Checks every run that is known, and then runs and saves the grid."""
        with contextlib.nullcontext() if where.dry_run else self.folder.claimed():
            if where.dry_run:
                return Comparison(runs={}, planned=self._estimated(self._check(grid)))
            self._check(grid)
            with (
                self.folder.sharing(),
                where.opened(executor, grid.needs_fresh_processes) as opened,
            ):
                if grid.request:
                    self.folder.begin(grid.request)
                comparison = grid.carry_out(lambda arms: self._run(arms, opened))
            plot = grid.plot(comparison) if self.folder.target else None
            self.folder.finish(comparison, plot)
        for failure in comparison.failures:
            self.progress.warn(f"{failure.run} failed. {failure.message}")
        return comparison

    def _check(self, grid: Grid) -> dict[str, tuple[Plan, RunFolder]]:
        """Refuses a taken or changed folder, and writes nothing. It leaves out mere repeats."""
        certain = grid.certain_jobs()
        checked = {}
        for name, job in {**certain, **grid.likely_jobs()}.items():
            folder = self.folder.run_folder(name) if name in certain else RunFolder()
            checked[name] = self._plan(job, folder), folder
        announce([plan for plan, _ in checked.values()], self.progress, grid.chosen)
        finished = {name for name, (_, folder) in checked.items() if folder.results}
        twins = _twins({name: plan.ending for name, (plan, _) in checked.items()}, finished)
        return {name: run for name, run in checked.items() if name not in twins}

    def _estimated(self, checked: dict[str, tuple[Plan, RunFolder]]) -> list[Planned]:
        estimator = Estimator()
        planned = []
        with self.progress.bar("estimating the cost", len(checked)) as advance:
            for name, (plan, folder) in checked.items():
                planned.append(estimator.of(plan, name, folder))
                advance(name)
        return planned

    def _plan(self, job: Job, folder: RunFolder) -> Plan:
        return self.planner.plan(job.options, job.preset, folder)

    def _run(self, arms: Arms, executor: concurrent.futures.Executor | None) -> Finished:
        """Starts the runs in turns. Finished ones are only read."""
        jobs = in_turns(arms)
        outcomes: dict[str, Outcome] = {}
        waiting = {}
        endings = {}
        for name, job in jobs.items():
            folder = self.folder.run_folder(name)
            plan = self._plan(job, folder)
            endings[name] = plan.ending
            if folder.results:
                self.progress.note(f"{folder.path} is finished already")
                outcomes[name] = folder.results
            else:
                waiting[name] = Order(job, plan.data_checksum, self._callback_for(name))
        twins = _twins(endings, outcomes.keys())
        waiting = {name: order for name, order in waiting.items() if name not in twins}

        self.folder.list_runs(jobs)
        if twins:
            self.progress.note(f"{counted(len(twins), 'run')} would only repeat others")
        coming = self._elsewhere(waiting, executor) if executor and waiting else self._here(waiting)
        for name, outcome in coming:
            outcomes[name] = outcome
            count = f"{len(outcomes)}/{len(jobs) - len(twins)}"
            self.progress.note(f"[{count}] {name}: {_summary(outcome)}")
        for name, twin in twins.items():
            outcomes[name] = self._adopted(name, jobs[name], twin, outcomes[twin])
        return Finished.of(arms, outcomes)

    def _adopted(self, name: str, job: Job, twin: str, outcome: Outcome) -> Outcome:
        """Gives a run the outcome and the files of its twin, under its own options."""
        if isinstance(outcome, Exception):
            return outcome
        folder = self.folder.run_folder(name)
        plan = self._plan(job, folder)
        results = outcome.model_copy(update=options_of(plan))
        if self.folder.path:
            with folder.claimed(), contextlib.closing(folder):
                folder.adopt(self.folder.path / twin, plan.manifest, results)
        return results

    def _callback_for(self, name: str) -> Callback | None:
        callback = self.callback
        if callback is None:
            return None
        return lambda row: callback({"run": name} | row)

    def _here(self, orders: dict[str, Order]) -> Iterator[tuple[str, Outcome]]:
        for name, order in orders.items():
            yield name, attempt(order, self.planner, self.folder.run_folder(name), self.progress)

    def _elsewhere(
        self, orders: dict[str, Order], executor: concurrent.futures.Executor
    ) -> Iterator[tuple[str, Outcome]]:
        self.folder.take_over()  # Other processes could not hold it back together.
        self.progress.note(f"handing {counted(len(orders), 'run')} to the workers")
        return attempt_elsewhere(orders, self.planner, self.folder, executor)


def _twins(endings: dict[str, str | None], finished: Collection[str]) -> dict[str, str]:
    """Returns, for each run that would only repeat another, the name of that one."""
    firsts: dict[str, str] = {}
    twins = {}
    for name in sorted(endings, key=lambda name: name not in finished):
        if ending := endings[name]:
            first = firsts.setdefault(ending, name)
            if first != name and name not in finished:
                twins[name] = first
    return twins


def _summary(outcome: Outcome) -> str:
    if isinstance(outcome, Results):
        return f"Avg {outcome.avg:.2f}, Last {outcome.last:.2f}"
    return f"failed. {message_of(outcome)}"
