"""Tries one run of a grid, in this process or in a worker's, and returns what came of it."""

import concurrent.futures
import dataclasses
import functools
import os
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from cflat_jax.backends.compilation_cache import reusing_compiled_programs
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.execution.estimating import announce_cost
from cflat_jax.experiment.execution.runner import execute
from cflat_jax.experiment.grid.jobs import Job, Outcome
from cflat_jax.experiment.grid.pickling import with_own_code
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.storage.comparison_folder import ComparisonFolder
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.run_folder import RunFolder


class Order(NamedTuple):
    job: Job
    data_checksum: int
    """That of the images which the grid was planned with."""
    callback: Callback | None


def attempt(order: Order, planner: Planner, folder: RunFolder, progress: Progress) -> Outcome:
    try:
        plan = planner.plan(order.job.options, order.job.preset, folder)
        if plan.data_checksum != order.data_checksum:
            raise ExperimentError("Its worker finds other images at --data. Share that folder.")
        with folder.claimed():
            announce_cost(plan, folder, progress)
            return execute(plan, folder, progress, order.callback)
    except Exception as error:
        if not isinstance(error, ExperimentError):
            error.add_note(traceback.format_exc())
        # Their frames would keep this run's arrays on the device.
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)


def attempt_elsewhere(
    orders: dict[str, Order],
    planner: Planner,
    folder: ComparisonFolder,
    executor: concurrent.futures.Executor,
) -> Iterator[tuple[str, Outcome]]:
    """Yields each run's name and outcome as it ends."""
    # A run that is started again, after its worker has died, goes on from its checkpoint.
    saving = dict(folder.saving) | {"resume": folder.path is not None, "overwrite": False}
    parcel = _Parcel(planner, orders, folder.path, folder.scratch, saving, Path.cwd(), uuid.uuid4())
    futures = {}
    with reusing_compiled_programs():  # Threads would each change JAX's settings otherwise.
        try:
            for name in orders:
                futures[executor.submit(_work, parcel, name)] = name
            for future in concurrent.futures.as_completed(futures):
                try:
                    yield futures[future], future.result()
                except Exception as error:
                    yield futures[future], error
        finally:
            for future in futures:
                future.cancel()


@dataclasses.dataclass(frozen=True)
class _Parcel:
    """It travels by cloudpickle, which carries users' own classes, whatever the executor uses."""

    planner: Planner
    orders: dict[str, Order]
    out: Path | None
    scratch: Path | None
    saving: dict[str, Any]
    directory: Path
    token: uuid.UUID
    """Files may have changed since a worker got the same orders."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._packed,)

    @functools.cached_property
    def _packed(self) -> bytes:
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        values = [value for order in self.orders.values() for value in order.job.options.values()]
        callbacks = [order.callback for order in self.orders.values()]
        return with_own_code(fields, [*values, *callbacks])


@functools.lru_cache(maxsize=1)
def _unpacked(packed: bytes) -> _Parcel:
    """A worker's runs share one planner, so they read the data and compile only once."""
    return _Parcel(*cloudpickle.loads(packed))


def _work(parcel: _Parcel, name: str) -> Outcome:
    if parcel.directory.is_dir():  # Relative paths are to mean what they mean to the caller.
        os.chdir(parcel.directory)
    folder = RunFolder(parcel.out and parcel.out / name, parcel.saving, scratch=parcel.scratch)
    return attempt(parcel.orders[name], parcel.planner, folder, Progress(False))
