"""Chooses the flat-minima optimizer that goes before the base optimizer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeGuard

import jax
import numpy as np
import optax
import pydantic
from pydantic.fields import FieldInfo

import cflat_jax
from cflat_jax.diagnostics.reuse import is_turbo_state, step_record
from cflat_jax.errors import ExperimentError
from cflat_jax.optim.core.cache import Refresh
from cflat_jax.optim.core.trigger import Spread, Trigger
from cflat_jax.optim.turbo_settings import STEADY, default_beta
from cflat_jax.options import Count, Decay, Fraction, NonNegative, Options, describe, or_object
from cflat_jax.training.correction import correction_record
from cflat_jax.training.counting import counting, gradients_between

Factory: TypeAlias = Callable[..., optax.GradientTransformation]

OPTIMIZERS: dict[str, Factory] = {
    "vanilla": optax.identity,
    "sam": cflat_jax.sam,
    "looksam": cflat_jax.looksam,
    "ae-sam": cflat_jax.ae_sam,
    "ss-sam": cflat_jax.ss_sam,
    "gsam": cflat_jax.gsam,
    "msam": cflat_jax.msam,
    "gam": cflat_jax.gam,
    "cflat": cflat_jax.cflat,
    "cflat-pp": cflat_jax.cflat_pp,
    "turbo": cflat_jax.cflat_turbo,
    "steady": functools.partial(cflat_jax.cflat_turbo, **STEADY),
}
OptimizerChoice: TypeAlias = str | Factory | optax.GradientTransformation
"""One of ours by its name, or a user's own."""
_ONE_GRADIENT = ("vanilla", "msam")
"""These have no further gradient to take on a share, and no plain one to compare theirs with."""


def is_own_optimizer(value: object) -> TypeGuard[Factory | optax.GradientTransformation]:
    """Accepts a transformation, or a function that makes one."""
    return callable(value) or isinstance(value, optax.GradientTransformation)


def _usual(name: str) -> Any:
    """Returns Turbo's default for an option, or else that of the first optimizer that has it."""
    for factory in (cflat_jax.cflat_turbo, *OPTIMIZERS.values()):
        parameters = inspect.signature(factory).parameters
        if name in parameters:
            return parameters[name].default
    raise KeyError(name)


class OptimizerOptions(Options):
    """The arguments of the optimizers' own functions, whose signatures give the defaults."""

    optimizer: Annotated[Literal[tuple(OPTIMIZERS)], or_object(is_own_optimizer)] = "vanilla"  # type: ignore[valid-type]
    """The flat-minima optimizer, which corrects each gradient before the base optimizer gets it.
    vanilla corrects nothing. Default: vanilla, or turbo if one of its options is given."""
    rho: NonNegative | Literal["auto"] = _usual("rho")
    """The radius of the perturbations. With auto, sam, cflat, turbo and steady steer it by the
    loss. Like every option of Turbo's, it chooses turbo if no optimizer is named."""
    rho_strength: NonNegative | None = _usual("rho_strength")
    """With rho set to auto, the perturbation is to raise each batch's loss by this much of its
    size. With none, that is 0.25."""
    share: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    """Take the further gradients on this share of each batch. With 0.25, sam costs 1.25 gradients a
    step. It chooses turbo if no optimizer is named. It does not apply to msam or to an optimizer of
    your own."""
    lam: NonNegative = _usual("lam")
    """The weight of the flatness term."""
    beta: NonNegative | Literal["auto"] | None = _usual("beta")
    """The length of a reused direction, relative to the gradient's. With auto, it is fitted to how
    well the cache predicts. Default: 0.8 for turbo with the paper's trigger and a number for rho,
    passing gradually into auto for other triggers. In gam, it is an unrelated setting with the
    default 0.5."""
    k: Count = _usual("k")
    """The number of steps between refreshes of a cache, in the first task."""
    k_growth: NonNegative = _usual("k_growth")
    """How fast that number grows. Task t of T refreshes every k + floor(k_growth * t / T) steps."""
    trigger: float | None = _usual("trigger")
    """A step is regularised when its squared gradient norm is this many spreads above its moving
    mean. With none, every step is."""
    trigger_decay: Decay = _usual("trigger_decay")
    """The decay of the trigger's moving mean and spread."""
    spread: Spread = _usual("spread")
    """Whether the trigger's spread is the standard deviation or the variance."""
    refresh: Refresh = _usual("refresh")
    """With step, a cache is refreshed only at steps that are multiples of k, as in the paper. With
    age, it is refreshed when it is empty or k steps old."""
    cache_decay: Decay = _usual("cache_decay")
    """The weight that the old direction keeps when a cache is refreshed."""
    rho_probe: NonNegative | None = _usual("rho_probe")
    """The radius at which flatness is measured. With none, it is rho."""
    probability: Fraction = _usual("probability")
    """The share of the steps on which ss-sam runs SAM."""
    compensate: bool = _usual("compensate")
    """In turbo, multiply the radii of a refresh by the square root of the steps between
    refreshes."""
    adaptive: bool = _usual("adaptive")
    """In sam, cflat and turbo, scale each weight's perturbation by the size of that weight."""
    alpha: NonNegative = _usual("alpha")
    """In gsam, how far to climb the plain loss. In gam, the weight of the first of its two
    measurements."""
    gamma: NonNegative = _usual("gamma")
    """In gam, the weight of the direction that is projected out."""
    level: NonNegative = _usual("level")
    """In cflat-pp, the height to which its threshold rises."""
    steepness: NonNegative = _usual("steepness")
    """In cflat-pp, how fast the threshold rises."""
    midpoint: NonNegative = _usual("midpoint")
    """In cflat-pp, the step at which the threshold is half way up."""
    rate: NonNegative = _usual("rate")
    """In cflat-pp, how fast the level follows the gradient's norm."""


