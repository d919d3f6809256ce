"""Chooses the flat-minima optimizer that goes before the base optimizer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import optax

import cflat_jax
from cflat_jax.backends import Backend
from cflat_jax.diagnostics.reuse import step_record
from cflat_jax.optim.cache import Refresh
from cflat_jax.optim.trigger import Spread
from cflat_jax.options import Count, Decay, Fraction, NonNegative, Options

OptimizerName = Literal["vanilla", "sam", "looksam", "ae-sam", "ss-sam", "cflat", "turbo"]

_FACTORIES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "vanilla": optax.identity,
    "sam": cflat_jax.sam,
    "looksam": cflat_jax.looksam,
    "ae-sam": cflat_jax.ae_sam,
    "ss-sam": cflat_jax.ss_sam,
    "cflat": cflat_jax.cflat,
    "turbo": cflat_jax.cflat_turbo,
}


class OptimizerOptions(Options):
    optimizer: OptimizerName = "turbo"
    """What corrects the gradient before the base optimizer gets it; vanilla does not."""
    rho: NonNegative = 0.05
    """Radius of the perturbations."""
    lam: NonNegative = 0.2
    """Weight of the flatness term."""
    beta: NonNegative | Literal["auto"] = 0.8
    """Length of a reused direction, relative to the gradient's; auto fits it to how well the
    cache predicts. Default: 0.8; for looksam 0.7."""
    k: Count = 5
    """Steps between refreshes of a cache, in the first task."""
    k_growth: NonNegative = 10.0
    """Task t of T refreshes every k + floor(k_growth * t / T) steps."""
    trigger: float | None = 1.0
    """Regularise when the squared gradient norm is this many spreads above its moving mean; none
    turns the trigger off, so that every step is regularised. Default: 1; for ae-sam 0."""
    trigger_decay: Decay = 0.9
    """Decay of the trigger's moving mean and spread."""
    spread: Spread = "std"
    """The trigger's unit."""
    refresh: Refresh = "age"
    """Refresh a cache once it is k steps old, or only at steps that are multiples of k."""
    cache_decay: Decay = 0.0
    """Weight of the old direction at a refresh."""
    rho_probe: NonNegative | None = None
    """Radius of the flatness probe. Default: rho."""
    probability: Fraction = 0.5
    """Share of the steps on which ss-sam runs SAM."""


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["numbers"], meta_fields=["name", "choices"]
)
@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """An optimizer as an argument of the step. Other numbers need no new compilation."""

    name: str
    choices: tuple[tuple[str, str], ...]
    numbers: dict[str, Any]

    @classmethod
    def of(cls, options: OptimizerOptions, num_tasks: int, key: jax.Array) -> Self:
        offered = options.model_dump() | {"num_tasks": num_tasks, "key": key}
        wanted = inspect.signature(_FACTORIES[options.optimizer]).parameters
        values = {name: value for name, value in offered.items() if name in wanted}
        choices = {name: value for name, value in values.items() if isinstance(value, str)}
        numbers = {name: value for name, value in values.items() if name not in choices}
        return cls(options.optimizer, tuple(choices.items()), numbers)

    def build(self, backend: Backend) -> optax.GradientTransformation:
        link = _FACTORIES[self.name](**dict(self.choices), **self.numbers)
        return link if self.name == "vanilla" else backend.tuned(link)

    def report(self, before: Any, after: Any) -> dict[str, Any]:
        """Scalars about the step between two of its states."""
        taken = 1 if self.name == "vanilla" else after.grad_evals - before.grad_evals
        return {"grad_evals": taken} | (step_record(after) if self.name == "turbo" else {})


def optimizer_defaults(optimizer: str) -> dict[str, Any]:
    """The options that an optimizer reads, with its own defaults."""
    parameters = inspect.signature(_FACTORIES[optimizer]).parameters
    return {n: p.default for n, p in parameters.items() if n in OptimizerOptions.model_fields}
