"""Runs a grid of methods and optimizers from the same weights, on the same batches."""

import concurrent.futures
import dataclasses
import itertools
import os
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from cflat_jax.backends.devices import is_first_host
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.grid.arms import Arms, Finished, Repeats, in_turns
from cflat_jax.config.schema import (
    FIELDS,
    as_json,
    check_group,
    check_options,
    fields_for,
    refuse_collisions,
)
from cflat_jax.experiment.grid.driver import Engine, Plans
from cflat_jax.experiment.grid.axes import ComparisonOptions, Variant
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.planning.plan import Planner
from cflat_jax.config.presets import override
from cflat_jax.experiment.resuming import merge
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.options import within, without
from cflat_jax.progress import Progress
from cflat_jax.report.plots import comparison_figure, png
from cflat_jax.storage.results import Arm, Comparison, Results, Trial
from cflat_jax.storage import folder
from cflat_jax.storage.curves import Callback
from cflat_jax.storage.manifest import Manifest, Request
from cflat_jax.training.loop import Diverged

_VALIDATION = 0.1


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
            comparison may add methods, optimizers, orders and seeds.
    """
    (where := check_group(WorkerOptions, options)).prepare(executor)
    of_the_grid = within(options, WorkerOptions, ComparisonOptions)
    options = without(options, WorkerOptions)
    display = Progress(progress and is_first_host())
    output, preset, options, settled = merge(Request, out, preset, options, callback)
    own = check_group(ComparisonOptions, options)
    own.check(shared := without(options, ComparisonOptions))
    choices = [("method", shared.get("method")), *(("method", v.choice) for v in own.methods)]
    for kind, choice in (*choices, *(("optimizer", v.choice) for v in own.optimizers)):
        refuse_collisions(choice, fields_for({kind: choice}).keys() - FIELDS.keys(), of_the_grid)

    named = ["method"] * bool(own.methods) + ["order"] * (own.orders > 1)
    begun = []
    if output.folder and (saved := output.saved(Request)) and folder.work_in(output.folder):
        named = saved.named
        begun = [Manifest.load(run) for run in folder.runs_in(output.folder)]
    planner = Planner(preset, display, settled, begun)
    grid, engine = _Grid.of(planner, own, shared, named), Engine(planner, output, display)
    # With a sweep, the first setting stands in for the one that is yet to be chosen.
    finals = {label: grid.plans(cell, cell.settings[0]) for label, cell in grid.cells.items()}
    certain = {label: finals[label] for label, cell in grid.cells.items() if not cell.settings[1:]}
    trials = grid.trials()

    with output.claimed(not where.dry_run):
        planned = engine.check(in_turns(trials) | in_turns(certain))
        announce([*in_turns(finals).values(), *in_turns(trials).values()], display)
        if where.dry_run:
            swept = in_turns({label: finals[label] for label in finals if label not in certain})
            unsaved = dataclasses.replace(engine, output=dataclasses.replace(output, folder=None))
            return Comparison(runs={}, planned=planned + unsaved.check(swept))
        with where.opened(executor) as opened:
            asked = as_json(grid.shared) | own.model_dump(mode="json", fallback=repr)
            name = planner.preset.name or None
            output.begin(Request(preset=name, options=asked, settled=settled, named=named))
            comparison = _carry_out(grid, dataclasses.replace(engine, executor=opened), own.control)
        output.save(comparison)
        if output.folder is not None and is_first_host():
            folder.write(output.folder / folder.PLOT_NAME, png(comparison_figure(comparison)))
    for failure in comparison.failures:
        display.warn(f"{failure.run} failed. {failure.message}")
    return comparison


class _Cell(NamedTuple):
    method: Variant | None
    """None if the comparison has a single one, among its shared options."""
    optimizer: Variant
    row: str
    """The method's part of its folders."""
    settings: list[dict[str, Any]]

    @property
    def label(self) -> str:
        return "/".join(variant.label for variant in (self.method, self.optimizer) if variant)

    @property
    def options(self) -> dict[str, Any]:
        own = {"method": self.method.choice} | self.method.options if self.method else {}
        return override(own, {"optimizer": self.optimizer.choice} | self.optimizer.options)


