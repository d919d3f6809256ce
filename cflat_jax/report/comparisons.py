"""The tables of a comparison."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from cflat_jax.report.baselines import cflat_row_for, partners_of
from cflat_jax.report.cells import Name, Number, Table, mark_best
from cflat_jax.report.costs import cost_table
from cflat_jax.report.differences import Estimate, order_of, pairs
from cflat_jax.report.names import method_name, named_runs, optimizer_name
from cflat_jax.report.tables import (
    LOWER_IS_BETTER,
    METRICS,
    MORE_METRICS,
    describe,
    diagnostic_tables,
    figure_of,
    has_collapsed,
    main_metrics,
    remarks,
    speed,
)
from cflat_jax.storage.results import Comparison, Reproduction, Results

_FAILED = Number(None, absent="failed")


def comparison_tables(
    comparison: Comparison,
    by: str = "classifier",
    in_full: bool = False,
    baseline: str | None = None,
) -> list[Table]:
    """`by` only says whose accuracies `comparison` holds."""
    if comparison.planned:
        return [cost_table(comparison.planned)]
    if paper := comparison.reproduces:
        accurate = paper.measures == "accuracy"
        scored = [_beside_the_paper(comparison, paper)] if accurate else []
        others = [] if accurate else [_memory(comparison, paper)]
    else:
        scored = [_accuracy(comparison)]
        if in_full:
            scored.append(_transfer(comparison))
        scored += [_grid(comparison, metric) for metric in ("avg", "last")]
        scored += [_differences(comparison, baseline), _trials(comparison)]
        others = diagnostic_tables(named_runs(comparison))
    tables = [*(table._replace(by=by) for table in scored), *others, _failures(comparison)]
    return [table.without_empty_columns() for table in tables if table.rows]


def title_of(comparison: Comparison) -> str:
    firsts = [runs[0] for runs in comparison.runs.values() if runs]
    return describe(firsts[0], method=len(set(map(describe, firsts))) == 1)


def _mean(runs: Sequence[Results], metric: str, deviation: bool = True) -> Number:
    values = np.array([figure_of(run, run, metric) for run in runs], float)
    spread = float(values.std(ddof=1)) if deviation and len(values) > 1 else None
    return Number(float(values.mean()), deviation=spread, absent="") if runs else _FAILED


def _repeats(comparison: Comparison) -> tuple[str, str]:
    """Puts into words what an arm has been run with, and the samples of an interval."""
    runs = max(comparison.runs.values(), key=len)
    orders = len(set(map(order_of, runs)))
    if orders == 1:
        return f"{len(runs)} seeds", "seeds"
    return f"{len(runs)} runs in {orders} class orders", "class orders, each a mean over its seeds"


def _about_deviations(comparison: Comparison, is_uneven: bool = False) -> list[str]:
    if all(len(runs) < 2 for runs in comparison.runs.values()):
        return []
    up_to = "up to " if is_uneven else ""
    return [f"Mean ± standard deviation over {up_to}{_repeats(comparison)[0]}."]


def _accuracy(comparison: Comparison) -> Table:
    arms = named_runs(comparison)
    metrics = main_metrics(max(arms.values(), key=len)[0])
    is_uneven = len({len(runs) for runs in arms.values()}) > 1 or bool(comparison.failures)
    rows = [
        [
            name,
            *([str(len(runs))] if is_uneven else []),
            *(_mean(runs, metric) for metric in metrics),
            _mean(runs, "grad_evals_per_step", deviation=False),
            speed(runs) if runs else _FAILED,
        ]
        for name, runs in arms.items()
    ]
    _mark_columns(rows, list(metrics), first=2 if is_uneven else 1)
    said = []
    notes = _about_deviations(comparison, is_uneven)
    if not notes:
        notes = ["One seed: differences in accuracy may be chance."]
        said.append("Try --seeds 3.")
    has_methods = any(comparison.arms[name].method for name in arms)
    for name, runs in arms.items():
        said += [f"{name}: {remark}" for run in runs[:1] for remark in remarks(run)]
        if len(runs) > 1 and (count := sum(map(has_collapsed, runs))):
            said.append(f"{name}: Training collapsed in {count} of {len(runs)} runs.")
    head = [Name("Method/optimizer", "Method") if has_methods else "Optimizer"]
    if is_uneven:
        head.append("Runs")
    head += [text if name in LOWER_IS_BETTER else f"{text} %" for name, text in metrics.items()]
    head += ["Grads/step", "Images/s"]
    return Table("accuracy", title_of(comparison), head, rows, notes, remarks=said)


def _mark_columns(rows: list[list[str]], metrics: list[str], first: int = 1) -> None:
    for column, metric in enumerate(metrics, first):
        mark_best((row[column] for row in rows), min if metric in LOWER_IS_BETTER else max)


def _transfer(comparison: Comparison) -> Table:
    arms = named_runs(comparison)
    rows = [[name, *(_mean(runs, m) for m in MORE_METRICS)] for name, runs in arms.items()]
    _mark_columns(rows, list(MORE_METRICS))
    notes = _about_deviations(comparison)
    return Table("transfer", "Further metrics, %", ["", *MORE_METRICS.values()], rows, notes)


def _grid(comparison: Comparison, metric: str) -> Table:
    cells: dict[str, dict[str, Number]] = {}
    for name, runs in comparison.runs.items():
        arm = comparison.arms[name]
        values = [getattr(run, metric) for run in runs]
        cell = Estimate.over(runs, values).cell(".2f") if runs else _FAILED
        cells.setdefault(arm.method, {})[arm.optimizer] = cell
    columns = list(dict.fromkeys(optimizer for row in cells.values() for optimizer in row))
    rows = [
        [method_name(method), *(row.get(column, "") for column in columns)]
        for method, row in cells.items()
        if method
    ]
    if len(columns) == 1:
        _mark_columns(rows, [metric])
    for row in rows:
        mark_best(row)
    notes = [f"Mean and 95% interval over {_repeats(comparison)[1]}."]
    if comparison.failures:
        notes.append("Failed runs are left out, which may flatter the rest of their cell.")
    every_run = [run for runs in comparison.runs.values() for run in runs]
    head = ["Method", *(optimizer_name(column, every_run) for column in columns)]
    table = Table(metric, f"{METRICS[metric]} %", head, rows, notes)
    if len(columns) == 1:
        return table
    return table._replace(bold_means="The best optimizer for each method is in bold.")


def _differences(comparison: Comparison, baseline: str | None) -> Table:
    # A single pair has no interval, so it is shown only where its difference is the point.
    pairs_turbo = any(cflat_row_for(comparison, name) for name in comparison.runs)
    fewest_pairs = 1 if baseline or pairs_turbo or comparison.controls else 2
    rows = []
    for name, runs in named_runs(comparison).items():
        for label, subtracted in _subtracted(comparison, name, baseline):
            paired = pairs(runs, subtracted)
            if len(paired) >= fewest_pairs:
                rows.append([Name.joined(name, " − ", label), *_difference_cells(paired)])
    if any(len(runs) > 1 for runs in comparison.runs.values()):
        notes = [f"The intervals are over {_repeats(comparison)[1]}."]
    else:
        notes = ["One seed gives no interval."]
    said = []
    if comparison.controls:
        notes.append("A control is the base optimizer with more epochs.")
    elif any(arm.optimizer == "vanilla" for arm in comparison.arms.values()):
        said.append("--control adds vanilla at the same number of gradients.")
    head = ["", "Gradients", "Avg", "Last", "Avg is", "Last is"]
    return Table(
        "differences", "Paired differences, with 95% intervals", head, rows, notes, remarks=said
    )


def _subtracted(
    comparison: Comparison, row: str, baseline: str | None
) -> Iterator[tuple[str, list[Results]]]:
    """Yields the label and the runs of everything that a row is paired with."""
    row_names = {name: name for name in named_runs(comparison)}
    for partner in partners_of(comparison, row, baseline):
        arm = comparison.arms[partner]
        has_same_method = arm.method == comparison.arms[row].method
        runs = comparison.runs[partner]
        yield optimizer_name(arm.optimizer, runs) if has_same_method else row_names[partner], runs
    yield "control", comparison.controls.get(row, [])


def _difference_cells(paired: Sequence[tuple[Results, Results]]) -> list[str]:
    avg, last = (Estimate.of_gap(paired, metric) for metric in ("avg", "last"))
    ours, theirs = (sum(run.grad_evals for run in side) for side in zip(*paired, strict=True))
    ratio = Number(ours / theirs if theirs else None, absent="", suffix="×")
    verdicts = ["collapsed"] * 2 if _collapses(paired) else [avg.verdict, last.verdict]
    return [ratio, avg.cell(), last.cell(), *verdicts]


def _collapses(paired: Sequence[tuple[Results, Results]]) -> bool:
    """Collapsed runs scatter so widely that an interval would take them for noise."""
    own = [has_collapsed(run) and not has_collapsed(baseline) for run, baseline in paired]
    return 2 * sum(own) > len(own)


def _trials(comparison: Comparison) -> Table:
    rows = []
    diverged = [Number(None, absent="diverged"), ""]
    names = {name: name for name in named_runs(comparison)}
    for trial in comparison.trials:
        measured = [_mean(trial.runs, "avg"), speed(trial.runs)] if trial.runs else diverged
        finals = comparison.runs.get(trial.optimizer, [])[:1]
        is_chosen = any(trial.setting.items() <= run.config.items() for run in finals)
        rows.append([names[trial.optimizer], trial.label, *measured, "chosen" if is_chosen else ""])
    head = ["Optimizer", "Setting", "Avg %", "Images/s", ""]
    return Table("sweep", "The sweep, on the validation split", head, rows)


def _failures(comparison: Comparison) -> Table:
    rows = [[failure.run, failure.message] for failure in comparison.failures]
    return Table(
        "failures", "Failed runs", ["Run", "Cause"], rows, remarks=["Resuming tries them again."]
    )


def _departures(paper: Reproduction) -> list[str]:
    note = "* Not the paper's experiment: the data or an option differs, so there is no difference."
    return [note, *paper.notes] if paper.departures else paper.notes


def _label(name: str, paper: Reproduction) -> str:
    return Name.joined(name, " *") if name in paper.departures else name


def _beside_the_paper(comparison: Comparison, paper: Reproduction) -> Table:
    rows = []
    for name, runs in named_runs(comparison).items():
        rows.append([_label(name, paper)])
        for metric, published in zip(("avg", "last"), paper.paper[name], strict=True):
            is_comparable = runs and name not in paper.departures
            ours = (
                statistics.mean(getattr(run, metric) for run in runs) if is_comparable else math.nan
            )
            gap = Number(ours - published, "+.2f", absent="")
            rows[-1] += [_mean(runs, metric), Number(published, absent=""), gap]
        rows[-1] += [_mean(runs, "grad_evals_per_step", False), speed(runs) if runs else _FAILED]
    head = [f"{m}{part}" for m in ("Avg", "Last") for part in (" %", ": paper", " − paper")]
    notes = _about_deviations(comparison) + _departures(paper)
    return Table("paper", paper.title, ["", *head, "Grads/step", "Images/s"], rows, notes)


def _memory(comparison: Comparison, paper: Reproduction) -> Table:
    measures = {"trained_parameters": 1e6, "total_parameters": 1e6, "peak_device_bytes": 2**30}
    rows = []
    for name, runs in named_runs(comparison).items():
        ours = [
            max((getattr(run, measure) or math.nan for run in runs), default=math.nan) / unit
            for measure, unit in (measures | {"step_bytes": 2**30}).items()
        ]
        gap = None if name in paper.departures else ours[2] - paper.paper[name][2]
        beside = (Number(v) for pair in zip(ours, paper.paper[name], strict=False) for v in pair)
        rows.append([_label(name, paper), *beside, Number(gap, "+.2f", absent=""), Number(ours[3])])
    head = [f"{m}{part}" for m in ("Trained M", "Total M", "Peak GB") for part in ("", ": paper")]
    head = ["", *head, "Peak − paper", "Step GB"]
    return Table("paper", paper.title, head, rows, _departures(paper))
