"""Runs a table of the paper, and sets our figures beside its own."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import pydantic

from cflat_jax.backends.hosts import is_first_host
from cflat_jax.config.checking import check_group, check_options
from cflat_jax.config.presets import Preset, entries, load_preset, override
from cflat_jax.config.schema import SavingOptions, Values
from cflat_jax.data.sources import SourceOptions
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.grid.driver import Driver
from cflat_jax.experiment.grid.jobs import Arms, Finished, Job, Jobs, Repeats, in_turns
from cflat_jax.experiment.grid.workers import WorkerOptions, platform_for_workers
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.options import Count, Names, Options, flag, within, without
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.report.page import report
from cflat_jax.storage.comparison_folder import ComparisonFolder
from cflat_jax.storage.records import Record
from cflat_jax.storage.results import Arm, Comparison, Reproduction
from cflat_jax.wording import did_you_mean

_DATA_SETS = ("cifar100", "cub", "imagenet-r", "objectnet", "domainnet")
_SMALL = {"max_classes": 6, "increment": 3, "train_per_class": 8, "test_per_class": 8}
_SMALL |= {"epochs": 2, "batch_size": 8, "memory_per_class": 2, "projection_size": 500}
_SMALL_VIT_SIZE = 64


class _PaperTable(Record):
    title: str
    presets: list[str] = pydantic.Field(default_factory=list)
    """Without any, those that it has figures for."""
    optimizers: list[str] = pydantic.Field(default_factory=list)
    measures: Literal["accuracy", "memory"] = "accuracy"
    orders: int = 1
    seeds: int = 1
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    figures: dict[str, dict[str, list[float]]] = pydantic.Field(default_factory=dict)
    notes: list[str] = pydantic.Field(default_factory=list)


class ReproductionOptions(Options):
    datasets: Names = ()
    """Run only these data sets, of cifar100, cub, imagenet-r, objectnet and domainnet."""
    methods: Names = ()
    """Run only these of the table's methods."""
    optimizers: Names = ()
    """Run only these of the table's optimizers."""
    orders: Count | None = None
    """The number of class orders. Default: 3 for table3, and otherwise 1."""
    seeds: Count | None = None
    """The number of seeds for each class order. Default: 3 for table2, and otherwise 1."""
    scale: Literal["full", "small"] = "full"
    """small takes six classes, a few small images and two epochs. A CPU can do that, but it
    reproduces nothing."""


class _Cell(NamedTuple):
    preset: Preset
    optimizer: str
    figures: list[float]
    """The paper's."""

    @property
    def label(self) -> str:
        return f"{self.preset.name}/{self.optimizer}"

    @property
    def data_set(self) -> str:
        return next(name for name in _DATA_SETS if self.preset.name.startswith(name))


def reproduce(
    table: str,
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    executor: concurrent.futures.Executor | None = None,
    **options: Any,
) -> Comparison:
    """Runs the presets of one of the paper's tables, or goes on with what `out` holds of them.

    Args:
        table: From "table1" to "table11", of which Table 4 has only settings; or "cflat", "cflat-5"
            or "cflat-20" for CIFAR-100 in the first C-Flat paper.
        data: Each data set's place, as in `{"cub": "images/cub"}`; or the place of the only one.
            Otherwise they are looked for by name in `data_dir`, and CIFAR-100 is downloaded.
        out: The folder for the runs, `comparison.json` and `report/`.
        progress: Whether to show progress on standard error.
        executor: As for `compare`.
        **options: The flags of `cflat reproduce`, with underscores. Any option of `run` overrides
            the presets, and most make the experiment another than the paper's.
    """
    paper = _paper_table(table)
    narrowing = check_group(ReproductionOptions, options)
    where = workers_for(table, options, executor)
    display = Progress(progress and is_first_host())
    folder = _folder(out, within(options, SavingOptions))
    given = check_options(without(options, ReproductionOptions, WorkerOptions, SavingOptions))
    for name in ("method", "optimizer"):
        if name in given:
            raise ExperimentError(f"A table is narrowed by {flag(name)}s, not {flag(name)}.")

    planner = Planner(None, display)
    cells = _cells(paper, narrowing)
    names = list(dict.fromkeys(cell.data_set for cell in cells))
    places, notes = _places(names, data, given.get("data_dir"), planner)
    for note in notes:
        display.note(f"note: {note}")
    cells = [cell for cell in cells if cell.data_set in places]

    repeats = Repeats(
        narrowing.orders or paper.orders,
        narrowing.seeds or paper.seeds,
        names_first_order=paper.orders > 1,
    )
    is_small = narrowing.scale == "small"
    arms = {}
    departures = []
    for cell in cells:
        changes = override(_small(cell.preset) if is_small else {}, given)
        of_cell = {"data": places[cell.data_set], "optimizer": cell.optimizer}
        first = Job(override(paper.options, changes) | of_cell, cell.preset)
        arms[cell.label] = repeats.jobs(planner, cell.label, first)
        if not cell.preset.is_kept(changes, planner.plan(*first).dataset):
            departures.append(cell.label)
    reproduction = Reproduction(
        title=f"{paper.title}, at a small scale: NO REPRODUCTION" if is_small else paper.title,
        measures=paper.measures,
        paper={cell.label: cell.figures for cell in cells},
        departures=departures,
        notes=paper.notes + notes,
    )

    grid = _TableGrid(arms, reproduction, chosen=given)
    comparison = Driver(planner, folder, display).drive(grid, where, executor)
    if folder.target and not where.dry_run:
        report(folder.target)
    return comparison


