"""Shows what Turbo's shortcuts are worth on your loss, and how flat a minimum is."""

from cflat_jax.diagnostics.curvature import (
    flatness,
    hessian_trace,
    landscape,
    sharpness,
    top_eigenvalue,
)
from cflat_jax.diagnostics.precision import PrecisionCheck, check_precision
from cflat_jax.diagnostics.reuse import ReuseSummary, TermSummary, step_record, summarise
from cflat_jax.diagnostics.terms import TermHistory, cflat_terms

__all__ = [
    "PrecisionCheck",
    "ReuseSummary",
    "TermHistory",
    "TermSummary",
    "cflat_terms",
    "check_precision",
    "flatness",
    "hessian_trace",
    "landscape",
    "sharpness",
    "step_record",
    "summarise",
    "top_eigenvalue",
]