@dataclasses.dataclass(frozen=True)
class _Grid:
    planner: Planner
    repeats: Repeats
    shared: dict[str, Any]
    brought: set[str]
    """The options that any cell knows. One that came with another's class is no error."""
    cells: dict[str, _Cell]

    @classmethod
    def of(
        cls, planner: Planner, own: ComparisonOptions, shared: dict[str, Any], named: list[str]
    ) -> "_Grid":
        methods: tuple[Variant | None, ...] = own.methods or (None,)
        cells = []
        for method, optimizer in itertools.product(methods, own.optimizers):
            is_named = "method" in named or method is not methods[0]
            cells.append(
                _Cell(method, optimizer, f"{method.folder}/" if method and is_named else "", [])
            )
        brought = {name for cell in cells for name in fields_for(shared | cell.options)}
        repeats = Repeats(own.orders, own.seeds, "order" in named)
        grid, checked = cls(planner, repeats, shared, brought, {}), dict[str, Any]()
        for cell in cells:
            checked |= check_options(grid._known(cell, shared))
        distinct = {c.label: c._replace(settings=grid._distinct(c, own.settings())) for c in cells}
        return dataclasses.replace(grid, shared={n: checked[n] for n in shared}, cells=distinct)

    def _known(self, cell: _Cell, options: Mapping[str, Any]) -> dict[str, Any]:
        """With the cell's method and optimizer, and without what only other cells know."""
        choices = {n: v for n, v in cell.options.items() if n in ("method", "optimizer")}
        foreign = self.brought - fields_for(dict(options) | choices).keys()
        return {name: value for name, value in options.items() if name not in foreign} | choices

    def _options(self, cell: _Cell, setting: Mapping[str, Any]) -> dict[str, Any]:
        options = override(self._known(cell, self.shared | dict(setting)), cell.options)
        if setting:  # The sweep has used the validation split, so the chosen setting is tested.
            options.pop("validation", None)
        return options

    def _distinct(self, cell: _Cell, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Without those that differ only in options which this cell does not read, or fixes."""
        found: dict[str, dict[str, Any]] = {}
        for setting in settings:
            config = self.planner.plan(self._options(cell, setting)).manifest.config
            read = [v for k, v in setting.items() if k in config and k not in cell.options]
            found.setdefault(repr((config, read)), setting)
        return list(found.values())

    def plans(self, cell: _Cell, setting: Mapping[str, Any], place: str = "", **more: Any) -> Plans:
        place = place or cell.row + cell.optimizer.folder
        return self.repeats.plans(self.planner, place, self._options(cell, setting) | more)

    def trials_of(self, cell: _Cell) -> Arms:
        """By their folders. A single setting needs no trial."""
        share = self.shared.get("validation") or _VALIDATION
        return {
            place: self.plans(cell, setting, place, validation=share)
            for number, setting in enumerate(cell.settings if cell.settings[1:] else ())
            for place in [f"trials/{cell.row}{cell.optimizer.folder}-{number}"]
        }

    def trials(self) -> Arms:
        return {p: own for cell in self.cells.values() for p, own in self.trials_of(cell).items()}


def _carry_out(grid: _Grid, engine: Engine, control: bool) -> Comparison:
    tried = Finished.running(engine, grid.trials())
    trials, chosen, undecided = [], {}, {}
    for label, cell in grid.cells.items():
        own, errors = _trials(grid, cell, tried)
        trials += own
        scores = [trial.mean_avg for trial in own] or [0]
        if errors:
            undecided[label] = errors
        else:
            chosen[label] = cell.settings[scores.index(max(scores))]

    arms = {label: grid.plans(grid.cells[label], setting) for label, setting in chosen.items()}
    done = Finished.running(engine, arms)
    done = Finished({c: done.runs.get(c, {}) for c in grid.cells}, done.errors | undecided)
    done.raise_if_all_failed()
    controls = Finished.running(engine, _controls(grid, chosen, done.results) if control else {})
    return Comparison(
        runs=done.results,
        arms={
            label: Arm(
                method=cell.method.label if cell.method else "",
                optimizer=cell.optimizer.label,
                folders=list(done.runs[label]),
            )
            for label, cell in grid.cells.items()
        },
        trials=trials,
        controls=controls.results,
        failures=done.failures + controls.failures,
    )


def _trials(grid: _Grid, cell: _Cell, tried: Finished) -> tuple[list[Trial], dict[str, Exception]]:
    """With the errors that leave no setting to choose. One that diverges is merely left out."""
    trials, errors = [], dict[str, Exception]()
    for place, plans in grid.trials_of(cell).items():
        config, failed = next(iter(plans.values())).manifest.config, tried.errors[place]
        values = {name: config[name] for name in cell.settings[0] if name in config}
        runs = [] if failed else tried.results[place]
        trials.append(Trial(optimizer=cell.label, setting=values, runs=runs))
        errors |= {run: error for run, error in failed.items() if not isinstance(error, Diverged)}
    if trials and not errors and not any(trial.runs for trial in trials):
        errors[cell.label] = ExperimentError(
            f"{cell.label} diverged with every swept setting. Lower --lr or --rho."
        )
    return trials, errors


def _controls(
    grid: _Grid, chosen: Mapping[str, dict[str, Any]], runs: Mapping[str, list[Results]]
) -> Arms:
    arms = {}
    gradients = {c: statistics.mean(r.grad_evals for r in own) for c, own in runs.items() if own}
    for label in gradients:
        plain = grid.cells[grid.cells[label]._replace(optimizer=Variant("vanilla", {})).label]
        if plain.label != label and gradients.get(plain.label):
            recipe = next(iter(grid.plans(plain, chosen[plain.label]).values())).config.recipe
            longer = recipe.stretched(gradients[label] / gradients[plain.label])
            place = f"controls/{plain.row}epochs-{longer['first_epochs']}-{longer['epochs']}"
            arms[label] = grid.plans(plain, chosen[plain.label], place, **longer)
    return arms