@dataclasses.dataclass(frozen=True)
class _TableGrid:
    arms: Arms
    reproduction: Reproduction
    chosen: Collection[str]
    request: None = None
    """The same command goes on with a table, so its folder needs no description."""

    @property
    def needs_fresh_processes(self) -> bool:
        return self.reproduction.measures == "memory"

    def certain_jobs(self) -> Jobs:
        return in_turns(self.arms)

    def likely_jobs(self) -> Jobs:
        return {}

    def plot(self, comparison: Comparison) -> None:
        return None

    def carry_out(self, run: Callable[[Arms], Finished]) -> Comparison:
        done = run(self.arms)
        done.raise_if_all_failed()
        arms = {}
        for label, runs in done.runs.items():
            preset, optimizer = label.split("/")
            arms[label] = Arm(method=preset, optimizer=optimizer, folders=list(runs))
        return Comparison(
            runs=done.results, arms=arms, failures=done.failures, reproduces=self.reproduction
        )


def workers_for(
    table: str, options: Values, executor: concurrent.futures.Executor | None = None
) -> WorkerOptions:
    """Settles where a table's runs go. It has to precede all computation."""
    where = check_group(WorkerOptions, options)
    is_here = not (executor or where.scheduler or where.workers)
    # A peak of memory is that of a whole process. But a TPU serves only this one.
    if _paper_table(table).measures == "memory" and is_here and platform_for_workers() != "tpu":
        where = where.model_copy(update={"workers": 1})
    where.prepare(executor)
    return where


def _paper_table(name: str) -> _PaperTable:
    tables = entries("tables.toml")
    key = str(name).lower().removeprefix("table").strip()
    key = key if key in tables else "table" + key
    if key == "table4":
        raise ExperimentError("Table 4 has only settings. See `cflat presets cifar100-ease`.")
    if key not in tables:
        raise ExperimentError(f"There is no {name!r}. Choose one of {', '.join(tables)}.")
    return _PaperTable(**tables[key])


def _folder(out: str | os.PathLike[str] | None, saving: Values) -> ComparisonFolder:
    """Each run checks for itself that it goes on as it began, so a table always resumes."""
    if check_group(SavingOptions, saving).overwrite:
        raise ExperimentError(
            "A table goes on with what --out holds. To start anew, choose another."
        )
    folder = ComparisonFolder(out, {**saving, "resume": out is not None})
    if folder.saved:
        raise ExperimentError(f"{folder.path} holds a comparison. Choose another --out.")
    return folder


def _cells(paper: _PaperTable, narrowing: ReproductionOptions) -> list[_Cell]:
    cells = [
        _Cell(preset, optimizer, figures)
        for preset in map(load_preset, paper.presets or paper.figures)
        for optimizer, figures in paper.figures.get(preset.name, preset.figures).items()
        if optimizer in (paper.optimizers or [optimizer])
    ]
    axes: dict[str, Callable[[_Cell], str]] = {
        "datasets": lambda cell: cell.data_set,
        "methods": lambda cell: cell.preset.options["method"],
        "optimizers": lambda cell: cell.optimizer,
    }
    for axis, name_of in axes.items():
        offered = list(dict.fromkeys(map(name_of, cells)))
        wanted = getattr(narrowing, axis) or offered
        for name in wanted:
            if name not in offered:
                raise ExperimentError(
                    f"{paper.title} has {flag(axis)} {','.join(offered)}; not {name}."
                )
        cells = [cell for cell in cells if name_of(cell) in wanted]
    return cells


def _small(preset: Preset) -> dict[str, Any]:
    return _SMALL | ({"image_size": _SMALL_VIT_SIZE} if "vit" in preset.options["backbone"] else {})


def _places(
    names: list[str], data: Any, data_dir: str | None, planner: Planner
) -> tuple[dict[str, Any], list[str]]:
    """Returns the places of the data sets that are there, and a note for each that is not."""
    given = _given_places(names, data)
    places = {}
    notes = []
    for name in names:
        usual = user_path(data_dir or "data") / name
        why = ""
        if name in given:
            places[name] = given[name]
        elif usual.is_dir():
            places[name] = str(usual)
        elif name == "cifar100":
            try:
                planner.dataset(SourceOptions(data=name, data_dir=data_dir))
                places[name] = name
            except ExperimentError as error:
                why = f" ({str(error).rstrip('.')})"
        if name not in places:
            notes.append(
                f"{name} is skipped, as it is not at {usual}{why}. Give --data {name}=DIR."
            )
    if not places:
        raise ExperimentError(" ".join(notes))
    return places, notes


def _given_places(names: list[str], data: Any) -> Values:
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        if len(names) > 1:
            raise ExperimentError(f"Say which data set that is, as in --data {names[0]}=DIR.")
        return {names[0]: data}
    for name in data:
        if name not in _DATA_SETS:
            hint = did_you_mean(name, _DATA_SETS) or f" It has {', '.join(_DATA_SETS)}."
            raise ExperimentError(f"The paper has no data set {name!r}.{hint}")
    return data
