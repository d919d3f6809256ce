"""Keeps a run's history as it goes, and hands on each row of its curves."""

import copy
import time

from cflat_jax.errors import ExperimentError
from cflat_jax.storage.checkpoints import History
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.results import By, Stage
from cflat_jax.training.phases import Cost, Row


def checked_callback(callback: Callback | None) -> Callback | None:
    if callback is not None and not callable(callback):
        raise ExperimentError(f"callback must be a function of one row, not {callback!r:.80}.")
    return callback


class Log:
    def __init__(self, history: History, listeners: list[Callback], began: float) -> None:
        """`began` is when this process took up the run, by `time.monotonic`."""
        self._history = history.model_copy(update={"phases": ()})
        self._rows = list(history.curves)
        self._listeners = listeners
        self._began = began - history.wall_seconds

    @property
    def tasks_done(self) -> int:
        return len(self._history.stages)

    def history(self, peak_bytes: int | None) -> History:
        """Returns the history up to now, without the phases of the task under way."""
        peaks = filter(None, (self._history.peak_device_bytes, peak_bytes))
        return self._history.model_copy(
            update={
                "curves": tuple(self._rows),
                "wall_seconds": time.monotonic() - self._began,
                "peak_device_bytes": max(peaks, default=None),
            }
        )

    def add_row(self, cost: Cost, row: Row) -> None:
        """`cost` is that of the training under way, which has not been added yet."""
        total = self._history.cost + cost
        row = {"task": self.tasks_done, "steps": total.steps, "grad_evals": total.grad_evals} | row
        self._rows.append(row)
        for listener in self._listeners:
            listener(copy.deepcopy(row))

    def add_cost(self, cost: Cost) -> None:
        """Counts in work that is finished."""
        self._history = self._history.model_copy(update={"cost": self._history.cost + cost})

    @property
    def online_tests(self) -> list[Row]:
        return [row for row in self._rows if "arrived" in row]

    def add_online_test(
        self, cost: Cost, arrived: int, stage: Stage, nearest_mean: Stage | None
    ) -> None:
        row = {"arrived": arrived, "online_accuracy": stage.pooled}
        if nearest_mean:
            row["online_nearest_mean_accuracy"] = nearest_mean.pooled
        self.add_row(cost, row)

    def end_task(
        self, cost: Cost, stage: Stage, nearest_mean: Stage | None, better_way: By
    ) -> None:
        nearest_accuracy = nearest_mean.pooled if nearest_mean else None
        self.add_row(cost, {"accuracy": stage.pooled, "nearest_mean_accuracy": nearest_accuracy})
        before = self._history
        nearest = (nearest_mean,) if nearest_mean else ()
        self._history = before.model_copy(
            update={
                "stages": (*before.stages, stage),
                "nearest_mean_stages": before.nearest_mean_stages + nearest,
                "better_way": better_way,
            }
        )
