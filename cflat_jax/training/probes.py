"""Diagnostics of a training run. They read the weights, and change nothing."""

from typing import Annotated, Any, Literal

import jax
import numpy as np

from cflat_jax import diagnostics
from cflat_jax.data.batches import Epochs
from cflat_jax.data.feeds import Feed
from cflat_jax.diagnostics.reuse import tally
from cflat_jax.options import CommaSeparated, Options, Trait
from cflat_jax.training.chunk import Chunk
from cflat_jax.training.correction import correction_size
from cflat_jax.training.optimizers import OptimizerOptions
from cflat_jax.training.phases import Report
from cflat_jax.training.step import Carry, Problem, Turn

LANDSCAPE_OFFSETS = np.linspace(-0.5, 0.5, 11).round(2).tolist()
_USUAL_RADIUS = OptimizerOptions.model_fields["rho"].default
"""For C-Flat's exact terms, where the optimizer sets its own."""
Diagnosis = Literal["trace", "curvature", "terms"]


class DiagnosticOptions(Options):
    diagnose: Annotated[tuple[Diagnosis, ...], CommaSeparated, Trait.OBSERVING] = ()
    """Further measurements, separated by commas. trace saves every step. curvature measures
    flatness after each task. terms follows C-Flat's exact terms, at four more gradients a step."""


class Diagnostics:
    """The loop's observer for one phase."""

    def __init__(self, options: DiagnosticOptions, problem: Problem, rho: float | str) -> None:
        self.probes = "terms" in options.diagnose
        self._keeps_trace = "trace" in options.diagnose
        self._problem = problem
        self._rho = _USUAL_RADIUS if isinstance(rho, str) else rho
        self._terms = diagnostics.TermHistory()

    def probe(self, carry: Carry, chunk: Chunk) -> Report:
        return {"terms": self._terms.add(_exact_terms(self._problem, carry, chunk, self._rho))}

    def summary(self, reports: list[Report]) -> dict[str, Any]:
        names = [name for name in reports[0] if not name.startswith("sampled_")]
        columns = {name: [report[name] for report in reports] for name in names}
        terms = columns.pop("terms", None)
        parts = {
            "reuse": "gradient_norm" in columns and tally([columns]),
            "trace": self._keeps_trace and columns,
            "terms": terms,
        }
        summary: dict[str, Any] = {name: part for name, part in parts.items() if part}
        size = correction_size(reports)
        if size is not None:
            summary["correction"] = size
        return summary

    def curvature(self, carry: Carry, feed: Feed, epochs: Epochs) -> dict[str, Any]:
        """Measures the training loss on one batch, at one radius for all optimizers."""
        indices = np.random.default_rng(0).permutation(epochs.indices)[: epochs.batch_size]
        turn = Turn(next(feed.in_order(indices, epochs.batch_size)), None, 0)
        local = _loss, carry.params, carry.stats, self._problem, turn
        trace, trace_error = diagnostics.hessian_trace(*local)
        return {
            "sharpness": diagnostics.sharpness(*local),
            "flatness": diagnostics.flatness(*local),
            "top_eigenvalue": diagnostics.top_eigenvalue(*local),
            "hessian_trace": trace,
            "hessian_trace_error": trace_error,
            "landscape": diagnostics.landscape(*local, offsets=LANDSCAPE_OFFSETS).tolist(),
        }


def _loss(params: Any, stats: Any, problem: Problem, turn: Turn) -> jax.Array:
    return problem.loss_on(turn, stats)(params)[0]


@jax.jit
def _exact_terms(problem: Problem, carry: Carry, chunk: Chunk, rho: float) -> Any:
    loss = problem.loss_on(chunk.turn(chunk.start), carry.stats)
    return diagnostics.cflat_terms(jax.grad(lambda point: loss(point)[0]), carry.params, rho)
