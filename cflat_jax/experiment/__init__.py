"""Continual-learning experiments: what the `cflat` command does, from Python."""

from cflat_jax.data.changes import Changes
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.embedding import embed
from cflat_jax.experiment.grid.comparison import compare
from cflat_jax.experiment.grid.reproduction import reproduce
from cflat_jax.experiment.single import forget, learn, run
from cflat_jax.experiment.trained.decisions import Predictions
from cflat_jax.experiment.trained.evaluation import evaluate
from cflat_jax.experiment.trained.exporting import export
from cflat_jax.experiment.trained.model import Model, load, predict
from cflat_jax.experiment.trained.stripping import strip
from cflat_jax.report.page import report
from cflat_jax.storage.results import Accuracy, Comparison, Evaluation, Planned, Results

__all__ = [
    "Accuracy",
    "Changes",
    "Comparison",
    "Evaluation",
    "ExperimentError",
    "Model",
    "Planned",
    "Predictions",
    "Results",
    "compare",
    "embed",
    "evaluate",
    "export",
    "forget",
    "learn",
    "load",
    "predict",
    "report",
    "reproduce",
    "run",
    "strip",
]
