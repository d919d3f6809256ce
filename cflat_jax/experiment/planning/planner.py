"""Makes the plan of any run: a new one, a resumed one, or one that learns after another."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from cflat_jax.backends import Backend, choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.config.checking import check_options
from cflat_jax.config.defaults import resolve, task_defaults
from cflat_jax.config.presets import Preset, load_preset, override
from cflat_jax.config.schema import Config, Values, as_json
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.images.pixels import BY_IMAGE
from cflat_jax.data.reading import Reading, read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import StreamOptions, TaskStream, build_stream
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.planning.asking import PresetName
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.experiment.planning.feeding import FeedChoice, choose_feed
from cflat_jax.experiment.planning.later_tasks import Tasks, later_tasks
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.start import Later, New, Resumed, Start
from cflat_jax.methods import Method, method_type
from cflat_jax.models.backbones import BackboneSource, open_backbone
from cflat_jax.options import describe, pick, within
from cflat_jax.progress import Progress
from cflat_jax.storage.manifest import Manifest
from cflat_jax.storage.run_folder import RunFolder
from cflat_jax.training.optimizers import OptimizerOptions

T = TypeVar("T")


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
        self.preset = Preset("") if preset is None else load_preset(preset)
        self._progress = progress
        self._settled = dict(settled or {})
        self._begun = begun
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
    ) -> Plan:
        """Settles the options, and reads the data and weights. Whatever is wrong shows here.

        `folder` is where the run is to go, and `earlier` the run whose tasks it continues.
        """
        preset = preset or self.preset
        folder = folder or RunFolder()
        given, values = self._checked(options, preset, earlier)
        dataset = self.dataset(pick(SourceOptions, values), values.get("setting") == "dil")
        tasks = later_tasks(earlier, values, given, dataset) if earlier else _tasks(values, dataset)
        opener = earlier.open_backbone if earlier else self._open_backbone
        config, backbone = resolve(tasks.values, tasks.dataset, tasks.stream, opener)

        second_order = "curvature" in config.diagnostics.diagnose
        backend = choose_backend(Devices.all(), config.backbone.precision, second_order)
        backbone = self._sized(backbone, config, backend)
        method = method_type(config.method)(
            backbone.module, tasks.stream.tasks, config.method_options
        )
        method.check()
        if not self._settled:  # Saved work may have such tasks.
            _refuse_lone_classes(method, config, tasks.stream)

        stream, reading = self._read(tasks, config)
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
            start=_start(folder, earlier),
            earlier=earlier,
        )
        if folder.begun:
            folder.begun.refuse_changes(plan.manifest, folder.path)
        return plan

    def dataset(self, source: SourceOptions, by_domain: bool = False) -> Dataset:
        key = _identity(source.data), source.model_dump_json(), by_domain
        # The entry holds on to `source`, so that no other object can come by the same identity.
        return self._once(key, lambda: (load_dataset(source, self._progress, by_domain), source))[0]

    def _checked(
        self, options: Values, preset: Preset, earlier: Earlier | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the options as given; and with all that stands between them and the defaults."""
        given = check_options(options)
        if earlier:
            values = override(earlier.inherited(given), given) | self._settled | given
        else:
            stated = override(preset.options_for(given.get("optimizer")), given)
            values = self._settled | self._optimizer_as_begun(given) | stated
        return given, check_options(values)

    def _optimizer_as_begun(self, given: Values) -> dict[str, Any]:
        """An optimizer that has runs keeps their defaults, whatever those have become."""
        asked = as_json(within(given, OptimizerOptions))
        for manifest in self._begun:
            if within(manifest.options, OptimizerOptions) == asked:
                return within(manifest.config, OptimizerOptions)
        return {}

    def _open_backbone(self, choice: object) -> BackboneSource:
        return self._once(_identity(choice), lambda: open_backbone(choice))

    def _sized(self, backbone: BackboneSource, config: Config, backend: Backend) -> BackboneSource:
        """Gives all plans one object, since a user's own backbone compiles by its identity."""
        options = config.backbone
        size = config.pipeline.image_size
        key = _identity(options.backbone), options.model_dump_json(), size, backend
        return self._once(key, lambda: backbone.sized(options, size, backend))

    def _read(self, tasks: Tasks, config: Config) -> tuple[TaskStream, Reading]:
        """Reads the images last, so that a wrong option is refused without that wait."""
        if tasks.reading:
            return tasks.stream, tasks.reading
        source = config.source
        scale = BY_IMAGE if any(run.scales_by_image for run in self._begun) else None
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


def _tasks(values: Values, dataset: Dataset) -> Tasks:
    values = {**task_defaults(values, dataset), **values}
    return Tasks(values, dataset, build_stream(dataset, pick(StreamOptions, values)))


def _start(folder: RunFolder, earlier: Earlier | None) -> Start:
    if folder.begun:
        return Resumed(folder)
    return Later(earlier.run) if earlier else New()


def _feed(folder: RunFolder, config: Config, stream: TaskStream, backend: Backend) -> FeedChoice:
    begun = folder.begun.feed if folder.begun else None
    if begun and folder.results:  # No image will be fed any more.
        return FeedChoice(begun)
    return choose_feed(config, stream, backend, begun)


def _refuse_lone_classes(method: Method, config: Config, stream: TaskStream) -> None:
    if not method.needs_rivals or config.stream.setting == "til":
        return
    new_tasks = stream.tasks[stream.earlier_tasks :]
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
