"""Gathers a finished run's results."""

import dataclasses
import importlib.metadata
import platform
import statistics
from typing import Any

import cflat_jax
from cflat_jax.data.table import Table
from cflat_jax.diagnostics.reuse import from_tallies
from cflat_jax.experiment.execution.course import Ending
from cflat_jax.experiment.metrics import summarise
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.suspects import findings
from cflat_jax.methods.core.bank import WithBank, bank_of
from cflat_jax.methods.probe import Probe
from cflat_jax.storage.checkpoints import History
from cflat_jax.storage.results import PaperFigures, Results

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")


def options_of(plan: Plan) -> dict[str, Any]:
    """Returns the fields that say what was asked for."""
    paper = plan.paper_figures.get(plan.manifest.config["optimizer"])
    return {
        "config": plan.manifest.config,
        "preset": plan.manifest.preset,
        "paper": PaperFigures(avg=paper[0], last=paper[1]) if paper else None,
    }


def outcome_of(plan: Plan, ending: Ending, class_means_last: float | None) -> tuple[Results, Table]:
    """Returns the results, and the table of what the run has learned."""
    method = plan.method
    results = _results(plan, ending.history, ending.parameters)
    table = plan.table_before.after(plan.stream, ending.kept_images)
    more: dict[str, object] = {"class_means_last": class_means_last}
    is_experiment = not plan.is_alone or (plan.dataset.is_published and type(method) is not Probe)
    if isinstance(method, WithBank) and not is_experiment:
        more |= findings(method, bank_of(ending.state), table)
    return results.model_copy(update=more), table


def _results(plan: Plan, history: History, total_parameters: int) -> Results:
    stream = plan.stream
    devices = plan.backend.devices
    cost = history.cost
    nearest = history.nearest_mean_stages
    rows = history.curves
    tallies = [row["reuse"] for row in rows if "reuse" in row]
    corrections = [row["correction"] for row in rows if "correction" in row]

    def online_tests(key: str) -> list[tuple[int, float]]:
        return [(row["arrived"], row[key]) for row in rows if key in row]

    return Results(
        **dict(summarise(history.stages, online_tests("online_accuracy"))),
        nearest_mean=summarise(nearest, online_tests("online_nearest_mean_accuracy"))
        if nearest
        else None,
        predicts_by=history.way(plan.config.predict_by),
        is_cross_validated=stream.is_cross_validated,
        changes=plan.edit.changes if plan.edit else None,
        doubles=plan.doubles,
        class_order=list(stream.class_order),
        class_names=list(stream.class_names),
        task_sizes=[task.stop - task.start for task in stream.tasks],
        earlier_tasks=stream.earlier_tasks,
        untested_classes=[*dict.fromkeys(str(stream.label_names[n]) for n in stream.untested)],
        final_loss=list({row["task"]: row["loss"] for row in rows if "loss" in row}.values()),
        grad_evals_per_step=cost.grad_evals / cost.steps if cost.steps else 0.0,
        images_per_second=cost.images / cost.train_seconds if cost.steps else 0.0,
        **dataclasses.asdict(cost),
        wall_seconds=history.wall_seconds,
        peak_device_bytes=history.peak_device_bytes,
        total_parameters=total_parameters,
        correction=statistics.median(corrections) if corrections else None,
        reuse=from_tallies(tallies) if tallies else None,
        curvature=[{"task": row["task"]} | row["curvature"] for row in rows if "curvature" in row],
        prompt_use=history.stages[-1].prompt_use or None,
        data_checksum=plan.data_checksum,
        **options_of(plan),
        weights_sha256=plan.manifest.weights_sha256,
        versions={"cflat_jax": cflat_jax.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        device=devices.first.device_kind,
        num_devices=devices.count,
        feed=plan.feed.name,
    )
