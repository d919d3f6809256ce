"""Runs a table of the paper, and sets our figures beside its own."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import pydantic

from cflat_jax.backends.devices import is_first_host
from cflat_jax.data.sources import SourceOptions
from cflat_jax.errors import ExperimentError, did_you_mean
from cflat_jax.experiment.grid.arms import Finished, Repeats, in_turns
from cflat_jax.config.schema import check_group, check_options
from cflat_jax.experiment.grid.driver import Engine, Plans
from cflat_jax.experiment.planning.notes import announce
from cflat_jax.experiment.output import Output
from cflat_jax.experiment.planning.plan import Planner
from cflat_jax.config.presets import Preset, entries, load_preset, override
from cflat_jax.experiment.grid.workers import WorkerOptions
from cflat_jax.options import CommaSeparated, Count, Options, flag, within, without
from cflat_jax.paths import user_path
from cflat_jax.progress import Progress
from cflat_jax.storage.records import Record
from cflat_jax.report.page import report
from cflat_jax.storage.results import Arm, Comparison, Reproduction
from cflat_jax.storage.folder import OutputOptions
from cflat_jax.storage.manifest import Request

_DATA_SETS = ("cifar100", "cub", "imagenet-r", "objectnet", "domainnet")
_SMALL = {"max_classes": 6, "increment": 3, "train_per_class": 8, "test_per_class": 8}
_SMALL |= {"epochs": 2, "batch_size": 8, "memory_per_class": 2, "projection_size": 500}
_SMALL_VIT_SIZE = 64
Names = Annotated[tuple[str, ...], CommaSeparated]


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
    """Only these of cifar100, cub, imagenet-r, objectnet and domainnet."""
    methods: Names = ()
    """Only these of the table's methods."""
    optimizers: Names = ()
    """Only these of the table's optimizers."""
    orders: Count | None = None
    """How many class orders. Default: 3 for table3, otherwise 1."""
    seeds: Count | None = None
    """How many for each order. Default: 3 for table2, otherwise 1."""
    scale: Literal["full", "small"] = "full"
    """small takes six classes, a few small images and two epochs. A CPU can do that, but it
    reproduces nothing."""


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
    paper, own = _paper_table(table), check_group(ReproductionOptions, options)
    where, is_memory = check_group(WorkerOptions, options), paper.measures == "memory"
    # A peak is that of a whole process. But a TPU serves only this one.
    if is_memory and not (executor or where.scheduler) and jax.default_backend() != "tpu":
        where = where.model_copy(update={"workers": where.workers or 1})
    where.prepare(executor)
    display, output = Progress(progress and is_first_host()), _output(out, options)
    groups = ReproductionOptions, WorkerOptions, OutputOptions
    given = check_options(without(options, *groups))
    for name in given.keys() & {"method", "optimizer"}:
        raise ExperimentError(f"A table is narrowed by {flag(name)}s, not {flag(name)}.")

    cells, planner = _cells(paper, own), Planner(None, display)
    names = list(dict.fromkeys(_data_set(preset) for preset, _, _ in cells))
    places, notes = _places(names, data, given.get("data_dir"), planner)
    orders, seeds = own.orders or paper.orders, own.seeds or paper.seeds
    repeats = Repeats(orders, seeds, names_first_order=paper.orders > 1)
    arms, figures, departures = dict[str, Plans](), {}, []
    for preset, optimizer, published in cells:
        if (name := _data_set(preset)) not in places:
            continue
        scaled = override(_small(preset) if own.scale == "small" else {}, given)
        asked = override(paper.options, scaled) | {"data": places[name], "optimizer": optimizer}
        label = f"{preset.name}/{optimizer}"
        arms[label], figures[label] = repeats.plans(planner, label, asked, preset), published
        if not preset.is_kept(scaled, next(iter(arms[label].values())).dataset):
            departures.append(label)
    for note in notes:
        display.note(f"note: {note}")

    engine = Engine(planner, output, display)
    with output.claimed(not where.dry_run):
        planned = engine.check(in_turns(arms))
        announce(list(in_turns(arms).values()), display, chosen=given)
        if where.dry_run:
            return Comparison(runs={}, planned=planned)
        with where.opened(executor, fresh=is_memory) as opened:
            done = Finished.running(dataclasses.replace(engine, executor=opened), arms)
        done.raise_if_all_failed()
        comparison = Comparison(
            runs=done.results,
            arms={
                label: Arm(method=row, optimizer=column, folders=list(runs))
                for label, runs in done.runs.items()
                for row, column in [label.split("/")]
            },
            failures=done.failures,
            reproduces=Reproduction(
                title=paper.title + ", at a small scale: NO REPRODUCTION" * (own.scale == "small"),
                measures=paper.measures,
                paper=figures,
                departures=departures,
                notes=paper.notes + notes,
            ),
        )
        output.save(comparison)
        if output.folder and is_first_host():
            report(output.folder)
    return comparison


