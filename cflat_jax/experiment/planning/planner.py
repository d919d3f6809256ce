"""Makes the plan of any run: a new one, a resumed one, or one that learns after another."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from cflat_jax.backends import Backend, choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.backends.hosts import refuse_unconnected
from cflat_jax.config.checking import check_options
from cflat_jax.config.choosing import choose, values_of
from cflat_jax.config.defaults import resolve, task_defaults
from cflat_jax.config.presets import Preset, load_preset, override, recognised
from cflat_jax.config.schema import Config, Values, as_json
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.editing import Edit
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.reading import Reading, read_through
from cflat_jax.data.sources import SourceOptions, open_dataset, with_test_split
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream
from cflat_jax.data.table import Table
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.planning.asking import PresetName
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.feeding import FeedChoice, choose_feed
from cflat_jax.experiment.planning.later_tasks import Tasks, later_tasks
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.start import Later, New, Resumed, Start
from cflat_jax.experiment.suspects import doubles_in
from cflat_jax.methods import Method, method_type
from cflat_jax.methods.core.abilities import CrossValidates, Trains, its
from cflat_jax.methods.core.bank import WithBank
from cflat_jax.methods.core.frozen_vit import ViTMethod
from cflat_jax.models.backbones import BackboneSource, open_backbone
from cflat_jax.options import describe, pick, within
from cflat_jax.progress import Progress
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.old_formats.rules import OldRules
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.optimizers import OptimizerOptions

T = TypeVar("T")
_COPIES = 10
"""Turbo with Adam holds this many of each trained weight."""


class Planner:
    """Its plans share the data and the weights that they have in common."""

    def __init__(
        self,
        preset: PresetName,
        progress: Progress,
        settled: Values | None = None,
        begun: Sequence[Manifest] = (),
    ) -> None:
        """`settled` takes the place of defaults. `begun` are runs that the plans are to match."""
        refuse_unconnected()
        self.preset = Preset("") if preset is None else load_preset(preset)
        self._progress = progress
        self._settled = dict(settled or {})
        self._begun = begun
        self._old_rules = OldRules.of_any(begun)
        self._shared: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process it starts without data, and shows no progress."""
        return Planner, (None, Progress(False), self._settled, self._begun)

    def plan(
        self,
        options: Values,
        preset: Preset | None = None,
        folder: RunFolder | None = None,
        earlier: Earlier | None = None,
        is_alone: bool = False,
    ) -> Plan:
        """Settles the options, and reads the data and weights. Whatever is wrong shows here.

        `folder` is where the run is to go, and `earlier` the run whose tasks it continues.
        `is_alone` is for a run on its own, which need not share a protocol with others.
        """
        preset = preset or self.preset
        folder = folder or RunFolder()
        given, values = self._checked(options, preset, folder, earlier)
        by_domain = values.get("setting") == "dil"
        is_forgetting = earlier is not None and bool(earlier.to_forget)
        own_data = None
        if is_alone and not (preset.name or is_forgetting):
            own_data = self._opened(pick(SourceOptions, values), by_domain)
        chosen = choose(values, own_data)
        values |= values_of(chosen)
        source = pick(SourceOptions, values)
        dataset = _no_data(values) if is_forgetting else self.dataset(source, by_domain)
        tasks = later_tasks(earlier, values, given, dataset) if earlier else _tasks(values, dataset)
        opener = earlier.open_backbone if earlier else self._open_backbone
        config, backbone = resolve(tasks.values, tasks.dataset, tasks.stream, opener)

        is_transformed = "curvature" in config.diagnostics.diagnose or config.recipe.shards > 1
        backend = choose_backend(Devices.all(), config.backbone.precision, is_transformed)
        backbone = self._sized(backbone, config, backend)
        backend = with_weights_placed(backend, backbone, config)
        method = method_type(config.method)(
            backbone.module, tasks.stream.tasks, config.method_options
        )
        method.check()
        if not self._settled:  # Saved work may have such tasks.
            _refuse_lone_classes(method, config, tasks.stream)

        stream, reading = self._read(tasks, config)
        doubles = []
        if not (tasks.dataset.is_published or stream.rows_repeat):
            table = tasks.edit.table if tasks.edit else Table.empty()
            doubles = doubles_in(table.after(stream, np.zeros(0, int)))
        stream = stream.with_copies_counted(config.stream.keep_copies)
        if its(method, CrossValidates).cross_validates and stream.lacks_tests:
            stream = dataclasses.replace(stream, is_cross_validated=True)
        plan = Plan(
            given=given,
            preset=preset,
            config=config,
            dataset=tasks.dataset,
            stream=stream,
            reading=reading,
            backbone=backbone,
            backend=backend,
            method=method,
            feed=_feed(folder, config, stream, backend),
            start=_start(folder, earlier, tasks.edit),
            earlier=earlier,
            edit=tasks.edit,
            chosen=chosen,
            features=self._once("features", dict),
            doubles=doubles if is_alone else [],
            is_alone=is_alone,
            old_rules=self._old_rules.with_scale(reading.scale),
        )
        if folder.begun:
            folder.begun.refuse_changes(plan.manifest, folder.path)
        return plan

    def dataset(self, source: SourceOptions, by_domain: bool = False) -> Dataset:
        opened = self._opened(source, by_domain)
        return self._once(
            (id(opened), source.model_dump_json()), lambda: with_test_split(opened, source)
        )

    def _opened(self, source: SourceOptions, by_domain: bool) -> Dataset:
        def opened() -> tuple[Dataset, SourceOptions]:
            # The entry holds on to `source`, so that no other object can come by the same identity.
            return recognised(open_dataset(source, self._progress, by_domain)), source

        key = _identity(source.data), source.model_dump_json(exclude={"test_fraction"}), by_domain
        return self._once(key, opened)[0]

    def _checked(
        self, options: Values, preset: Preset, folder: RunFolder, earlier: Earlier | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the options as given; and with all that stands between them and the defaults."""
        given = check_options(options)
        if earlier:
            values = override(earlier.inherited(given), given) | self._settled | given
        else:
            stated = override(preset.options_for(given.get("optimizer")), given)
            values = self._settled | self._as_begun(given, folder) | stated
        return given, check_options(values)

    def _as_begun(self, given: Values, folder: RunFolder) -> dict[str, Any]:
        """Options that have runs keep their defaults, whatever those have become."""
        asked = as_json(given)
        begun = [folder.begun, *self._begun] if folder.begun else self._begun
        unasked = [run for run in begun if "precision" not in run.options]
        kept = {"precision": unasked[0].config["precision"]} if unasked else {}
        for group, deciding in ((OptimizerOptions, ()), (Pipeline, ("method", "backbone"))):
            names = (*group.model_fields, *deciding)
            for manifest in begun:
                if all(manifest.options.get(name) == asked.get(name) for name in names):
                    kept |= within(manifest.config, group)
                    break
        return kept

    def _open_backbone(self, choice: object) -> BackboneSource:
        return self._once(_identity(choice), lambda: open_backbone(choice))

    def _sized(self, backbone: BackboneSource, config: Config, backend: Backend) -> BackboneSource:
        """Gives all plans one object, since a user's own backbone compiles by its identity."""
        options = config.backbone
        shape = config.pipeline.shape
        key = _identity(options.backbone), options.model_dump_json(), shape, backend
        return self._once(key, lambda: backbone.sized(options, shape, backend))

    def _read(self, tasks: Tasks, config: Config) -> tuple[TaskStream, Reading]:
        """Reads the images last, so that a wrong option is refused without that wait."""
        if tasks.reading:
            return tasks.stream, tasks.reading
        source = config.source
        scale = self._old_rules.scale_with({})
        splits = tasks.stream.train, tasks.stream.test
        reading = self._once(
            (id(tasks.dataset), config.stream),
            lambda: read_through(
                splits, source.cache_bytes, self._progress, source.pixel_range, scale
            ),
        )
        train, test = reading.splits
        return dataclasses.replace(tasks.stream, train=train, test=test), reading

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def _identity(value: object) -> Hashable:
    return value if isinstance(value, str) else id(value)


def _no_data(values: Values) -> Dataset:
    """A run that forgets keeps the earlier one's options for holding out, for later data."""
    return dataclasses.replace(Dataset.empty(), was_split="test_fraction" in values)


def _tasks(values: Values, dataset: Dataset) -> Tasks:
    values = {**task_defaults(values, dataset), **values}
    return Tasks(values, dataset, build_stream(dataset, pick(StreamOptions, values)))


def _start(folder: RunFolder, earlier: Earlier | None, edit: Edit | None) -> Start:
    if folder.begun:
        return Resumed(folder)
    return Later(earlier.run, edit) if earlier and edit else New()


def with_weights_placed(backend: Backend, backbone: BackboneSource, config: Config) -> Backend:
    if backend.devices.count_on_host == 1:
        return backend
    splits = config.backbone.split_weights
    if splits is None:
        # Frozen weights have no gradient or moments, and would only be sent back and forth.
        are_frozen = issubclass(method_type(config.method), ViTMethod | WithBank)
        weight_bytes = backbone.weight_bytes(config.pipeline.shape)
        splits = backend.is_crowded_by(weight_bytes * (1 if are_frozen else _COPIES))
    devices = dataclasses.replace(backend.devices, splits_weights=splits)
    return dataclasses.replace(backend, devices=devices)


def _feed(folder: RunFolder, config: Config, stream: TaskStream, backend: Backend) -> FeedChoice:
    begun = folder.begun.feed if folder.begun else None
    if begun and folder.results:  # No image will be fed any more.
        return FeedChoice(begun)
    return choose_feed(config, stream, backend, begun)


def _refuse_lone_classes(method: Method, config: Config, stream: TaskStream) -> None:
    new_tasks = stream.new_tasks
    if not (its(method, Trains).needs_rivals and new_tasks) or config.stream.setting == "til":
        return
    if new_tasks[-1].stop - new_tasks[0].start == 1:
        remedy = "Add the images of a second new class to --data"
    elif stream.earlier_tasks:
        remedy = "Choose another --increment"
    else:
        remedy = "Choose another --increment or --base-classes, or a method such as simplecil"
    for task in new_tasks:
        if task.stop - task.start == 1:
            raise ExperimentError(
                f"Task {task.number + 1} has a single class, from which {describe(config.method)} "
                f"learns nothing: its loss sets a task's classes against each other. {remedy}."
            )
