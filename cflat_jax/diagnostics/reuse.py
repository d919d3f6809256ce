"""How often Turbo refreshes and reuses, and how good its caches are. It costs no gradient."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cflat_jax.optim.turbo import TurboState
from cflat_jax.optim.turbo_settings import SteeredTurboState

_TERMS = ("sharpness", "flatness")
_LEAST_COMPARISONS = 5


def is_turbo_state(node: Any) -> bool:
    return isinstance(node, (TurboState, SteeredTurboState))


def step_record(optimizer_state: optax.OptState) -> dict[str, jax.Array]:
    """Returns scalars about the last step of the `cflat_turbo` in `optimizer_state`.

    It works under `jit`. The keys begin with `sharpness` or `flatness`. Those that end in `_fired`
    and `_refreshed` are 1 if the term was added, and if it was measured. At a refresh, `_compared`
    is 1 if there was an older cache, `_cosine` is the cosine between that cache and the new
    component, and `_size` is the new component's length divided by its gradient's. There are also
    `gradient_norm` and `proxy_gradient_norm`.
    """
    nodes = jax.tree.leaves(optimizer_state, is_leaf=is_turbo_state)
    states = [node for node in nodes if is_turbo_state(node)]
    if len(states) != 1:
        raise ValueError(f"The state must hold one `cflat_turbo`, but holds {len(states)}.")
    last = states[0].last_step
    record = {name: getattr(last, name) for name in ("gradient_norm", "proxy_gradient_norm")}
    for term in _TERMS:
        fit = getattr(states[0], f"{term}_cache").fit
        refreshed = getattr(last, f"{term}_refreshed")
        record |= {
            f"{term}_fired": getattr(last, f"{term}_fired"),
            f"{term}_refreshed": refreshed,
            f"{term}_compared": refreshed & fit.was_compared,
            f"{term}_cosine": fit.cosine,
            f"{term}_size": fit.relative_size,
        }
    return {name: jnp.asarray(value, jnp.float32) for name, value in record.items()}


@dataclasses.dataclass(frozen=True)
class TermSummary:
    """How one of Turbo's two terms was used. The rates are shares of all steps."""

    trigger_rate: float
    """How often the term was added."""
    refresh_rate: float
    """How often it was measured."""
    reuse_rate: float
    """How often it came from the cache."""
    comparisons: int
    """The number of refreshes that had an older cache to compare with."""
    cosine: float | None
    """The mean cosine between that cache and the new component."""
    relative_size: float | None
    """The new component's mean length relative to its gradient's. Reuse injects `beta` instead."""


@dataclasses.dataclass(frozen=True)
class ReuseSummary:
    """What `summarise` returns: the number of `steps`, and a `TermSummary` for `sharpness` and for
    `flatness`."""

    steps: int
    sharpness: TermSummary
    flatness: TermSummary

    def warning(self, beta: float | str = 0.8) -> str | None:
        """Returns a warning if reuse with this `beta` adds mostly noise, and otherwise None."""
        for name in _TERMS:
            term: TermSummary = getattr(self, name)
            if (
                isinstance(beta, str)
                or term.comparisons < _LEAST_COMPARISONS
                or not term.reuse_rate
            ):
                continue
            assert term.cosine is not None and term.relative_size is not None
            # Beyond this, what reuse adds is further from the true component than zero is.
            if beta > 2 * max(term.cosine, 0) * term.relative_size:
                return (
                    f"Reuse adds mostly noise: on {term.reuse_rate:.0%} of the steps it adds "
                    f"{beta:g} of the gradient's length along the cached {name} direction. The "
                    f"true component has {term.relative_size:.2f} of that length, and a cosine of "
                    f"{term.cosine:.2f} with the cache. Set beta to auto, which scales reuse by "
                    "how well the cache predicts, as --optimizer steady does."
                )
        return None


def tally(records: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Returns sums that can be added up further, and then given to `from_tallies`."""
    records = list(records)
    column = {name: np.hstack([r[name] for r in records]) for name in records[0]}
    sums = {"steps": len(column["gradient_norm"])}
    for term in _TERMS:
        sums |= {
            f"{term}_{n}": column[f"{term}_{n}"].sum() for n in ("fired", "refreshed", "compared")
        }
        sums[f"{term}_cosine"] = column[f"{term}_cosine"] @ column[f"{term}_compared"]
        sums[f"{term}_size"] = column[f"{term}_size"] @ column[f"{term}_refreshed"]
    return {name: float(value) for name, value in sums.items()}


def from_tallies(tallies: Iterable[Mapping[str, float]]) -> ReuseSummary:
    tallies = list(tallies)
    total = {name: sum(part[name] for part in tallies) for name in tallies[0]}

    def term(name: str) -> TermSummary:
        fired, refreshed, compared, cosine, size = (
            total[f"{name}_{part}"] for part in ("fired", "refreshed", "compared", "cosine", "size")
        )
        return TermSummary(
            trigger_rate=fired / total["steps"],
            refresh_rate=refreshed / total["steps"],
            reuse_rate=(fired - refreshed) / total["steps"],
            comparisons=round(compared),
            cosine=cosine / compared if compared else None,
            relative_size=size / refreshed if refreshed else None,
        )

    return ReuseSummary(round(total["steps"]), *map(term, _TERMS))


def summarise(records: Iterable[Mapping[str, Any]]) -> ReuseSummary:
    """Sums up results of `step_record`: one for each step, or stacked ones as `scan` gives them."""
    records = list(records)
    if not records:
        raise ValueError("There are no records. Pass a list of results of `step_record`.")
    return from_tallies([tally(records)])
