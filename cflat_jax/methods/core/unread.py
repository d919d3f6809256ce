"""Refuses a user's method that sets something which nothing reads.

Otherwise its results would carry its name, and be those of the method that it builds on.
"""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.abilities import ABILITIES, members
from cflat_jax.methods.core.base import Method
from cflat_jax.methods.core.objectives import OutputObjective
from cflat_jax.training.step import Objective
from cflat_jax.wording import did_you_mean

_OF_AN_OBJECTIVE = {*vars(Objective), *vars(OutputObjective)}


def refuse_unread(kind: type[Method]) -> None:
    objective = getattr(kind, "objective_type", None)
    objectives = [objective] if isinstance(objective, type) else []
    mentioned = _names_in_own_code([kind, *objectives])
    of_abilities = [name for ability in ABILITIES for name in members(ability)]
    if any("objective_type" in vars(each) for each in _own_classes(kind)):
        _refuse_unused_objective(kind, mentioned)
    _refuse_unknown(kind, {*of_abilities, "objective_type"}, mentioned)
    for each in objectives:
        _refuse_unknown(each, {*vars(Objective)}, mentioned)
        _refuse_foreign(kind, each)


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("cflat_jax.")


def _own_classes(kind: type) -> list[type]:
    standard = ("builtins", "abc", "typing")
    return [
        each
        for each in kind.__mro__
        if not (_is_ours(each) or (each is not kind and each.__module__ in standard))
    ]


def _refuse_unknown(kind: type, known: set[str], mentioned: set[str]) -> None:
    for ours in filter(_is_ours, kind.__mro__):
        known = known | {*vars(ours), *inspect.get_annotations(ours)}
    for own in _own_classes(kind):
        for name, value in vars(own).items():
            is_a_setting = name.islower() and not name.startswith("_")
            # A base may have helpers that only others of its subclasses call.
            may_be_spare = own is not kind and bool(_functions(value))
            if is_a_setting and not (name in known or name in mentioned or may_be_spare):
                raise ExperimentError(
                    f"{own.__name__} sets `{name}`, which nothing reads.{_remedy(name, known)}"
                )


def _remedy(name: str, known: set[str]) -> str:
    if name in _OF_AN_OBJECTIVE:
        return " It belongs in a subclass of the method's `objective_type`."
    public = sorted(each for each in known if not each.startswith("_"))
    return did_you_mean(name, public) or (
        " Give an option's default in `recipe`, or begin a name of your own with an underscore."
    )


def _refuse_unused_objective(kind: type[Method], mentioned: set[str]) -> None:
    """Follows `learn` through the members that it names."""
    reached: set[str] = set()
    waiting = {"learn"}
    while waiting:
        name = waiting.pop()
        reached.add(name)
        for definer in (each for each in kind.__mro__ if name in vars(each)):
            named = _names_in(vars(definer)[name])
            waiting |= named - reached
            if name not in named:  # It does not call the one that it overrides.
                break
    if "objective_type" not in reached and not mentioned & {"objective", "objective_type"}:
        raise ExperimentError(
            f"{kind.__name__} sets `objective_type`, but its `learn` trains nothing on that. "
            "Build on a method that trains, or pass the objective to `trainer.fit`."
        )


def _refuse_foreign(kind: type[Method], objective: type) -> None:
    """Each family of objectives runs another kind of network."""
    built_in = next(filter(_is_ours, kind.__mro__))
    usual = getattr(built_in, "objective_type", None)
    if usual and _family(objective) not in (None, _family(usual)):
        raise ExperimentError(
            f"{objective.__name__} is made for another kind of method than {built_in.__name__}. "
            f"Derive it from extend.{built_in.__name__}.objective_type."
        )


def _family(objective: type) -> type | None:
    return next((each for each in objective.__mro__ if OutputObjective in each.__bases__), None)


def _functions(value: object) -> list[FunctionType]:
    """Finds them within properties and decorators too."""
    if isinstance(value, type):
        return []
    inner = (getattr(value, name, None) for name in ("__wrapped__", "fget", "func"))
    found = [function for each in inner if callable(each) for function in _functions(each)]
    return [value, *found] if isinstance(value, FunctionType) else found


def _names_of(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_of(constant)
        elif isinstance(constant, str):  # It may be for `getattr`.
            yield constant


def _names_in(value: object) -> set[str]:
    return {name for function in _functions(value) for name in _names_of(function.__code__)}


def _names_in_own_code(classes: Iterable[type]) -> set[str]:
    """Takes in the functions and classes that theirs name, which may be handed the method."""
    own = [value for kind in classes for value in _values(kind)]
    helpers = [
        value
        for member in own
        for function in _functions(member)
        for helper in _named_by(function)
        for value in _values(helper)
    ]
    return {name for value in (*own, *helpers) for name in _names_in(value)}


def _values(code: object) -> list[object]:
    if isinstance(code, type):
        return [value for each in _own_classes(code) for value in vars(each).values()]
    return [] if _is_ours(code) else [code]


def _named_by(function: FunctionType) -> list[object]:
    names = _names_in(function)
    found = [function.__globals__.get(name) for name in names]
    found += inspect.getclosurevars(function).nonlocals.values()
    modules = [each for each in found if isinstance(each, ModuleType)]
    return found + [vars(module).get(name) for module in modules for name in names]
