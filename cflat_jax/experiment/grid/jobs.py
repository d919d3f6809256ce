"""The runs of a grid, and what came of them. An arm has one for each class order and seed."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from cflat_jax.config.presets import Preset
from cflat_jax.config.schema import Values
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.storage.results import Failure, Results


class Job(NamedTuple):
    """Describes a run in few enough bytes to send to a worker."""

    options: Values
    preset: Preset


Jobs: TypeAlias = Mapping[str, Job]
"""By the names of their folders within the grid's."""
Arms: TypeAlias = Mapping[str, Jobs]
"""By label."""
Outcome: TypeAlias = Results | Exception


@dataclasses.dataclass(frozen=True)
class Repeats:
    orders: int = 1
    seeds: int = 1
    names_first_order: bool = False
    """A comparison that began with one order keeps its folders, which do not name it."""

    def jobs(self, planner: Planner, folder: str, first: Job) -> dict[str, Job]:
        """Repeats a job for each class order and seed, which count up from its own."""
        config = planner.plan(first.options, first.preset).config
        if self.orders > 1 and "order_seed" not in config.flat():
            cause = "--class-order" if config.stream.class_order else "--setting dil"
            raise ExperimentError(f"--orders draws class orders, which {cause} does not have.")
        jobs = {}
        for order, repeat in itertools.product(range(self.orders), range(self.seeds)):
            order_seed = config.stream.order_seed + order
            seed = config.recipe.seed + repeat
            options = dict(first.options)
            if order:
                options["order_seed"] = order_seed
            if repeat:
                options["seed"] = seed
            prefix = f"order-{order_seed}-" if order or self.names_first_order else ""
            jobs[f"{folder}/{prefix}seed-{seed}"] = Job(options, first.preset)
        return jobs


def in_turns(arms: Arms) -> dict[str, Job]:
    """Orders the jobs seed by seed, so that a drift in the machine's speed meets all arms alike."""
    rounds = itertools.zip_longest(*(jobs.items() for jobs in arms.values()))
    return dict(filter(None, itertools.chain(*rounds)))


def message_of(error: Exception) -> str:
    is_ours = isinstance(error, ExperimentError)
    return str(error) if is_ours else f"{type(error).__name__}: {reason_for(error)}."


@dataclasses.dataclass(frozen=True)
class Finished:
    """What came of some arms. Both fields are by label, and then by folder."""

    runs: dict[str, dict[str, Results]]
    errors: dict[str, dict[str, Exception]]

    @classmethod
    def of(cls, arms: Arms, outcomes: Mapping[str, Outcome]) -> "Finished":
        finished = cls({label: {} for label in arms}, {label: {} for label in arms})
        for label, jobs in arms.items():
            for name in jobs:
                outcome = outcomes[name]
                if isinstance(outcome, Exception):
                    finished.errors[label][name] = outcome
                else:
                    finished.runs[label][name] = outcome
        return finished

    @property
    def results(self) -> dict[str, list[Results]]:
        return {label: list(runs.values()) for label, runs in self.runs.items()}

    @property
    def failures(self) -> list[Failure]:
        return [
            Failure(arm=label, run=name, message=message_of(error))
            for label, errors in self.errors.items()
            for name, error in errors.items()
        ]

    def raise_if_all_failed(self) -> None:
        if not any(self.runs.values()):
            raise next(error for errors in self.errors.values() for error in errors.values())
