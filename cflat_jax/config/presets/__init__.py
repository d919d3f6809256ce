"""Named sets of options: published experiments, users' own TOML files, and PILOT's JSON."""

import dataclasses
import functools
import importlib.resources
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cflat_jax.config.checking import check_options
from cflat_jax.config.presets.pilot import translate
from cflat_jax.config.schema import free_options, names_with
from cflat_jax.data.dataset import Dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.optim.turbo_settings import STEADY
from cflat_jax.options import Trait
from cflat_jax.paths import user_path
from cflat_jax.wording import did_you_mean

FORMAT_VERSION = 1
_SIZE_LIMIT_BYTES = 2**20
# Setting an option withdraws what a lower layer said about these.
_DISPLACES = {
    "epochs": ("first_epochs", "compression_epochs"),
    "order_seed": ("class_order",),
    "lr": ("first_lr",),
    "weight_decay": ("first_weight_decay",),
    "milestones": ("first_milestones", "schedule"),
    "memory": ("memory_per_class",),
    "memory_per_class": ("memory",),
}
# These settings are what makes steady steady, and GAM's beta is another one than Turbo's.
_NOT_TURBOS = {"steady": tuple(STEADY), "gam": ("beta",)}


class PaperData(NamedTuple):
    """How to recognise a data set of the paper."""

    classes: int
    images: list[int]
    """For training and for tests."""
    has_class: str | None = None
    """Where other data sets have the same sizes."""

    def describes(self, dataset: Dataset) -> bool:
        sizes = len(dataset.class_names), [len(dataset.train), len(dataset.test or ())]
        names = (None, *(name.lower().replace(" ", "_") for name in dataset.class_names))
        is_alike = sizes == (self.classes, self.images) and self.has_class in names
        return is_alike and not dataset.was_split


@dataclasses.dataclass(frozen=True)
class Preset:
    name: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each option: "paper", "published", "inferred", or the user's file."""
    description: str = ""
    data: PaperData | None = None
    figures: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """The published Avg and Last, by optimizer. One that is missing is NaN."""
    unhonoured: tuple[str, ...] = ()
    """Keys of a PILOT configuration."""

    def options_for(self, optimizer: object) -> dict[str, Any]:
        """Leaves out the paper's values for Turbo where they would mean something else."""
        name = optimizer or self.options.get("optimizer")
        unfit = _NOT_TURBOS.get(name, ()) if isinstance(name, str) else ()
        dropped = {option for option in unfit if self.origins.get(option) == "paper"}
        return {option: value for option, value in self.options.items() if option not in dropped}

    def is_kept(self, given: Mapping[str, Any], dataset: Dataset) -> bool:
        """Says whether this is still the paper's experiment, with `given` and on that data."""
        free = {*free_options(self.options), *names_with(Trait.OBSERVING), "optimizer", "seed"}
        same = (name in free or (name, v) in self.options.items() for name, v in given.items())
        return all(same) and self.data is not None and self.data.describes(dataset)


def override(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Lays options over others, and withdraws those below that would contradict them."""
    displaced = {other for name in upper for other in _DISPLACES.get(name, ())}
    if upper.get("schedule", "step") != "step":
        displaced |= {"milestones", "first_milestones"}
    return {name: value for name, value in lower.items() if name not in displaced} | dict(upper)


@functools.cache
def entries(file: str) -> dict[str, Any]:
    resource = importlib.resources.files(__name__) / file
    return tomllib.loads(resource.read_text("utf-8"))


def _offered() -> dict[str, Any]:
    return entries("paper.toml") | entries("baselines.toml")


def recognised(dataset: Dataset) -> Dataset:
    """Marks a data set of the paper as published, in whatever form it has come."""
    parts = entries("parts.toml").values()
    if any(PaperData(**part["data"]).describes(dataset) for part in parts if "data" in part):
        return dataclasses.replace(dataset, is_published=True)
    return dataset


def built_in_presets() -> list[Preset]:
    return [_built_in(name) for name in _offered()]


def _layered(name: str, layers: list[Preset]) -> Preset:
    return Preset(
        name,
        options=functools.reduce(override, (layer.options for layer in layers), {}),
        origins={option: origin for layer in layers for option, origin in layer.origins.items()},
        data=next((layer.data for layer in reversed(layers) if layer.data), None),
        unhonoured=tuple(key for layer in layers for key in layer.unhonoured),
    )


def _layer(options: Mapping[str, Any], origin: str) -> Preset:
    return Preset("", check_options(options), dict.fromkeys(options, origin))


@functools.cache
def _built_in(name: str) -> Preset:
    entry = (entries("parts.toml") | _offered())[name]
    data = PaperData(**entry["data"]) if "data" in entry else None
    layers = [*map(_built_in, entry.get("extends", ())), Preset("", data=data)]
    layers += [_layer(entry.get(key, {}), key) for key in ("paper", "published", "inferred")]
    texts = {key: entry[key] for key in ("description", "figures") if key in entry}
    return dataclasses.replace(_layered(name, layers), **texts)


def load_preset(preset: str | os.PathLike[str], ancestors: tuple[Path, ...] = ()) -> Preset:
    """Loads a built-in preset by name, or a file. `ancestors` are the files that extend it."""
    if isinstance(preset, str) and preset in _offered():
        return _built_in(preset)
    file = (ancestors[-1].parent if ancestors else Path()) / user_path(preset)
    if not file.is_file():
        hint = did_you_mean(str(preset), _offered()) or " See `cflat presets`."
        raise ExperimentError(f"{str(preset)!r} is neither a preset nor a file.{hint}")
    if file.resolve() in ancestors:
        raise ExperimentError(f"{file} extends itself. Remove that `extends`.")
    try:
        options = _read(file)
        if _is_json(file):
            options, unhonoured = translate(options)
            layer = _layer(options, file.name)
            return dataclasses.replace(layer, name=str(preset), unhonoured=tuple(unhonoured))
        parents = options.pop("extends", [])
        parents = parents if isinstance(parents, list) else [parents]
        layers = [load_preset(str(parent), (*ancestors, file.resolve())) for parent in parents]
        return _layered(str(preset), [*layers, _layer(options, file.name)])
    except ExperimentError as error:
        raise ExperimentError(f"In {file}: {error}") from None


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _read(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _SIZE_LIMIT_BYTES:
        raise ExperimentError("It is over 1 MiB, so it can hardly be a file of options.")
    try:
        text = file.read_text("utf-8-sig")
        content = json.loads(text) if _is_json(file) else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        form = "JSON" if _is_json(file) else "TOML"
        raise ExperimentError(f"It is not {form} in UTF-8: {error}.") from None
    if not isinstance(content, dict):
        raise ExperimentError("It should hold one object, as PILOT's files in exps/ do.")
    version = content.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        remedy = "Upgrade cflat_jax" if isinstance(version, int) else "Write a bare whole number"
        raise ExperimentError(f"format_version {version!r} is unknown. {remedy}.")
    return {key.replace("-", "_"): value for key, value in content.items()}
