"""The options of a run: one flat set of names outside, frozen groups inside."""

import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import StreamOptions
from cflat_jax.errors import ExperimentError, did_you_mean
from cflat_jax.methods import METHODS, is_method
from cflat_jax.models.backbones import BackboneOptions
from cflat_jax.options import OWN_PREFIX, Options, describe, flag, or_object, within
from cflat_jax.storage.folder import OutputOptions
from cflat_jax.training.optimizers import (
    OPTIMIZERS,
    RARELY_READ,
    OptimizerOptions,
    is_own_optimizer,
    optimizer_defaults,
    options_type,
)
from cflat_jax.training.probes import DiagnosticOptions
from cflat_jax.training.recipe import Recipe

Group = TypeVar("Group", bound=Options)


class MethodChoice(Options):
    method: Annotated[Literal[tuple(METHODS)], or_object(is_method)] = "icarl"  # type: ignore[valid-type]
    """The continual-learning method."""


SECTIONS: dict[str, tuple[type[Options], ...]] = {
    "data": (SourceOptions, StreamOptions, Pipeline, FeedOptions),
    "method": (MethodChoice, *(method.options_type for method in METHODS.values())),
    "backbone": (BackboneOptions,),
    "training": (Recipe, DiagnosticOptions),
    "optimizer": (OptimizerOptions,),
}
FIELDS = {
    name: field
    for groups in SECTIONS.values()
    for group in groups
    for name, field in group.model_fields.items()
}
TAKE_OBJECTS = ("data", "method", "backbone", "optimizer", "base_optimizer")


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that decides a run, with all defaults filled in."""

    source: SourceOptions
    stream: StreamOptions
    pipeline: Pipeline
    feeding: FeedOptions
    method: Any
    """A name, or a class."""
    method_options: Options
    backbone: BackboneOptions
    recipe: Recipe
    optimizer: OptimizerOptions
    diagnostics: DiagnosticOptions
    was_split: bool

    def flat(self) -> dict[str, Any]:
        """The options that have an effect, as JSON. Passing them to `run` repeats the run."""
        values: dict[str, Any] = {"method": describe(self.method)}
        read = {"optimizer": {"optimizer", *optimizer_defaults(self.optimizer.optimizer)}}
        for field in dataclasses.fields(self):
            if isinstance(group := getattr(self, field.name), Options):
                values |= group.model_dump(mode="json", include=read.get(field.name))
        by_domain = self.stream.setting == "dil"
        ignored = {"increment", "base_classes", "class_order"} if by_domain else {"domains"}
        ignored |= {"order_seed"} if by_domain or self.stream.class_order else set()
        ignored |= set() if self.was_split else {"test_fraction", "split_seed"}
        ignored |= {n for n in ("stem", "data_dir", "layout", "pixel_range") if not values[n]}
        return {name: value for name, value in values.items() if name not in ignored}


def as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options, with names in place of a user's own objects."""
    return to_jsonable_python(
        {k: describe(v) if k in TAKE_OBJECTS else v for k, v in options.items()}
    )


def pick(group: type[Group], values: Mapping[str, Any]) -> Group:
    """The group's own options out of `values`."""
    return group(**within(values, group))


def convert(name: str, value: Any, annotation: Any) -> Any:
    """Checks one value, which may be text from the command line."""
    adapter = pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(allow_inf_nan=False))
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    is_optional = adapter.validator.isinstance_python(None)
    if is_optional and isinstance(value, str) and value.lower() == "none":
        return None
    remedy = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    remedy = remedy.partition(", unable to parse")[0]
    remedy += ", or auto" * (name == "beta")
    if problem["type"] in ("missing", "too_long") and name in ("mean", "std"):
        remedy = "it should be three numbers, R,G,B"
    raise ExperimentError(
        f"{flag(name)} cannot be {reprlib.repr(value)}: {remedy}{', or none' * is_optional}."
    )


def fields_for(options: Mapping[str, Any]) -> dict[str, FieldInfo]:
    """Our options, and those that the method and the optimizer bring if they are a user's own."""
    brought: dict[str, FieldInfo] = {}
    general = FIELDS.keys() - {
        n for kind in METHODS.values() for n in kind.options_type.model_fields
    }
    if is_own_optimizer(optimizer := options.get("optimizer")):
        fields = options_type(optimizer).model_fields
        brought = {name: fields[name] for name in optimizer_defaults(optimizer)}
        ours = METHODS.get(str(options.get("method", MethodChoice().method)))
        taken = general | (ours.options_type.model_fields.keys() if ours else set())
        refuse_collisions(optimizer, brought, taken - OptimizerOptions.model_fields.keys())
    if is_method(options.get("method")):
        fields = (method := options["method"]).options_type.model_fields
        read = optimizer_defaults(optimizer) if optimizer in tuple(OPTIMIZERS) else brought
        refuse_collisions(method, fields, (general - RARELY_READ) | read.keys())
        brought |= fields
    return FIELDS | brought


def refuse_collisions(owner: Any, names: Iterable[str], taken: Iterable[str]) -> None:
    for name in sorted({*names} & {*taken, *OutputOptions.model_fields}):
        raise ExperimentError(
            f"{describe(owner).removeprefix(OWN_PREFIX)}'s option `{name}` collides with "
            f"{flag(name)}, so one value would set both. Rename yours."
        )


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Converts each option to its type, and refuses unknown names and impossible values."""
    fields, checked = fields_for(options), {}
    for name, value in options.items():
        if name not in fields:
            raise ExperimentError(f"There is no option {name!r}.{did_you_mean(name, fields)}")
        if name in TAKE_OBJECTS and isinstance(value, str) and value.startswith(OWN_PREFIX):
            raise ExperimentError(
                f"{name} was {value.removeprefix(OWN_PREFIX)}, an object of your own. Pass it "
                "again: from Python, or as FILE.py:NAME on the command line."
            )
        checked[name] = _convert_field(name, value, fields[name])
    return checked


def check_group(group: type[Group], values: Mapping[str, Any]) -> Group:
    """Like `pick`, for values that have not been checked yet."""
    fields = group.model_fields
    if missing := [n for n, field in fields.items() if field.is_required() and n not in values]:
        raise ExperimentError(f"The option {missing[0]} is missing. Give it.")
    return group(**{n: _convert_field(n, values[n], fields[n]) for n in fields if n in values})


def _convert_field(name: str, value: Any, field: FieldInfo) -> Any:
    return convert(name, value, Annotated[field.annotation, *field.metadata, None])
