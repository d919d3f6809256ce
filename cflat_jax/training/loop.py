"""The only host loop. It owns the clock, progress, logging and saving, between chunks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

import jax
import numpy as np

from cflat_jax.backends.hosts import on_all_hosts
from cflat_jax.data.batches import Epochs
from cflat_jax.data.feeds import Feed
from cflat_jax.errors import ExperimentError
from cflat_jax.training.chunk import Chunk, train_chunk
from cflat_jax.training.phases import Cost, Phase, Report, Row, Snapshot
from cflat_jax.training.step import Carry, Problem
from cflat_jax.training.timer import CheckpointTimer

CHUNK_SECONDS = 1.0
"""Short enough that progress, Ctrl-C and checkpoints stay prompt."""


class Diverged(ExperimentError):
    """A sweep goes on without such a setting."""


class Observer(Protocol):
    """Watches a phase from outside, and changes nothing."""

    @property
    def probes(self) -> bool:
        """Whether it has to see the weights before every step."""

    def probe(self, carry: Carry, chunk: Chunk) -> Report:
        """Returns more for the report of the chunk's only step."""

    def summary(self, reports: list[Report]) -> Row:
        """Returns more for an epoch's row in the curves."""


class _Clock:
    """The time spent training, and from that the steps that fill a chunk."""

    def __init__(self, chunk_seconds: float) -> None:
        self._chunk_seconds = chunk_seconds
        self._began = time.perf_counter()
        self._steps = 0
        self.chunk_steps = 1

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self.seconds
        yield
        self._began = time.perf_counter() - before

    def count(self, steps: int) -> None:
        self._steps += steps
        fitting = int(self._chunk_seconds * self._steps / self.seconds)
        self.chunk_steps = max(1, min(on_all_hosts(fitting)))


def whole_blocks(feed: Feed, epochs: Epochs, rates: list[float], first: int = 0) -> Iterator[Chunk]:
    """Yields the steps from `first` on, a feed's block at a time. `rates` are by epoch."""
    for block in feed.blocks(epochs, skip=first):
        numbers = first + np.arange(len(block.valid))
        by_step = np.take(rates, numbers // epochs.steps_per_epoch, mode="clip")
        bounds = np.array([first, 0, min(len(numbers), epochs.steps - first)], np.int32)
        yield Chunk(block, feed.pipeline.scaling, by_step.astype(np.float32), *bounds)
        first += len(numbers)


@dataclasses.dataclass(frozen=True)
class Loop:
    """The steps of one phase."""

    problem: Problem
    feed: Feed
    epochs: Epochs
    learning_rates: list[float]
    """One for each epoch."""
    observer: Observer
    timer: CheckpointTimer
    on_epoch: Callable[[Cost, Row], None]
    """Gets the phase's steps and gradients so far, and the epoch's row for the curves."""
    on_checkpoint: Callable[[Snapshot], None]
    """Gets the phase as it stands, whenever the timer is due."""

    def compile(self, carry: Carry) -> jax.stages.Compiled:
        (chunk,) = whole_blocks(self.feed, self.epochs, self.learning_rates, self.epochs.steps - 1)
        return self.problem.backend.compile(train_chunk.lower(self.problem, carry, chunk))

    def run(
        self,
        program: jax.stages.Compiled,
        phase: Phase,
        carry: Carry,
        advance: Callable[..., None],
        is_enough: Callable[[Phase], bool] = lambda _: False,
    ) -> Snapshot:
        """Takes the steps that `phase` lacks. `is_enough` is asked after each chunk."""
        clock = _Clock(0 if self.observer.probes else min(CHUNK_SECONDS, self.timer.seconds))
        earlier_seconds = phase.cost.train_seconds

        def timed(phase: Phase) -> Phase:
            cost = dataclasses.replace(phase.cost, train_seconds=earlier_seconds + clock.seconds)
            return dataclasses.replace(phase, cost=cost)

        chunks = self._chunks(phase.cost.steps, clock)
        with contextlib.closing(chunks), self.timer.holding_interrupts():
            chunk = next(chunks, None)
            while chunk is not None:
                with clock.paused():
                    probed = self.observer.probe(carry, chunk) if self.observer.probes else {}
                carry, columns = program(self.problem, carry, chunk)
                upcoming = next(chunks, None)  # The host prepares it while the device works.
                reports = _reports(columns, chunk, probed)
                self._check(np.array([report["loss"] for report in reports]))
                phase = self._after(phase, reports)
                clock.count(len(reports))
                advance(self._status(phase, reports[-1]), len(reports))
                if self.timer.is_due():
                    with clock.paused():
                        self._save(timed(phase), carry)
                chunk = None if is_enough(phase) else upcoming
        phase = dataclasses.replace(timed(phase), is_finished=True)
        self._check((carry.params, carry.stats))
        return Snapshot(phase, carry)

    def _status(self, phase: Phase, report: Report) -> str:
        epoch = (phase.cost.steps - 1) // self.epochs.steps_per_epoch
        return f"epoch {epoch + 1}/{self.epochs.count}, loss {report['loss']:.3f}"

    def _save(self, phase: Phase, carry: Carry) -> None:
        self._check((carry.params, carry.stats))
        self.on_checkpoint(Snapshot(phase, carry))
        self.timer.after_saving()

    def _chunks(self, first: int, clock: _Clock) -> Generator[Chunk]:
        for whole in whole_blocks(self.feed, self.epochs, self.learning_rates, first):
            start = whole.start
            while start < whole.stop:
                stop = np.int32(min(int(start) + clock.chunk_steps, int(whole.stop)))
                yield whole._replace(start=start, stop=stop)
                start = stop

    def _after(self, phase: Phase, reports: list[Report]) -> Phase:
        """Counts the steps in, and reports each epoch that they end."""
        steps = phase.cost.steps
        grad_evals = phase.cost.grad_evals
        of_epoch = list(phase.reports)
        for report in reports:
            steps += 1
            grad_evals += round(report.pop("grad_evals"))
            of_epoch.append(report)
            if steps % self.epochs.steps_per_epoch == 0:
                epoch = steps // self.epochs.steps_per_epoch - 1
                self.on_epoch(Cost(steps=steps, grad_evals=grad_evals), self._row(epoch, of_epoch))
                of_epoch = []
        cost = dataclasses.replace(phase.cost, steps=steps, grad_evals=grad_evals)
        return Phase(cost, tuple(of_epoch))

    def _row(self, epoch: int, reports: list[Report]) -> Row:
        return {
            "epoch": epoch,
            "learning_rate": self.learning_rates[epoch],
            "loss": float(np.mean([report["loss"] for report in reports])),
            **self.observer.summary(reports),
        }

    def _check(self, numbers: Any) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(numbers)):
            raise Diverged(
                f"Training diverged in task {int(self.problem.task.number) + 1}: the loss or the "
                f"weights are no longer finite. Lower --lr (now {max(self.learning_rates):g}) or "
                "--rho."
            )


def _reports(columns: dict[str, jax.Array], chunk: Chunk, probed: Report) -> list[Report]:
    """Waits for the chunk."""
    columns = jax.device_get(columns)
    taken = (column[chunk.start : chunk.stop].tolist() for column in columns.values())
    return [dict(zip(columns, row, strict=True)) | probed for row in zip(*taken, strict=True)]
