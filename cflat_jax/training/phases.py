"""A phase is one call of `Trainer.fit`. These records say how far it has come, and at what cost."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from cflat_jax.training.step import Carry

Report: TypeAlias = dict[str, Any]
"""What one step says about itself."""
Row: TypeAlias = dict[str, Any]
"""One line of the curves."""


@dataclasses.dataclass(frozen=True)
class Cost:
    """What some part of a run took. `Results` explains the fields."""

    images: int = 0
    steps: int = 0
    grad_evals: int = 0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    trained_parameters: int = 0
    step_bytes: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            images=self.images + other.images,
            steps=self.steps + other.steps,
            grad_evals=self.grad_evals + other.grad_evals,
            train_seconds=self.train_seconds + other.train_seconds,
            compile_seconds=self.compile_seconds + other.compile_seconds,
            eval_seconds=self.eval_seconds + other.eval_seconds,
            trained_parameters=max(self.trained_parameters, other.trained_parameters),
            step_bytes=max(self.step_bytes, other.step_bytes),
        )


@dataclasses.dataclass(frozen=True)
class Phase:
    """How far a phase has come. Its steps decide the place in the data."""

    cost: Cost = Cost()
    reports: tuple[Report, ...] = ()
    """Those of the current epoch's steps."""
    is_finished: bool = False


class Snapshot(NamedTuple):
    """A phase with its arrays, from which it can go on."""

    phase: Phase
    carry: Carry


class SavedPhase(NamedTuple):
    """A snapshot that a checkpoint holds."""

    phase: Phase
    restore: Callable[[Carry], Carry]
    """Returns its arrays, given a tree of their structure."""


def total_cost(snapshots: Iterable[Snapshot]) -> Cost:
    return sum((snapshot.phase.cost for snapshot in snapshots), Cost())
