"""Everything that is settled and checked before a run trains."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cflat_jax.backends import Backend, choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.pixels import settle
from cflat_jax.data.reading import Reading, read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import TaskStream
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.config import Config, as_json, check_options, pick
from cflat_jax.experiment.defaults import resolve
from cflat_jax.experiment.presets import Preset, load_preset, override
from cflat_jax.methods import method_type
from cflat_jax.models.backbones import BackboneSource, describe_backbone, open_backbone
from cflat_jax.options import describe
from cflat_jax.progress import Progress
from cflat_jax.storage.manifest import Manifest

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

    @property
    def data_checksum(self) -> int:
        return zlib.crc32(ascii((self.stream.class_names, *self.reading.checksums)).encode())

    @property
    def paper_figures(self) -> dict[str, list[float]]:
        return self.preset.figures_for(self.given, self.dataset)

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
        )


class Planner:
    """Makes plans that share the data and weights which they have in common."""

    def __init__(
        self,
        preset: str | os.PathLike[str] | None,
        progress: Progress,
        settled: Mapping[str, Any] | None = None,
    ) -> None:
        """`settled` takes the place of defaults."""
        self.preset = Preset("") if preset is None else load_preset(preset)
        self._progress, self._settled, self._known = progress, dict(settled or {}), dict[Any, Any]()

    def plan(self, options: Mapping[str, Any]) -> Plan:
        """Settles the options, and reads the data and weights. Whatever is wrong shows here."""
        given, preset = check_options(options), self.preset
        values = check_options(self._settled | override(preset.options, given))
        source, by_domain = pick(SourceOptions, values), values.get("setting") == "dil"
        source_key = _identity(source.data), source.model_dump_json(), by_domain
        dataset = self._once(source_key, lambda: load_dataset(source, self._progress, by_domain))
        config, stream, backbone = resolve(
            values, dataset, lambda name: self._once(_identity(name), lambda: open_backbone(name))
        )
        second_order, size = "curvature" in config.diagnostics.diagnose, config.pipeline.image_size
        backend = choose_backend(Devices.all(), config.backbone.precision, second_order)
        backbone_key = _identity(config.backbone.backbone), config.backbone.model_dump_json()
        sized = functools.partial(backbone.sized, config.backbone, size, backend)
        backbone = self._once((backbone_key, size, backend), sized)
        method = method_type(config.method)(backbone.module, stream.tasks, config.method_options)
        method.check()
        if method.needs_rivals and config.stream.setting != "til" and not self._settled:
            _refuse_lone_classes(config, stream)

        read = functools.partial(self._read, stream, source)
        reading = self._once((source_key, config.stream), read)
        stream = dataclasses.replace(stream, train=reading.splits[0], test=reading.splits[1])
        return Plan(given, preset, config, dataset, stream, reading, backbone, backend)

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


def _refuse_lone_classes(config: Config, stream: TaskStream) -> None:
    for task in (task for task in stream.tasks if task.stop - task.start == 1):
        raise ExperimentError(
            f"Task {task.number + 1} has a single class, from which {describe(config.method)} "
            "learns nothing: its loss sets a task's classes against each other. Choose another "
            "--increment or --base-classes, or a method such as icarl or simplecil."
        )
