"""The base of every group of options.

An option is declared once, beside the code that reads it. Its field gives the keyword in Python,
the command-line flag, the help text and the check. Its traits say how the rest of the package
treats it.
"""

import enum
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic_core import core_schema

OWN_PREFIX = "own:"


class Trait(enum.Enum):
    """What is known of an option besides its values. It goes into the field's `Annotated` type."""

    FREE = enum.auto()
    """It changes no result beyond rounding, so a resumed run may change it."""
    OBSERVING = enum.auto()
    """It changes what is recorded, but not what is learned."""
    OF_THE_DATA = enum.auto()
    """It describes one data set, so `learn` does not carry it over to the next."""
    OF_THE_MODEL = enum.auto()
    """The trained model depends on it, so `learn` cannot change it."""


class Options(pydantic.BaseModel):
    """A frozen, hashable group of options. A field without a default gets one from the data."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


Group = TypeVar("Group", bound=Options)


def within(values: Mapping[str, Any], *groups: type[Options]) -> dict[str, Any]:
    """Returns those of the values that are these groups' options."""
    return {n: v for n, v in values.items() if any(n in group.model_fields for group in groups)}


def without(values: Mapping[str, Any], *groups: type[Options]) -> dict[str, Any]:
    """Returns those of the values that are not these groups' options."""
    return {n: v for n, v in values.items() if all(n not in group.model_fields for group in groups)}


def pick(group: type[Group], values: Mapping[str, Any]) -> Group:
    """Makes the group from its own options among checked `values`."""
    return group(**within(values, group))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _path_as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        # A path stays a path, even one that is called like built-in data or a built-in backbone.
        return f"./{Path(value)}" if len(Path(value).parts) == 1 else str(Path(value))
    return value


def describe(value: object) -> Any:
    """Returns what a saved configuration says in place of a user's own Python object."""
    if value is None or isinstance(value, str):
        return value
    return OWN_PREFIX + getattr(value, "__name__", type(value).__name__)


def or_object(accepts: Callable[[object], bool]) -> pydantic.GetPydanticSchema:
    """Lets an option that names something take that thing itself, from Python."""
    return pydantic.GetPydanticSchema(
        lambda source, handler: core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if accepts(value) else validate(value),
            handler(source),
            serialization=core_schema.plain_serializer_function_ser_schema(describe),
        )
    )


PathOrName = Annotated[str, pydantic.BeforeValidator(_path_as_text)]
CommaSeparated = pydantic.BeforeValidator(split_commas)
Names = Annotated[tuple[str, ...], CommaSeparated]
Count = Annotated[int, pydantic.Field(ge=1, lt=2**31)]
Index = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
