"""The tables of one run, and of a model's evaluation."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from cflat_jax.data.changes import Changes
from cflat_jax.methods import depends_on_batch
from cflat_jax.report.cells import Name, Number, Table
from cflat_jax.report.names import backbone_name, data_name, method_name, optimizer_name
from cflat_jax.storage.results import Accuracy, Evaluation, Results
from cflat_jax.wording import counted, some_of

METRICS = {"avg": "Avg", "last": "Last", "forgetting": "Forgetting"}
_ONLINE_METRICS = {"anytime": "Anytime"}
_FEW_SHOT_METRICS = {
    "old_accuracy": "First task",
    "new_accuracy": "Later tasks",
    "harmonic_mean": "Harmonic mean",
    "performance_drop": "Drop",
}
LOWER_IS_BETTER = ("forgetting", "performance_drop")
MORE_METRICS = {
    "task_mean": "Task mean",
    "backward_transfer": "Backward transfer",
    "forward_transfer": "Forward transfer",
    "top5": "Top-5",
}
_COLLAPSE = 0.9
_NEAR_CHANCE = 1.2
_EXPLODED_LOSS = 5
"""As a multiple of the loss of guessing."""
_WEAK_CLASS = 15
_DOUBTS_SHOWN = 5
_LARGE_CORRECTION = 0.8


def published(optimizer: str, avg: float, last: float) -> str:
    figures = (
        f"{name} {Number(v, absent='not given')}" for name, v in (("Avg", avg), ("Last", last))
    )
    return f"Published figures for {optimizer}: {', '.join(figures)}"


def describe(results: Results, method: bool = True) -> str:
    config = results.config
    tasks = len(results.task_sizes)
    unit = "domain" if config["setting"] == "dil" else "task"
    text = f"{len(results.class_order)} classes in {counted(tasks, unit)}"
    if config.get("shots"):
        text += f", {config['shots']}-shot after the first"
    if config.get("online"):
        text += ", online"
    if config.get("blur"):
        text += f" with a blur of {config['blur']:g}"
    elif config.get("hide_tasks"):
        text += " with hidden tasks"
    if config["setting"] == "til":
        text += ", task known at test time"
    if method and depends_on_batch(config):
        text += ", prompts voted on by each test batch"
    if results.is_cross_validated:
        text += ", cross-validated"
    elif config.get("validation"):
        text += ", on a validation split"
    data = data_name(config["data"])
    text = Name.joined(data, ", ", text) if data else text
    if not method:
        return text
    backbone = backbone_name(config["backbone"])
    return Name.joined(method_name(config["method"]), " on ", backbone, ", ", text)


def main_metrics(run: Results) -> dict[str, str]:
    """Returns the fields that sum up a run of this protocol, each with its heading."""
    online = _ONLINE_METRICS if run.config.get("online") else {}
    few_shot = _FEW_SHOT_METRICS if run.config.get("shots") else {}
    return online | METRICS | few_shot


def _rivals(run: Results) -> int:
    """Returns among how many classes a test image is decided in the end."""
    return max(run.task_sizes) if run.config["setting"] == "til" else len(run.class_names)


def figure_of(run: Results, accuracy: Accuracy, metric: str) -> float | None:
    """Returns None where the figure would say nothing."""
    return None if metric == "top5" and _rivals(run) <= 5 else getattr(accuracy, metric)


def has_collapsed(run: Results) -> bool:
    """Says whether the loss has exploded, and left the network no better than guessing."""
    guessing = math.log(max(_rivals(run), 2))
    has_exploded = max(run.final_loss, default=0) > _EXPLODED_LOSS * guessing
    is_stuck = bool(run.final_loss) and run.final_loss[-1] >= guessing
    return (has_exploded or is_stuck) and run.last <= _NEAR_CHANCE * 100 / _rivals(run)


def has_only_idled(run: Results) -> bool:
    """Says whether the run had Turbo, which never added a term."""
    terms = (run.reuse.sharpness, run.reuse.flatness) if run.reuse else ()
    return bool(terms) and not any(term.trigger_rate for term in terms)


def remarks(run: Results) -> list[str]:
    found = []
    if has_collapsed(run):
        found.append(
            f"Training collapsed: it ends at chance, with a loss of {run.final_loss[-1]:.3g}. "
            "Try a lower --lr, or a smaller --rho."
        )
    if run.paper:
        found.append(published(run.config["optimizer"], run.paper.avg, run.paper.last))
    if has_only_idled(run):
        found.append(
            "Turbo corrected no step, so this is the base optimizer's result. It begins once its "
            "trigger has fired at a multiple of --k steps. Train for longer, or lower --k."
        )
    if run.reuse and (warning := run.reuse.warning(run.config["beta"])):
        found.append(warning)
    has_given_radius = run.config.get("rho") not in (None, 0, "auto")
    if run.correction and run.correction >= _LARGE_CORRECTION and has_given_radius:
        found.append(
            f"At --rho {run.config['rho']:g}, the correction is {run.correction:.1f} times as long "
            "as the gradient. If accuracy is poor, try a smaller radius."
        )
    if run.changes and run.changes.forgotten:
        found.append(_forgetting(run.changes))
    if run.changes and run.changes.not_unlearned:
        images = counted(run.changes.not_unlearned, "deleted or relabelled image")
        found.append(
            f"This model cannot unlearn, so its weights keep what they learned from {images}. To "
            "be rid of that, begin a new run."
        )
    if run.nearest_mean and run.config.get("predict_by") == "best":
        found.append(f"The saved model predicts by the {run.predicts_by.replace('-', ' ')}.")
    if run.untested_classes:
        found.append(f"No test images were found for {some_of(run.untested_classes)}.")
    if run.class_means_last is not None and run.last < run.class_means_last:
        found.append(
            f"With {run.config['optimizer']}, Last is below the {run.class_means_last:.2f} that "
            "the untouched backbone's class means score. --method simplecil gives that, untrained."
        )
    if run.prompt_use and len(run.task_sizes) > 1 and (warning := collapse(run.prompt_use)):
        found.append(warning)
    return found


def _about_images(run: Results) -> Iterator[str]:
    """Says what the accuracy hides, and which images to look at."""
    way = run.nearest_mean if run.nearest_mean and run.predicts_by != "classifier" else run
    if run.is_cross_validated:
        by_name = dict(zip(run.class_names, way.class_accuracy, strict=True))
        measured = {name: value for name, value in by_name.items() if not math.isnan(value)}
        if lone := [name for name in by_name if name not in measured]:
            yield f"Not measured, for lack of a second scene, and likely lower: {some_of(lone)}."
        weak = sorted((v, name) for name, v in measured.items() if v < way.last - _WEAK_CLASS)
        if weak:
            yield f"Well below that: {some_of([f'{name} ({v:.0f}%)' for v, name in weak])}."
    if run.near_copies:
        fate = "Each scene is tested once, by a model that has seen none of its shots."
        if not run.is_cross_validated:
            fate = "If the test images have any too, the accuracy is too high."
        yield f"Near copies of other training images: {run.near_copies:,}. {fate}"
    if run.doubts:
        yield f"Labels in doubt: {len(run.doubts):,}. `cflat report` shows them all."
        for doubt in run.doubts[:_DOUBTS_SHOWN]:
            yield f"  {doubt.path} is filed as {doubt.filed_as}, but looks like {doubt.other_class}"
    if run.doubles:
        yield f"Images filed twice: {len(run.doubles):,}. `cflat report` shows them."


def _forgetting(changes: Changes) -> str:
    text = f"The model never predicts {some_of(changes.forgotten)}, and keeps none of those images."
    if not changes.still_in_weights:
        return f"{text} It equals one that never learned them."
    return (
        f"{text} But its weights were trained on {some_of(changes.still_in_weights)}, and may "
        "still hold traces. To be rid of those, train again without these images."
    )


def collapse(use: Sequence[float]) -> str | None:
    """Returns a warning, if nearly all images choose the same prompts."""
    at_a_time = round(sum(use) / 100)
    share = sum(sorted(use)[-at_a_time:]) / sum(use)
    if at_a_time == len(use) or share < _COLLAPSE:
        return None
    return (
        f"The prompt pool has collapsed: {share:.0%} of the test images' choices go to the same "
        f"{at_a_time} of its {len(use)} prompts, so the tasks do not get prompts of their own."
    )


def speed(runs: Sequence[Results]) -> Number:
    """A method that trains nothing has none."""
    mean = statistics.mean(run.images_per_second for run in runs)
    digits = ",.0f" if mean >= 100 else ".1f" if mean >= 1 else ".2g"
    return Number(mean or None, digits, absent="")


def _summarising_metrics(run: Results) -> dict[str, str]:
    if len(run.task_sizes) == 1:  # All the others would repeat its accuracy.
        online = _ONLINE_METRICS if run.config.get("online") else {}
        return online | {"top5": MORE_METRICS["top5"]}
    metrics = main_metrics(run) | MORE_METRICS
    if 0 < run.earlier_tasks < len(run.task_sizes):
        metrics["old_accuracy"] = "Old tasks"
        metrics |= {"new_accuracy": "New tasks"} if any(run.task_sizes[run.earlier_tasks :]) else {}
    return metrics


def run_tables(run: Results, in_full: bool = False) -> list[Table]:
    columns: dict[str, Accuracy] = {"Classifier %": run}
    if run.nearest_mean is not None:
        columns["Nearest mean %"] = run.nearest_mean
    rows: list[list[str]] = [
        [
            str(stage + 1),
            str(min(sum(run.task_sizes[: stage + 1]), len(run.class_order))),
            *(Number(column.stage_accuracy[stage]) for column in columns.values()),
        ]
        for stage in range(len(run.task_sizes))
    ]
    for metric, label in _summarising_metrics(run).items():
        cells = [Number(figure_of(run, column, metric)) for column in columns.values()]
        if cells[0].digits or metric not in MORE_METRICS:
            rows.append([label, "", *cells])
    cost = (
        f"{run.grad_evals_per_step:.2f} gradients a step, {speed([run])} images a second, "
        f"{run.compile_seconds:.1f} s of compilation."
    )
    title = describe(run)
    if run.steps:
        title = Name.joined(title, ", with ", optimizer_name(run.config["optimizer"], [run]))
    said = [cost if run.steps else "No gradient steps.", *remarks(run), *_about_images(run)]
    tables = [Table("accuracy", title, ["After task", "Classes", *columns], rows, remarks=said)]
    tables += diagnostic_tables({optimizer_name(run.config["optimizer"], [run]): [run]})
    if in_full and run.class_accuracy:
        cells_by_class = zip(
            run.class_names, *(c.class_accuracy for c in columns.values()), strict=True
        )
        rows = [[name, *map(Number, values)] for name, *values in cells_by_class]
        tables.append(Table("classes", "Each class in the end", ["Class", *columns], rows))
    return tables


def evaluation_table(evaluation: Evaluation) -> Table:
    names = evaluation.class_names
    rows = []
    for at, counts in enumerate(evaluation.confusion):
        mistakes = [0 if other == at else count for other, count in enumerate(counts)]
        mistaken = names[mistakes.index(max(mistakes))] if any(mistakes) else ""
        rows.append([names[at], str(sum(counts)), Number(evaluation.class_accuracy[at]), mistaken])
    title = f"{evaluation.accuracy:.2f}% of {sum(map(sum, evaluation.confusion)):,} images"
    head = ["Class", "Images", "Accuracy %", "Most mistaken for"]
    notes = [*_trust(evaluation), *evaluation.notes]
    return Table("classes", title, head, rows, notes, evaluation.by).without_empty_columns()


def _trust(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.confidence is not None:
        yield (
            f"The predicted class has a mean probability of {evaluation.confidence:.2f}%. The "
            f"calibration error is {evaluation.calibration_error:.2f} points."
        )
    if evaluation.known_rejected is not None:
        others = evaluation.unknown_rejected
        of_others = "" if others is None else f", and {others:.2f}% of those of other classes"
        known = f"{evaluation.known_rejected:.2f}% of these images"
        yield f"--reject takes {known} for unknown{of_others}."


def diagnostic_tables(arms: Mapping[str, Sequence[Results]]) -> list[Table]:
    has_several = any(len(runs) > 1 for runs in arms.values())
    notes = ["The figures are those of the first seed."] if has_several else []
    firsts = {name: runs[0] for name, runs in arms.items() if runs}
    reuse: list[list[str]] = []
    curvature: list[list[str]] = []
    prompts: list[list[str]] = []
    for name, run in firsts.items():
        for label in ("sharpness", "flatness") if run.reuse else ():
            term = getattr(run.reuse, label)
            rates = term.trigger_rate, term.refresh_rate, term.reuse_rate
            fits = (Number(value, absent="") for value in (term.cosine, term.relative_size))
            percentages = (Number(100 * rate, ".1f") for rate in rates)
            reuse.append([Name.joined(name, f", {label}"), *percentages, *fits])
        for row in run.curvature:
            names = ("sharpness", "flatness", "top_eigenvalue", "hessian_trace")
            curvature.append([name, str(row["task"] + 1), *(Number(row[n], ".3g") for n in names)])
    pool = max(len(run.prompt_use or ()) for run in firsts.values())
    for name, run in firsts.items():
        if use := run.prompt_use:
            prompts.append(
                [name, *(Number(share, ".0f") for share in use), *[""] * (pool - len(use))]
            )
    tables = [
        Table(
            "reuse",
            "Turbo's terms",
            ["", "Fired %", "Refreshed %", "Reused %", "Cache's cosine", "Size ÷ gradient"],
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
        Table(
            "prompts",
            "Test images that choose each prompt, %",
            ["", *map(str, range(1, pool + 1))],
            prompts,
            notes,
        ),
    ]
    return [table.without_empty_columns() for table in tables if table.rows]
