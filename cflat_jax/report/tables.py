"""What the tables say, whatever they are written in."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from cflat_jax.errors import some_of
from cflat_jax.report.differences import Difference
from cflat_jax.results import Accuracy, Comparison, Evaluation, Results

_METRICS = ("avg", "last", "forgetting")


class Table(NamedTuple):
    name: str
    title: str
    head: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()


def shown(accuracy: float | None, unit: str = "") -> str:
    return "not measured" if accuracy is None or math.isnan(accuracy) else f"{accuracy:.2f}{unit}"


def describe(results: Results) -> str:
    config, tasks = results.config, len(results.task_sizes)
    unit = "domain" if config["setting"] == "dil" else "task"
    text = (
        f"{config['method']} on {config['backbone']}, "
        f"{len(results.class_order)} classes in {tasks} {unit}{'s' * (tasks > 1)}"
    )
    if config["setting"] == "til":
        text += ", task known at test time"
    if config.get("prompt_choice") == "batch":
        text += ", prompts voted on by each test batch"
    return text + ", on a validation split" * bool(config.get("validation"))


def _remarks(run: Results) -> list[str]:
    remarks = []
    if run.paper:
        figures = f"Avg {run.paper.avg:.2f}, Last {run.paper.last:.2f}"
        remarks.append(f"The paper's figures for {run.config['optimizer']}: {figures}")
    if run.reuse and (warning := run.reuse.warning(run.config["beta"])):
        remarks.append(warning)
    if run.untested_classes:
        remarks.append(f"No test images were found for {some_of(run.untested_classes)}.")
    if run.class_means_last is not None and run.last < run.class_means_last:
        remarks.append(
            f"With {run.config['optimizer']}, Last is below the {run.class_means_last:.2f} that "
            "the untouched backbone's class means score. --method simplecil gives that, untrained."
        )
    return remarks


def _mean(values: Sequence[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{deviation}"


def _speed(runs: Sequence[Results]) -> str:
    speed = statistics.mean(run.images_per_second for run in runs)
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"


def run_tables(run: Results) -> list[Table]:
    columns: dict[str, Accuracy] = {"Classifier %": run}
    if run.nearest_mean is not None:
        columns["Nearest mean %"] = run.nearest_mean
    rows = [
        [
            str(stage + 1),
            str(min(sum(run.task_sizes[: stage + 1]), len(run.class_order))),
            *(shown(column.stage_accuracy[stage]) for column in columns.values()),
        ]
        for stage in range(len(run.task_sizes))
    ]
    rows += [
        [m.capitalize(), "", *(shown(getattr(c, m)) for c in columns.values())] for m in _METRICS
    ]
    for age in ("old", "new") if run.earlier_tasks else ():
        ends = (shown(getattr(column, f"{age}_accuracy")) for column in columns.values())
        rows.append([f"{age.capitalize()} tasks", "", *ends])
    cost = (
        f"{run.grad_evals_per_step:.2f} gradients a step, {_speed([run])} images a second, "
        f"{run.compile_seconds:.1f} s of compilation."
    )
    title = f"{describe(run)}, with {run.config['optimizer']}"
    notes = [cost if run.steps else "No gradient steps.", *_remarks(run)]
    accuracy = Table("accuracy", title, ["After task", "Classes", *columns], rows, notes)
    return [accuracy, *_diagnostic_tables({run.config["optimizer"]: [run]})]


def evaluation_table(evaluation: Evaluation) -> Table:
    names, rows = evaluation.class_names, []
    for at, counts in enumerate(evaluation.confusion):
        mistakes = [0 if other == at else count for other, count in enumerate(counts)]
        mistaken = names[mistakes.index(max(mistakes))] if any(mistakes) else ""
        rows.append([names[at], str(sum(counts)), shown(evaluation.class_accuracy[at]), mistaken])
    images = sum(map(sum, evaluation.confusion))
    title = (
        f"{evaluation.accuracy:.2f}% of {images:,} images, by the {evaluation.by.replace('-', ' ')}"
    )
    head = ["Class", "Images", "Accuracy %", "Most mistaken for"]
    return Table("classes", title, head, rows, evaluation.notes)


def comparison_tables(comparison: Comparison) -> list[Table]:
    first = next(iter(comparison.runs.values()))
    rows = [
        [
            name,
            *(_mean([getattr(run, metric) for run in runs]) for metric in _METRICS),
            f"{statistics.mean(run.grad_evals_per_step for run in runs):.2f}",
            _speed(runs),
        ]
        for name, runs in comparison.runs.items()
    ]
    notes = [
        f"Mean ± standard deviation over {len(first)} seeds."
        if len(first) > 1
        else "One seed: differences in accuracy may be chance. Try --seeds 3.",
        *(remark for runs in comparison.runs.values() for remark in _remarks(runs[0])),
    ]
    head = ["Optimizer", "Avg %", "Last %", "Forgetting", "Grads/step", "Images/s"]
    tables = [Table("accuracy", describe(first[0]), head, rows, notes)]
    tables += [_differences(comparison), _trials(comparison), *_diagnostic_tables(comparison.runs)]
    return [table for table in tables if table.rows]


def _differences(comparison: Comparison) -> Table:
    rows, vanilla = [], comparison.runs.get("vanilla", [])
    for name, runs in comparison.runs.items():
        baselines = {"vanilla": vanilla, "control": comparison.controls.get(name, [])}
        for label, baseline in baselines.items():
            if name != "vanilla" and baseline and (len(runs) > 1 or comparison.controls):
                avg, last = (Difference.of(runs, baseline, metric) for metric in ("avg", "last"))
                ours, theirs = (sum(run.grad_evals for run in arm) for arm in (runs, baseline))
                ratio = f"{ours / theirs:.2f}×" if theirs else ""
                rows.append([f"{name} − {label}", ratio, str(avg), str(last), avg.verdict])
    note = (
        "A control is vanilla with more epochs."
        if comparison.controls
        else ("--control adds vanilla at the same number of gradients.")
    )
    head = ["", "Gradients", "Avg", "Last", "Avg is"]
    return Table("differences", "Paired differences, with 95% intervals", head, rows, [note])


def _trials(comparison: Comparison) -> Table:
    rows = []
    for trial in comparison.trials:
        final = comparison.runs[trial.optimizer][0].config
        measured = [_mean([r.avg for r in trial.runs]), _speed(trial.runs)] if trial.runs else None
        is_chosen = all(final[name] == value for name, value in trial.setting.items())
        rows.append(
            [trial.optimizer, trial.label, *(measured or ["diverged", ""]), "chosen" * is_chosen]
        )
    head = ["Optimizer", "Setting", "Avg %", "Images/s", ""]
    return Table("sweep", "The sweep, on the validation split", head, rows)


def _diagnostic_tables(arms: dict[str, list[Results]]) -> list[Table]:
    notes = ["Of the first seed."] * any(len(runs) > 1 for runs in arms.values())
    reuse, curvature = [], []
    for name, (run, *_) in arms.items():
        for label in ("sharpness", "flatness") if run.reuse else ():
            term = getattr(run.reuse, label)
            rates = (f"{r:.1%}" for r in (term.trigger_rate, term.refresh_rate, term.reuse_rate))
            fits = ("" if v is None else f"{v:.2f}" for v in (term.cosine, term.relative_size))
            reuse.append([label, *rates, *fits])
        for row in run.curvature:
            names = ("sharpness", "flatness", "top_eigenvalue", "hessian_trace")
            curvature.append([name, str(row["task"] + 1), *(f"{row[n]:.3g}" for n in names)])
    tables = [
        Table(
            "reuse",
            "Turbo's terms",
            ["", "Fired", "Refreshed", "Reused", "Cache's cosine", "Size ÷ gradient"],
            reuse,
            notes,
        ),
        Table(
            "curvature",
            "Curvature of the training loss, on one batch",
            ["Optimizer", "Task", "Sharpness", "Flatness", "Top eigenvalue", "Trace"],
            curvature,
            notes,
        ),
    ]
    return [table for table in tables if table.rows]
