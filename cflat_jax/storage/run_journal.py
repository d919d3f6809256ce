"""Keeps a run's history, and saves it with the arrays from which the run can go on."""

import contextlib
import copy
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from cflat_jax.backends import Backend
from cflat_jax.storage.results import Stage
from cflat_jax.storage import checkpoints, folder
from cflat_jax.storage.checkpoints import Checkpoint, History
from cflat_jax.storage.curves import Callback, Curves
from cflat_jax.training.phases import Cost, Journal, Phase
from cflat_jax.training.step import Carry

STATE = "state"


class RunJournal(Journal):
    """With `out` None it only keeps the history, as on every host but the first."""

    callback: Callback | None = None
    """Gets a copy of each new row of the curves."""

    def __init__(
        self,
        out: Path | None,
        options: folder.OutputOptions,
        takeover: folder.Takeover,
        resumed: Checkpoint | None,
        state: Any,
        history: History,
        backend: Backend,
        began: float,
    ) -> None:
        """`began` is when this process took up the run, by `time.monotonic`."""
        super().__init__()
        self._history = history
        self.state = state
        """The method's, before the task under way."""
        self._out = out if options.checkpoints else None
        self.interval = options.checkpoint_seconds if self._out else self.interval
        self._resumed, self._backend = resumed, backend
        self._rows = list(self._history.curves)
        self._curves: Curves | None = None
        self._takeover = takeover
        if out is not None:
            takeover.add(lambda: self._start_curves(out, options.tensorboard))
        self._last_whole = resumed.path if resumed else None
        self._began = began - self._history.wall_seconds
        self._saved_at, self._is_interrupted = time.monotonic(), False

    def _start_curves(self, out: Path, tensorboard: bool) -> None:
        self._curves = Curves(out, self._rows, tensorboard)

    @property
    def history(self) -> History:
        """Up to now, but for the phases of the task under way."""
        peaks = filter(None, (self._history.peak_device_bytes, self._backend.peak_bytes()))
        return self._history.model_copy(
            update={
                "curves": tuple(self._rows),
                "wall_seconds": time.monotonic() - self._began,
                "peak_device_bytes": max(peaks, default=None),
            }
        )

    def saved_phase(self) -> Phase | None:
        return next(iter(self._history.phases[len(self.finished) :]), None)

    def saved_carry(self, like: Carry) -> Carry:
        assert self._resumed
        return self._resumed.restore(f"phase{len(self.finished)}", like)

    def log(self, cost: Cost, **row: Any) -> None:
        self._add_row(cost, phase=len(self.finished), **row)

    def _add_row(self, cost: Cost, **row: Any) -> None:
        total, task = self._history.cost + self.cost + cost, len(self._history.stages)
        self._rows.append(
            {"task": task, "steps": total.steps, "grad_evals": total.grad_evals} | row
        )
        if self._curves:
            self._curves.add(self._rows[-1])
        if self.callback:
            self.callback(copy.deepcopy(self._rows[-1]))

    def end_task(self, state: Any, testing: Cost, stage: Stage, nearest_mean: Stage | None) -> None:
        nearest = (nearest_mean,) if nearest_mean else ()
        self._add_row(
            testing,
            accuracy=stage.pooled,
            nearest_mean_accuracy=nearest_mean and nearest_mean.pooled,
        )
        self._history = History(
            stages=(*self._history.stages, stage),
            nearest_mean_stages=self._history.nearest_mean_stages + nearest,
            cost=self._history.cost + self.cost + testing,
            peak_device_bytes=self._history.peak_device_bytes,
        )
        self.state, self._resumed, self.finished = state, None, []
        self._write([])

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Holds Ctrl-C and SIGTERM back until the chunk is saved. A second one is not held."""
        is_main = threading.current_thread() is threading.main_thread()
        # Other hosts would not wait for this one.
        holds = self._out is not None and is_main and jax.process_count() == 1

        def hold(*_: Any) -> None:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._is_interrupted = True

        numbers = (signal.SIGINT, signal.SIGTERM) if holds else ()
        previous = {number: signal.signal(number, hold) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if self._is_interrupted:
            raise KeyboardInterrupt

    def is_due(self) -> bool:
        return self._is_interrupted or time.monotonic() - self._saved_at >= self.interval

    def save(self, phase: Phase, carry: Carry) -> None:
        self._write([*self.finished, (phase, carry)])

    def _write(self, phases: Sequence[tuple[Phase, Carry]]) -> None:
        if self._out is None:
            return
        history = self.history.model_copy(update={"phases": tuple(phase for phase, _ in phases)})
        trees = {STATE: self.state} | {f"phase{n}": carry for n, (_, carry) in enumerate(phases)}
        # One spare remains, in case the newest is damaged later.
        spare = self._last_whole
        self._last_whole = checkpoints.save(self._out, history, trees, self._takeover)
        self._prune(spare)
        self._saved_at = time.monotonic()
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _prune(self, spare: Path | None) -> None:
        for path in folder.checkpoints_in(self._out) if self._out else ():
            if path not in (self._last_whole, spare):
                folder.remove(path)

    def drop_spare(self) -> None:
        self._prune(None)

    def close(self) -> None:
        if self._curves:
            self._curves.close()
