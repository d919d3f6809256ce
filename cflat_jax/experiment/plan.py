"""Everything that is settled and checked before a run trains."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from cflat_jax.backends import Backend, choose_backend
from cflat_jax.backends.devices import Devices
from cflat_jax.data.reading import read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.stream import TaskStream
from cflat_jax.experiment.config import TAKE_OBJECTS, Config, check_options, pick
from cflat_jax.experiment.defaults import resolve
from cflat_jax.experiment.presets import Preset, load_preset, override
from cflat_jax.methods import method_type
from cflat_jax.models.backbones import BackboneSource, describe_backbone, open_backbone
from cflat_jax.options import describe, flag
from cflat_jax.progress import Progress
from cflat_jax.storage.manifest import Manifest

T = TypeVar("T")


def as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options, with names in place of a user's own objects."""
    return to_jsonable_python(
        {k: describe(v) if k in TAKE_OBJECTS else v for k, v in options.items()}
    )


@dataclasses.dataclass(frozen=True)
class Plan:
    given: dict[str, Any]
    """The options that the caller passed."""
    preset: Preset
    config: Config
    stream: TaskStream
    backbone: BackboneSource
    backend: Backend
    data_checksum: int

    @functools.cached_property
    def manifest(self) -> Manifest:
        stream, pretrained = self.stream, self.backbone.pretrained
        return Manifest(
            config=self.config.flat(),
            options=as_json(self.given),
            preset=self.preset.name or None,
            data_checksum=self.data_checksum,
            weights_sha256=pretrained.sha256 if pretrained else None,
            architecture=describe_backbone(self.backbone.module),
            tasks=list(stream.tasks),
            label_names=[stream.class_names[index] for index in stream.classes],
        )


class Planner:
    """Makes plans that share the data and weights which they have in common."""

    def __init__(self, preset: str | os.PathLike[str] | None, progress: Progress) -> None:
        self.preset = Preset("") if preset is None else load_preset(preset)
        self._progress, self._known = progress, dict[Any, Any]()

    def plan(self, options: Mapping[str, Any]) -> Plan:
        """Settles the options, and reads the data and weights. Whatever is wrong shows here."""
        given, preset = check_options(options), self.preset
        values = override(preset.options, given)
        source = pick(SourceOptions, values)
        source_key = _identity(source.data), source.model_dump_json()
        dataset = self._once(source_key, lambda: load_dataset(source, self._progress))
        config, stream, backbone = resolve(
            values, dataset, lambda name: self._once(_identity(name), lambda: open_backbone(name))
        )
        second_order, size = "curvature" in config.diagnostics.diagnose, config.pipeline.image_size
        backend = choose_backend(Devices.all(), config.backbone.precision, second_order)
        backbone_key = _identity(config.backbone.backbone), config.backbone.model_dump_json()
        sized = functools.partial(backbone.sized, config.backbone, size, backend)
        backbone = self._once((backbone_key, size, backend), sized)
        method = method_type(config.method)
        method(backbone.module, stream.tasks, config.method_options).check()
        read = functools.partial(self._read, stream, source.image_cache * 2**20)
        stream, checksum = self._once((source_key, config.stream), read)

        if preset.classes not in (None, classes := len(dataset.class_names)):
            self._note(f"{preset.name} is made for {preset.classes} classes; --data has {classes}")
        if method.wants_pretrained and backbone.is_random:
            self._note(f"{describe(config.method)} builds on pretrained weights; these are random")
        if stream.borrowed:
            self._note(
                f"{stream.borrowed} test image(s) go to training, for classes that have no "
                "training image in their domain"
            )
        return Plan(given, preset, config, stream, backbone, backend, checksum)

    def _read(self, stream: TaskStream, cache_bytes: float) -> tuple[TaskStream, int]:
        with self._progress.bar("reading images", len(stream.train) + len(stream.test)) as advance:
            train, train_checksum = read_through(stream.train, cache_bytes, advance)
            test, test_checksum = read_through(stream.test, cache_bytes, advance)
        checksum = zlib.crc32(ascii((stream.class_names, train_checksum, test_checksum)).encode())
        return dataclasses.replace(stream, train=train, test=test), checksum

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _note(self, text: str) -> None:
        self._once(("note", text), lambda: self._progress.note(f"note: {text}"))


def _identity(value: Any) -> Any:
    return value if isinstance(value, str) else id(value)


def note_unused(plans: Iterable[Plan], progress: Progress) -> None:
    """Not an error, so that a script can loop over methods and optimizers with one set of flags."""
    unused = set.intersection(*({*plan.given} - {*plan.config.flat()} for plan in plans))
    if unused:
        progress.note(f"note: these settings do not use {', '.join(sorted(map(flag, unused)))}")