def _paper_table(name: str) -> _PaperTable:
    tables, key = entries("tables.toml"), str(name).lower().removeprefix("table").strip()
    key = key if key in tables else "table" + key
    if key == "table4":
        raise ExperimentError("Table 4 has only settings. See `cflat presets cifar100-ease`.")
    if key not in tables:
        raise ExperimentError(f"There is no {name!r}. Choose one of {', '.join(tables)}.")
    return _PaperTable(**tables[key])


def _output(out: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> Output:
    """Each run checks for itself that it goes on as it began, so a table always resumes."""
    saving = within(options, OutputOptions)
    if check_group(OutputOptions, saving).overwrite:
        raise ExperimentError(
            "A table goes on with what --out holds. To start anew, choose another."
        )
    output = Output.at(out, saving | {"resume": out is not None}, Request)
    if output.saved(Request):
        raise ExperimentError(f"{output.folder} holds a comparison. Choose another --out.")
    return output


def _data_set(preset: Preset) -> str:
    return next(name for name in _DATA_SETS if preset.name.startswith(name))


def _cells(paper: _PaperTable, own: ReproductionOptions) -> list[tuple[Preset, str, list[float]]]:
    """Each preset with each optimizer, and the paper's figures."""
    cells = [
        (preset, optimizer, figures)
        for preset in map(load_preset, paper.presets or paper.figures)
        for optimizer, figures in paper.figures.get(preset.name, preset.figures).items()
        if optimizer in (paper.optimizers or [optimizer])
    ]
    traits: dict[str, Any] = {
        "datasets": lambda cell: _data_set(cell[0]),
        "methods": lambda cell: cell[0].options["method"],
        "optimizers": lambda cell: cell[1],
    }
    for axis, trait in traits.items():
        offered, wanted = list(dict.fromkeys(map(trait, cells))), getattr(own, axis)
        for name in (name for name in wanted if name not in offered):
            raise ExperimentError(
                f"{paper.title} has {flag(axis)} {','.join(offered)}; not {name}."
            )
        cells = [cell for cell in cells if trait(cell) in (wanted or offered)]
    return cells


def _small(preset: Preset) -> dict[str, Any]:
    return _SMALL | ({"image_size": _SMALL_VIT_SIZE} if "vit" in preset.options["backbone"] else {})


def _places(
    names: list[str], data: Any, data_dir: str | None, planner: Planner
) -> tuple[dict[str, Any], list[str]]:
    """Of the data sets that are there; and a note for each that is not."""
    if data is not None and not isinstance(data, Mapping):
        if len(names) > 1:
            raise ExperimentError(f"Say which data set that is, as in --data {names[0]}=DIR.")
        data = {names[0]: data}
    for name in (name for name in data or () if name not in _DATA_SETS):
        hint = did_you_mean(name, _DATA_SETS) or f" It has {', '.join(_DATA_SETS)}."
        raise ExperimentError(f"The paper has no data set {name!r}.{hint}")
    places, notes = {name: data[name] for name in names if name in (data or ())}, []
    for name in (name for name in names if name not in places):
        why = ""
        if (place := user_path(data_dir or "data") / name).is_dir():
            places[name] = str(place)
        elif name == "cifar100":
            try:
                planner.dataset(SourceOptions(data=name, data_dir=data_dir))
                places[name] = name
            except ExperimentError as error:
                why = f" ({str(error).rstrip('.')})"
        if name not in places:
            notes.append(
                f"{name} is skipped, as it is not at {place}{why}. Give --data {name}=DIR."
            )
    if not places:
        raise ExperimentError(" ".join(notes))
    return places, notes