_SUPPLIED = ("num_tasks", "key")
"""The arguments that a factory gets from the run, if it names them."""


def _factory(optimizer: OptimizerChoice) -> Factory:
    if isinstance(optimizer, str):
        return OPTIMIZERS[optimizer]
    return optimizer if callable(optimizer) else lambda: optimizer


def _parameters(optimizer: OptimizerChoice) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(_factory(optimizer)).parameters
    return {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def optimizer_defaults(optimizer: OptimizerChoice) -> dict[str, Any]:
    """Returns the options that an optimizer reads, with its own defaults."""
    defaults = {}
    for name, parameter in _parameters(optimizer).items():
        default = parameter.default
        if default is parameter.empty and name not in _SUPPLIED:
            raise ExperimentError(f"Give {describe(optimizer)}'s argument `{name}` a default.")
        if name not in (*_SUPPLIED, "mask") and isinstance(default, int | float | str | None):
            defaults[name] = default
    if optimizer == "msam":
        del defaults["momentum"]  # It takes the base optimizer's.
    if isinstance(optimizer, str) and optimizer not in _ONE_GRADIENT:
        defaults["share"] = OptimizerOptions().share
    return defaults


def describe_defaults(option: str) -> str:
    """Returns a sentence with the option's usual default, and the optimizers that have another."""
    usual = OptimizerOptions.model_fields[option].default
    parts = [str(usual)]
    for name in OPTIMIZERS:
        default = optimizer_defaults(name).get(option, usual)
        if default != usual:
            parts.append(f"{default} for {name}")
    return f"Default: {'; '.join(parts).lower()}."


def _options_type(optimizer: OptimizerChoice) -> type[OptimizerOptions]:
    """The arguments of a user's own optimizer are options too, typed like their defaults."""
    if isinstance(optimizer, str):
        return OptimizerOptions
    # From the left, so that text from the command line becomes a number where it can.
    any_value = Annotated[int | float | str | None, pydantic.Field(union_mode="left_to_right")]
    kinds = {bool: bool, int: int | float, float: float}
    fields: Any = {
        name: (kinds.get(type(default), any_value), default)
        for name, default in optimizer_defaults(optimizer).items()
    }
    return pydantic.create_model("OwnOptions", __base__=OptimizerOptions, **fields)


def optimizer_fields(optimizer: object) -> dict[str, FieldInfo]:
    """Returns the options that an optimizer reads, or none if this is no optimizer."""
    if not (is_own_optimizer(optimizer) or optimizer in tuple(OPTIMIZERS)):
        return {}
    fields = _options_type(optimizer).model_fields
    return {name: fields[name] for name in optimizer_defaults(optimizer)}


def optimizer_options(values: Mapping[str, Any]) -> OptimizerOptions:
    """Takes the chosen optimizer's options from checked values, and fills in its defaults."""
    optimizer = values.get("optimizer", OptimizerOptions().optimizer)
    defaults = optimizer_defaults(optimizer)
    read = {name: values.get(name, default) for name, default in defaults.items()}
    if isinstance(optimizer, str) and "beta" in read and read["beta"] is None:
        read["beta"] = defaults["beta"] or default_beta(  # The results are to state it.
            Trigger(read["trigger"], read["trigger_decay"], read["spread"]), read["rho"]
        )
    options = _options_type(optimizer)(optimizer=optimizer, **read)
    OptimizerSettings.of(options, 1, np.zeros(2, np.uint32)).check()
    return options


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["numbers"],
    meta_fields=["name", "choices", "share"],
)
@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """An optimizer as an argument of the step. Other numbers need no new compilation."""

    name: OptimizerChoice
    """Or a user's own, which gets its options as plain Python values."""
    choices: tuple[tuple[str, Any], ...]
    numbers: dict[str, Any]
    share: float = 1.0

    @classmethod
    def of(cls, options: OptimizerOptions, num_tasks: int, key: Any, momentum: float = 0.9) -> Self:
        name = options.optimizer
        supplied = {"num_tasks": num_tasks, "key": key}
        if isinstance(name, str):
            supplied["momentum"] = momentum
        offered = dict(options) | supplied
        wanted = _parameters(name).keys() & {*optimizer_defaults(name), *supplied}
        static = str | bool if isinstance(name, str) else str | int | float
        choices = {n: offered[n] for n in sorted(wanted) if isinstance(offered[n], static)}
        numbers = {n: offered[n] for n in wanted - choices.keys()}
        # An own optimizer's argument of that name is its own business.
        share = options.share if isinstance(name, str) else 1.0
        return cls(name, tuple(choices.items()), numbers, share)

    def check(self) -> None:
        try:
            self.build()
        except ValueError as error:
            raise ExperimentError(f"For {describe(self.name)}: {error}") from None

    def build(self) -> optax.GradientTransformationExtraArgs:
        link = _factory(self.name)(**dict(self.choices), **self.numbers)
        return optax.with_extra_args_support(link) if isinstance(self.name, str) else counting(link)

    def report(self, before: Any, after: Any, gradient: Any, corrected: Any) -> dict[str, Any]:
        """Returns scalars about the step between two states of a chain that this one begins."""
        report = {"grad_evals": gradients_between(before, after)}
        if is_turbo_state(after[0]):
            report |= step_record(after[0])
        has_plain_gradient = self.name != "sam" or self.share == 1
        if has_plain_gradient and self.name not in _ONE_GRADIENT:
            report |= correction_record(gradient, corrected)
        return report
