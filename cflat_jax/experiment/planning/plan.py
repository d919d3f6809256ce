"""Everything that is settled and checked before a run trains."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from cflat_jax.backends import Backend, choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.images.pixels import settle
from cflat_jax.data.reading import Reading, read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import TaskStream
from cflat_jax.errors import ExperimentError
from cflat_jax.config.schema import Config, as_json, check_options, pick
from cflat_jax.config.defaults import first_stream, resolve
from cflat_jax.experiment.planning.earlier import Earlier
from cflat_jax.config.presets import Preset, load_preset, override
from cflat_jax.methods import Method, method_type
from cflat_jax.models.backbones import BackboneSource, describe_backbone, open_backbone
from cflat_jax.options import describe, within
from cflat_jax.progress import Progress
from cflat_jax.storage.manifest import Manifest, data_checksum
from cflat_jax.training.optimizers import OptimizerOptions

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Plan:
    given: dict[str, Any]
    """The options that the caller passed."""
    preset: Preset
    config: Config
    dataset: Dataset
    stream: TaskStream
    reading: Reading
    backbone: BackboneSource
    backend: Backend
    earlier: Earlier | None = None
    """The run that this one continues."""

    @property
    def data_checksum(self) -> int:
        before = [self.earlier.checksum] if self.earlier else []
        return data_checksum(self.stream.class_names, self.reading.checksums + before)

    @property
    def paper_figures(self) -> dict[str, list[float]]:
        return self.preset.figures if self.preset.is_kept(self.given, self.dataset) else {}

    @property
    def steps(self) -> int:
        """Exact for the built-in methods. One of the user's own says so itself, in `phases`."""
        config, tasks, recipe = self.config, self.stream.tasks, self.config.recipe
        method = method_type(config.method)(self.backbone.module, tasks, config.method_options)
        counts = np.bincount(self.stream.train.labels)
        return sum(
            -(-images // recipe.batch_size) * len(recipe.learning_rates(task.number, epochs))
            for task in tasks
            for images, epochs in method.phases(task, counts)
        )

    @functools.cached_property
    def manifest(self) -> Manifest:
        stream, pretrained = self.stream, self.backbone.pretrained
        return Manifest(
            config=self.config.flat(),
            options=as_json(self.given),
            preset=self.preset.name or None,
            data_checksum=self.data_checksum,
            pixel_ranges=self.reading.scale.ranges,
            weights_sha256=pretrained.sha256 if pretrained else None,
            architecture=describe_backbone(self.backbone.module),
            tasks=list(stream.tasks),
            label_names=[stream.class_names[index] for index in stream.classes],
            domains=list(stream.domains),
            places=[*(self.earlier.places if self.earlier else []), self.config.source.place()],
            continues=self.earlier.continuation if self.earlier else None,
        )


class Planner:
    """Makes plans that share the data and weights which they have in common."""

    def __init__(
        self,
        preset: str | os.PathLike[str] | None,
        progress: Progress,
        settled: Mapping[str, Any] | None = None,
        begun: Sequence[Manifest] = (),
    ) -> None:
        """`settled` takes the place of defaults. `begun` are runs that the plans are to match."""
        self._begun = begun
        self.preset = Preset("") if preset is None else load_preset(preset)
        self._progress, self._settled, self._known = progress, dict(settled or {}), dict[Any, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        """In another process it starts without data, and shows no progress."""
        return Planner, (None, Progress(False), self._settled, self._begun)

    def plan(self, options: Mapping[str, Any], preset: Preset | None = None) -> Plan:
        """Settles the options, and reads the data and weights. Whatever is wrong shows here."""
        given, preset = check_options(options), preset or self.preset
        stated = override(preset.options_for(given.get("optimizer")), given)
        values = check_options(self._settled | self._optimizer_as_begun(given) | stated)
        source, by_domain = pick(SourceOptions, values), values.get("setting") == "dil"
        dataset = self.dataset(source, by_domain)
        stream = first_stream(values, dataset)
        config, backbone = resolve(
            values,
            dataset,
            stream,
            lambda name: self._once(_identity(name), lambda: open_backbone(name)),
        )
        backbone, backend, method = on_backend(config, stream, backbone)
        # One object for all plans, since a user's own backbone compiles by its identity.
        sized = _identity(config.backbone.backbone), config.backbone.model_dump_json(), backend
        backbone = self._once((sized, config.pipeline.image_size), lambda: backbone)
        if not self._settled:
            refuse_lone_classes(method, config, stream)

        read = functools.partial(self._read, stream, source)
        reading = self._once((id(dataset), config.stream), read)
        stream = dataclasses.replace(stream, train=reading.splits[0], test=reading.splits[1])
        return Plan(given, preset, config, dataset, stream, reading, backbone, backend)

    def _optimizer_as_begun(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """An optimizer that has runs keeps their defaults, whatever those have become."""
        asked = as_json(within(given, OptimizerOptions))
        for manifest in self._begun:
            if within(manifest.options, OptimizerOptions) == asked:
                return within(manifest.config, OptimizerOptions)
        return {}

    def dataset(self, source: SourceOptions, by_domain: bool = False) -> Dataset:
        key = _identity(source.data), source.model_dump_json(), by_domain
        # The entry holds on to `source`, so that no other object can come by the same identity.
        return self._once(key, lambda: (load_dataset(source, self._progress, by_domain), source))[0]

    def _read(self, stream: TaskStream, source: SourceOptions) -> Reading:
        scale_for = functools.partial(settle, given=source.pixel_range)
        splits = stream.train, stream.test
        return read_through(splits, scale_for, source.image_cache * 2**20, self._progress)

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]


def _identity(value: Any) -> Any:
    return value if isinstance(value, str) else id(value)


def on_backend(
    config: Config, stream: TaskStream, backbone: BackboneSource
) -> tuple[BackboneSource, Backend, Method]:
    """The backbone in its final form, on which the method has been checked."""
    second_order = "curvature" in config.diagnostics.diagnose
    backend = choose_backend(Devices.all(), config.backbone.precision, second_order)
    backbone = backbone.sized(config.backbone, config.pipeline.image_size, backend)
    method = method_type(config.method)(backbone.module, stream.tasks, config.method_options)
    method.check()
    return backbone, backend, method


def refuse_lone_classes(method: Method, config: Config, stream: TaskStream) -> None:
    is_at_risk = method.needs_rivals and config.stream.setting != "til"
    for task in stream.tasks[stream.earlier_tasks :] if is_at_risk else ():
        if task.stop - task.start == 1:
            raise ExperimentError(
                f"Task {task.number + 1} has a single class, from which {describe(config.method)} "
                "learns nothing: its loss sets a task's classes against each other. Choose another "
                "--increment or --base-classes, or a method such as icarl or simplecil."
            )
