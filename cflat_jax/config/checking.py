"""Turns options as they were given, perhaps as text, into values of their types."""

import reprlib
from collections.abc import Iterable
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

from cflat_jax.config.schema import FIELDS, TAKE_OBJECTS, MethodChoice, SavingOptions, Values
from cflat_jax.errors import ExperimentError
from cflat_jax.methods import METHODS, is_method
from cflat_jax.options import OWN_PREFIX, Group, describe, flag
from cflat_jax.training.optimizers import OptimizerOptions, optimizer_fields
from cflat_jax.wording import did_you_mean

_OF_METHODS = {name for method in METHODS.values() for name in method.options_type.model_fields}
_OF_OPTIMIZERS = OptimizerOptions.model_fields.keys() - {"optimizer"}
_GENERAL = FIELDS.keys() - _OF_METHODS - _OF_OPTIMIZERS


def check_options(options: Values) -> dict[str, Any]:
    """Converts each option to its type, and refuses unknown names and impossible values."""
    fields = fields_for(options)
    checked = {}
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


def check_group(group: type[Group], options: Values) -> Group:
    """Makes the group from its own options among some that have not been checked yet."""
    checked = {}
    for name, field in group.model_fields.items():
        if name in options:
            checked[name] = _convert_field(name, options[name], field)
        elif field.is_required():
            raise ExperimentError(f"The option {name} is missing. Give it.")
    return group(**checked)


def fields_for(options: Values) -> dict[str, FieldInfo]:
    """Returns our options, and those that a user's own method or optimizer brings."""
    method = options.get("method", MethodChoice().method)
    optimizer = options.get("optimizer")
    fields = dict(FIELDS)
    of_optimizer = optimizer_fields(optimizer)
    if not isinstance(optimizer, str):
        built_in = METHODS.get(str(method))
        of_method = built_in.options_type.model_fields if built_in else {}
        refuse_collisions(optimizer, of_optimizer, {*_GENERAL, *of_method})
        fields |= of_optimizer
    if is_method(method):
        brought = method.options_type.model_fields
        refuse_collisions(method, brought, {*_GENERAL, *of_optimizer})
        fields |= brought
    return fields


def refuse_collisions(owner: object, names: Iterable[str], taken: Iterable[str]) -> None:
    """Refuses a user's own method or optimizer whose options have names that are taken."""
    shared = sorted({*names} & {*taken, *SavingOptions.model_fields})
    if shared:
        raise ExperimentError(
            f"{describe(owner).removeprefix(OWN_PREFIX)}'s option `{shared[0]}` collides with "
            f"{flag(shared[0])}, so one value would set both. Rename yours."
        )


def convert(name: str, value: object, annotation: Any) -> Any:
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
    if name in ("mean", "std") and problem["type"] in ("missing", "too_long"):
        remedy = "it should be three numbers, R,G,B"
    if name == "beta":
        remedy += ", or auto"
    if is_optional:
        remedy += ", or none"
    raise ExperimentError(f"{flag(name)} cannot be {reprlib.repr(value)}: {remedy}.")


def _convert_field(name: str, value: object, field: FieldInfo) -> Any:
    return convert(name, value, Annotated[field.annotation, *field.metadata, None])
