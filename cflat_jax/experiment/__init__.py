"""Continual-learning experiments: what the `cflat` command does, from Python."""

from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.assessment import evaluate
from cflat_jax.experiment.comparison import compare
from cflat_jax.experiment.exporting import export
from cflat_jax.experiment.learning import learn
from cflat_jax.experiment.model import Model, load, predict
from cflat_jax.experiment.reproduction import reproduce
from cflat_jax.experiment.running import run
from cflat_jax.report.page import report
from cflat_jax.results import Accuracy, Comparison, Evaluation, Results

__all__ = [
    "Accuracy",
    "Comparison",
    "Evaluation",
    "ExperimentError",
    "Model",
    "Results",
    "compare",
    "evaluate",
    "export",
    "learn",
    "load",
    "predict",
    "report",
    "reproduce",
    "run",
]
