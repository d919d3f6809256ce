"""Runs a grid of methods and optimizers from the same weights, on the same batches."""

import concurrent.futures
import dataclasses
import os
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from cflat_jax.backends.hosts import is_first_host
from cflat_jax.config.checking import check_group, check_options, fields_for, refuse_collisions
from cflat_jax.config.choosing import Choices, in_words, precision_for, values_of
from cflat_jax.config.schema import FIELDS, SavingOptions, Values, as_json
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.execution.log import checked_callback
from cflat_jax.experiment.grid.axes import ComparisonOptions, Variant
from cflat_jax.experiment.grid.cells import Cell, Cells
from cflat_jax.experiment.grid.driver import Driver
from cflat_jax.experiment.grid.jobs import Arms, Finished, Jobs, in_turns
from cflat_jax.experiment.grid.resuming import asked_of_comparison
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.options import within, without
from cflat_jax.progress import Progress
from cflat_jax.report.plots import comparison_figure
from cflat_jax.report.style import png
from cflat_jax.storage.comparison_folder import ComparisonFolder
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.manifest import Request
from cflat_jax.storage.results import Arm, Comparison, Results, Trial
from cflat_jax.training.loop import Diverged
from cflat_jax.training.optimizers import OptimizerOptions


def compare(
    *,
    preset: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    executor: concurrent.futures.Executor | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Comparison:
    """Runs each method with each optimizer, class order and seed.

    Runs of one order and seed share their first weights and batches. Exemplars are chosen by each
    run's own network, so from the second task on they may differ. A run that fails is listed in
    `failures`, and the others go on; only if all fail is its error raised.

    Args:
        preset: As for `run`.
        out: The folder for `comparison.json`, `comparison.png` and a folder for each run. With
            None, nothing is written.
        progress: Whether to show progress on standard error.
        executor: Takes the runs, instead of this process.
        callback: As for `run`, with the run's folder as `run`. It is called where the run is.
        **options: The flags of `cflat compare`, with underscores: those of `run` without
            `optimizer`, and `methods=["replay", Mine], optimizers=["vanilla", ("turbo", {"k": 9})],
            orders=3, seeds=2, control=True, sweep={"rho": [0.02, 0.05]}, workers=2`. A resumed
            comparison may add methods, optimizers, orders and seeds. `baseline="cflat"` names the
            optimizer or method against which `report(out)` takes the paired differences.
    """
    where = check_group(WorkerOptions, options)
    where.prepare(executor)
    display = Progress(progress and is_first_host())
    callback = checked_callback(callback)
    folder = ComparisonFolder(out, within(options, SavingOptions))
    begun = folder.begun_runs()
    given = without(options, WorkerOptions, SavingOptions)
    asked = asked_of_comparison(folder, begun, preset, given)

    axes = check_group(ComparisonOptions, asked.options)
    shared = without(asked.options, ComparisonOptions)
    axes.check(shared)
    _refuse_grids_names(axes, shared, within(options, WorkerOptions, ComparisonOptions))
    named = folder.saved.named if folder.saved and folder.has_work else axes.named()
    planner = Planner(asked.preset, display, asked.settled, begun)
    is_open = not begun and "precision" not in {**planner.preset.options, **shared}
    if is_open and (chosen := _shared_precision(axes)):
        display.note(in_words(chosen))
        shared = {**shared, **values_of(chosen)}
    cells = Cells.of(planner, axes, shared, named)
    saved_axes = axes.model_dump(mode="json", fallback=repr, exclude_none=True)
    request = Request(
        preset=planner.preset.name or None,
        options=as_json(cells.shared) | saved_axes,
        settled=dict(asked.settled),
        named=named,
    )
    grid = _ComparisonGrid(cells, request, axes.control)
    return Driver(planner, folder, display, callback).drive(grid, where, executor)


def _shared_precision(axes: ComparisonOptions) -> Choices:
    """If one run needs a higher precision, all take it, so that they can be compared."""
    of_runs = [{"optimizer": v.choice, **v.options} for v in axes.optimizers]
    of_runs += [*(variant.options for variant in axes.methods), *axes.settings()]
    if any("precision" in options for options in of_runs):
        return {}
    return precision_for(check_options(within(options, OptimizerOptions)) for options in of_runs)


def _refuse_grids_names(axes: ComparisonOptions, shared: Values, of_the_grid: Values) -> None:
    """Refuses a user's own method or optimizer with an option such as `seeds`, if that is given."""
    choices = [("method", shared.get("method"))]
    choices += [("method", variant.choice) for variant in axes.methods]
    choices += [("optimizer", variant.choice) for variant in axes.optimizers]
    for kind, choice in choices:
        brought = fields_for({kind: choice}).keys() - FIELDS.keys()
        refuse_collisions(choice, brought, of_the_grid)


@dataclasses.dataclass(frozen=True)
class _ComparisonGrid:
    """First come a sweep's trials, then each cell's own runs, and then the controls."""

    cells: Cells
    request: Request
    has_controls: bool
    chosen: None = None
    needs_fresh_processes: bool = False

    def certain_jobs(self) -> Jobs:
        return in_turns(self._trials()) | in_turns(self._first_settings(are_swept=False))

    def likely_jobs(self) -> Jobs:
        """With a sweep, the first setting stands in for the one that is yet to be chosen."""
        return in_turns(self._first_settings(are_swept=True))

    def plot(self, comparison: Comparison) -> bytes:
        return png(comparison_figure(comparison))

    def carry_out(self, run: Callable[[Arms], Finished]) -> Comparison:
        cells = self.cells.by_label
        tried = run(self._trials())
        trials: list[Trial] = []
        best = {}
        undecided = {}
        for label, cell in cells.items():
            of_cell, errors = self._judged(cell, tried)
            trials += of_cell
            scores = [trial.mean_avg for trial in of_cell] or [0]
            if errors:
                undecided[label] = errors
            else:
                best[label] = cell.settings[scores.index(max(scores))]

        done = run({label: self.cells.jobs(cells[label], best[label]) for label in best})
        runs = {label: done.runs.get(label, {}) for label in cells}
        done = Finished(runs, done.errors | undecided)
        done.raise_if_all_failed()
        controls = run(self._controls(best, done.results) if self.has_controls else {})
        return Comparison(
            runs=done.results,
            arms={label: _arm(cell, list(runs[label])) for label, cell in cells.items()},
            trials=trials,
            controls=controls.results,
            failures=done.failures + controls.failures,
        )

    def _first_settings(self, are_swept: bool) -> Arms:
        return {
            label: self.cells.jobs(cell, cell.settings[0])
            for label, cell in self.cells.by_label.items()
            if cell.is_swept == are_swept
        }

    def _trials(self) -> Arms:
        arms: dict[str, Jobs] = {}
        for cell in self.cells.by_label.values():
            arms.update(self.cells.trials_of(cell))
        return arms

    def _judged(self, cell: Cell, tried: Finished) -> tuple[list[Trial], dict[str, Exception]]:
        """Returns the cell's trials, and any errors that leave no setting to choose.

        A setting that diverges is merely left out.
        """
        trials = []
        errors: dict[str, Exception] = {}
        for folder, setting in zip(self.cells.trials_of(cell), cell.settings, strict=False):
            config = self.cells.plan(cell, setting).manifest.config
            values = {name: config[name] for name in setting if name in config}
            failed = tried.errors[folder]
            runs = [] if failed else tried.results[folder]
            trials.append(Trial(optimizer=cell.label, setting=values, runs=runs))
            errors |= {run: e for run, e in failed.items() if not isinstance(e, Diverged)}
        if trials and not errors and not any(trial.runs for trial in trials):
            errors[cell.label] = ExperimentError(
                f"{cell.label} diverged with every swept setting. Lower --lr or --rho."
            )
        return trials, errors

    def _controls(self, best: Mapping[str, Values], runs: Mapping[str, list[Results]]) -> Arms:
        """Gives each arm a vanilla one that trains for as many gradients."""
        cells = self.cells.by_label
        gradients = {
            label: statistics.mean(run.grad_evals for run in of_arm)
            for label, of_arm in runs.items()
            if of_arm
        }
        arms = {}
        for label in gradients:
            plain = cells[cells[label]._replace(optimizer=Variant("vanilla", {})).label]
            if plain.label == label or not gradients.get(plain.label):
                continue
            recipe = self.cells.plan(plain, best[plain.label]).config.recipe
            longer = recipe.stretched(gradients[label] / gradients[plain.label])
            folder = f"controls/{plain.row}epochs-{longer['first_epochs']}-{longer['epochs']}"
            arms[label] = self.cells.jobs(plain, best[plain.label], folder, **longer)
        return arms


def _arm(cell: Cell, folders: list[str]) -> Arm:
    method = cell.method.label if cell.method else ""
    return Arm(method=method, optimizer=cell.optimizer.label, folders=folders)
