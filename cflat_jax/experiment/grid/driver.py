"""Carries out many planned runs, in this process or through an executor. One may fail alone."""

import concurrent.futures
import dataclasses
import functools
import os
import traceback
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle

from cflat_jax.backends.compilation_cache import reusing_compiled_programs
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.experiment.output import Output
from cflat_jax.experiment.planning.plan import Plan, Planner
from cflat_jax.config.presets import Preset
from cflat_jax.experiment.runner import check_start, execute
from cflat_jax.progress import Progress
from cflat_jax.storage.results import Planned, Results
from cflat_jax.storage.folder import Takeover

Plans: TypeAlias = Mapping[str, Plan]
"""By their folders within the output's."""
Outcome: TypeAlias = Results | Exception


def message_of(error: Exception) -> str:
    is_ours = isinstance(error, ExperimentError)
    return str(error) if is_ours else f"{type(error).__name__}: {reason_for(error)}."


@dataclasses.dataclass(frozen=True)
class Engine:
    planner: Planner
    output: Output
    progress: Progress
    executor: concurrent.futures.Executor | None = None

    def check(self, plans: Plans) -> list[Planned]:
        """Refuses a taken or changed folder, and writes nothing."""
        return [
            Planned(run=name, steps=plan.steps, is_finished=bool(self._finished(name, plan)))
            for name, plan in plans.items()
        ]

    def run(self, plans: Plans) -> dict[str, Outcome]:
        """Starts them in their order. Finished ones are only read."""
        found: dict[str, Outcome] = {}
        for name, plan in plans.items():
            if finished := self._finished(name, plan):
                self.progress.note(f"{self._place(name).folder} is finished already")
                found[name] = finished
        waiting = {name: plan for name, plan in plans.items() if name not in found}
        carry_out = self._elsewhere if self.executor and waiting else self._here
        for name, outcome in carry_out(waiting):
            found[name] = outcome
            if isinstance(outcome, Exception):
                said = f"failed. {message_of(outcome)}"
            else:
                said = f"Avg {outcome.avg:.2f}, Last {outcome.last:.2f}"
            self.progress.note(f"[{len(found)}/{len(plans)}] {name}: {said}")
        return {name: found[name] for name in plans}

    def _place(self, name: str) -> Output:
        callback = self.output.callback
        return self.output.below(name).watched(callback and (lambda r: callback({"run": name} | r)))

    def _finished(self, name: str, plan: Plan) -> Results | None:
        self._place(name).refuse_if_taken()
        return check_start(plan, self._place(name))

    def _here(self, plans: Plans) -> Iterator[tuple[str, Outcome]]:
        for name, plan in plans.items():
            yield name, _attempt(plan, self._place(name), self.progress)

    def _elsewhere(self, plans: Plans) -> Iterator[tuple[str, Outcome]]:
        assert self.executor
        self.output.takeover.complete()  # Other processes could not hold it back together.
        # A run that is started again, after its worker has died, goes on from its checkpoint.
        again = self.output.options.model_copy(update={"resume": True, "overwrite": False})
        orders = {
            name: _Order(
                plan.given,
                plan.preset,
                plan.data_checksum,
                dataclasses.replace(self._place(name), options=again, takeover=Takeover()),
            )
            for name, plan in plans.items()
        }
        parcel, futures = _Parcel(self.planner, orders, Path.cwd(), uuid.uuid4()), {}
        self.progress.note(f"handing {len(plans)} run(s) to the workers")
        with reusing_compiled_programs():  # Threads would each change JAX's settings otherwise.
            try:
                for name in plans:
                    futures[self.executor.submit(_work, parcel, name)] = name
                for future in concurrent.futures.as_completed(futures):
                    try:
                        yield futures[future], future.result()
                    except Exception as error:
                        yield futures[future], error
            finally:
                for future in futures:
                    future.cancel()


def _attempt(plan: Plan, output: Output, progress: Progress) -> Outcome:
    try:
        with output.claimed():
            return execute(plan, output, progress)
    except Exception as error:
        if not isinstance(error, ExperimentError):
            error.add_note(traceback.format_exc())
        # Their frames would keep this run's arrays on the device.
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)


@dataclasses.dataclass(frozen=True)
class _Order:
    """A plan without its images and weights, which a worker reads for itself."""

    options: dict[str, Any]
    preset: Preset
    data_checksum: int
    output: Output


@dataclasses.dataclass(frozen=True)
class _Parcel:
    """It travels by cloudpickle, which carries users' own classes, whatever the executor uses."""

    planner: Planner
    orders: dict[str, _Order]
    directory: Path
    token: uuid.UUID
    """Files may have changed since a worker got the same orders."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self._packed,)

    @functools.cached_property
    def _packed(self) -> bytes:
        return cloudpickle.dumps((self.planner, self.orders, self.directory, self.token))


@functools.lru_cache(maxsize=1)
def _unpacked(packed: bytes) -> _Parcel:
    """A worker's runs share one planner, so they read the data and compile only once."""
    return _Parcel(*cloudpickle.loads(packed))


def _work(parcel: _Parcel, name: str) -> Outcome:
    if parcel.directory.is_dir():  # Relative paths are to mean what they mean to the caller.
        os.chdir(parcel.directory)
    order = parcel.orders[name]
    plan = parcel.planner.plan(order.options, order.preset)
    if plan.data_checksum != order.data_checksum:
        raise ExperimentError("Its worker finds other images at --data. Share that folder.")
    return _attempt(plan, order.output, Progress(False))
