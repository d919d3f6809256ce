"""What the training loop reports, and where it finds work that an earlier process has done."""

import contextlib
import dataclasses
import math
from typing import Any

from cflat_jax.training.step import Carry

Report = dict[str, Any]
"""What one step says about itself."""


@dataclasses.dataclass(frozen=True)
class Cost:
    """What some part of a run took. `Results` explains the fields."""

    images: int = 0
    steps: int = 0
    grad_evals: int = 0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    eval_seconds: float = 0.0
    trained_parameters: int = dataclasses.field(default=0, metadata={"combine": max})
    step_bytes: int = dataclasses.field(default=0, metadata={"combine": max})

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            *(
                field.metadata.get("combine", sum)(getattr(c, field.name) for c in (self, other))
                for field in dataclasses.fields(self)
            )
        )


@dataclasses.dataclass(frozen=True)
class Phase:
    """One call of `Trainer.fit`, as far as it has come. The steps decide the place in the data."""

    cost: Cost = Cost()
    reports: tuple[Report, ...] = ()
    """Of the current epoch's steps."""
    is_finished: bool = False


class Journal:
    """Follows the task under way. This one saves nothing; a run's own writes to its folder."""

    interval = math.inf
    """Seconds between checkpoints."""

    def __init__(self) -> None:
        self.finished: list[tuple[Phase, Carry]] = []

    @property
    def cost(self) -> Cost:
        """Of the task's finished phases."""
        return sum((phase.cost for phase, _ in self.finished), Cost())

    def saved_phase(self) -> Phase | None:
        """The next phase, if a checkpoint has some of it."""
        return None

    def saved_carry(self, like: Carry) -> Carry:
        raise NotImplementedError

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the chunks, between which `is_due` is asked."""
        return contextlib.nullcontext()

    def is_due(self) -> bool:
        return False

    def save(self, phase: Phase, carry: Carry) -> None:
        pass

    def log(self, cost: Cost, **row: Any) -> None:
        """Adds a row to the curves, once the current phase has taken `cost`."""
