"""An arm is a method with an optimizer: one run for each class order and seed."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.grid.driver import Engine, Plans, message_of
from cflat_jax.experiment.planning.plan import Plan, Planner
from cflat_jax.config.presets import Preset
from cflat_jax.storage.results import Failure, Results

Arms: TypeAlias = Mapping[str, Plans]
"""By label."""


@dataclasses.dataclass(frozen=True)
class Repeats:
    orders: int = 1
    seeds: int = 1
    names_first_order: bool = False
    """A comparison that began with one order keeps its folders, which do not name it."""

    def plans(
        self, planner: Planner, folder: str, options: dict[str, Any], preset: Preset | None = None
    ) -> dict[str, Plan]:
        config, plans = planner.plan(options, preset).config, {}
        if self.orders > 1 and "order_seed" not in config.flat():
            cause = "--class-order" if config.stream.class_order else "--setting dil"
            raise ExperimentError(f"--orders draws class orders, which {cause} does not have.")
        for order, seed in itertools.product(range(self.orders), range(self.seeds)):
            shifted = {"order_seed": config.stream.order_seed + order} if order else {}
            shifted |= {"seed": config.recipe.seed + seed} if seed else {}
            name = f"seed-{config.recipe.seed + seed}"
            if order or self.names_first_order:
                name = f"order-{config.stream.order_seed + order}-{name}"
            plans[f"{folder}/{name}"] = planner.plan(options | shifted, preset)
        return plans


def in_turns(arms: Arms) -> dict[str, Plan]:
    """Seed by seed, so that a drift in the machine's speed meets all arms alike."""
    rounds = itertools.zip_longest(*(plans.items() for plans in arms.values()))
    return dict(filter(None, itertools.chain(*rounds)))


@dataclasses.dataclass(frozen=True)
class Finished:
    """What came of some arms."""

    runs: dict[str, dict[str, Results]]
    """By label, then by folder."""
    errors: dict[str, dict[str, Exception]]

    @classmethod
    def running(cls, engine: Engine, arms: Arms) -> "Finished":
        outcomes = engine.run(in_turns(arms))

        def those(kind: type) -> dict[str, dict[str, Any]]:
            return {
                label: {name: outcomes[name] for name in plans if isinstance(outcomes[name], kind)}
                for label, plans in arms.items()
            }

        return cls(those(Results), those(Exception))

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
