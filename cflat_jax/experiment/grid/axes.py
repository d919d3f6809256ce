"""The axes of a comparison: methods, optimizers, class orders, seeds and swept values."""

import itertools
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import pydantic

from cflat_jax.config.checking import check_options
from cflat_jax.config.schema import FIELDS, as_json
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import StreamOptions
from cflat_jax.errors import ExperimentError
from cflat_jax.options import Count, Options, describe, flag, split_commas
from cflat_jax.report.baselines import check_baseline

_SHARED = {*SourceOptions.model_fields, *StreamOptions.model_fields, "seed", "method", "optimizer"}


def _with_commas(text: str) -> str:
    """Within a list, + stands for a comma; but not in 1e+3."""
    return re.sub(r"(?<![\d.][eE])\+", ",", text)


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_as_text, value))
    if isinstance(value, bool | None):
        return str(value).lower()
    return str(value if isinstance(value, int | float) else describe(value)).replace(",", "+")


class Variant(NamedTuple):
    """A method or an optimizer, with options that hold for it alone."""

    choice: Any
    options: dict[str, Any]

    @classmethod
    def of(cls, item: Any) -> Self:
        """Takes "turbo:beta=auto:k=9", an object, or a pair of either and a dictionary."""
        if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Mapping):
            return cls(item[0], dict(item[1]))
        if not isinstance(item, str):
            return cls(item, {})
        name, *pairs = re.split(r":\s*(?=[\w-]+=)", item)
        parts = (pair.partition("=") for pair in pairs)
        return cls(name, {key.replace("-", "_"): _with_commas(value) for key, _, value in parts})

    @property
    def label(self) -> str:
        pairs = (f"{name}={_as_text(value)}" for name, value in self.options.items())
        return ":".join([describe(self.choice), *pairs])

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w.=+-]+", "_", self.label)


def variants(value: Any) -> tuple[Variant, ...]:
    if isinstance(value, str):  # No name has an equals sign, so k=9 goes with what is before it.
        value = split_commas(re.sub(r",(?=\s*[\w-]+=)", ":", value))
    return tuple(map(Variant.of, value if type(value) in (list, tuple) else [value]))


def _labels(axis: tuple[Variant, ...]) -> list[str]:
    return [variant.label for variant in axis]


def _single_label(value: Any) -> str | None:
    """Takes one method or optimizer, in any form that an axis takes."""
    if value is None:
        return None
    named = variants(value) if isinstance(value, str) else (Variant.of(value),)
    if len(named) != 1:
        raise ValueError("it should be one optimizer or method")
    label = named[0].label
    return None if label.lower() == "none" else label


Axis = Annotated[
    tuple[Any, ...], pydantic.PlainValidator(variants), pydantic.PlainSerializer(_labels)
]


def _parse_sweep(value: Any) -> Any:
    """Takes text such as "rho=0.02,0.05 k=2,5"."""
    if not isinstance(value, str):
        return value
    pairs = [part.partition("=") for part in value.split()]
    if not all(values for _, _, values in pairs):
        raise ValueError("it should be like rho=0.02,0.05")
    return {name.replace("-", "_"): [*map(_with_commas, v.split(","))] for name, _, v in pairs}


class ComparisonOptions(Options):
    methods: Axis = ()
    """The methods to compare, in place of --method. Write them like the optimizers."""
    optimizers: Axis = variants("vanilla,cflat,turbo")
    """The optimizers to compare, separated by commas. Each may have options of its own, as in
    turbo:beta=auto:k=9. Default: vanilla,cflat,turbo."""
    orders: Count = 1
    """The number of class orders. Their seeds count up from --order-seed."""
    seeds: Count = 1
    """The number of seeds for each class order. They count up from --seed."""
    sweep: Annotated[dict[str, list[Any]] | None, pydantic.BeforeValidator(_parse_sweep)] = None
    """Values to try for any options, as in --sweep rho=0.02,0.05 k=2,5. Each optimizer gets the
    combination with its best Avg on a validation split."""
    control: bool = False
    """For each optimizer, also train vanilla with more epochs, so that it takes as many
    gradients."""
    baseline: Annotated[str | None, pydantic.BeforeValidator(_single_label)] = None
    """One of the --optimizers or --methods, against which the paired differences are taken.
    Default: vanilla, or else the first optimizer."""

    def swept(self) -> dict[str, list[Any]]:
        """Returns the sweep, with its values checked and as JSON."""
        return {
            name: [as_json(check_options({name: v}))[name] if name in FIELDS else v for v in values]
            for name, values in (self.sweep or {}).items()
        }

    def named(self) -> list[str]:
        """Says which axes a new comparison names in its folders."""
        has_axis = {"method": bool(self.methods), "order": self.orders > 1}
        return [axis for axis in has_axis if has_axis[axis]]

    def settings(self) -> list[dict[str, Any]]:
        """Returns every combination of the swept values."""
        sweep = self.sweep or {}
        return [dict(zip(sweep, each, strict=True)) for each in itertools.product(*sweep.values())]

    def check(self, shared: Mapping[str, Any]) -> None:
        """Checks the axes against the options that all runs share."""
        sweep = self.sweep or {}
        if "optimizer" in shared or "optimizer" in sweep:
            raise ExperimentError("A comparison takes --optimizers, not --optimizer.")
        if self.methods and ("method" in shared or "method" in sweep):
            raise ExperimentError("Give either --method or --methods.")
        if self.control and "vanilla" not in _labels(self.optimizers):
            raise ExperimentError("--control needs vanilla among the --optimizers.")
        for name, values in sweep.items():
            if name in ("seed", "order_seed", "class_order", "split_seed", "validation"):
                axis = {"seed": "Use --seeds", "order_seed": "Use --orders"}
                remedy = axis.get(name, "Run a comparison for each value")
                raise ExperimentError(f"Choosing the best {flag(name)} would pick luck. {remedy}.")
            if name in shared or not values:
                raise ExperimentError(f"Give {flag(name)} either one value, or some in --sweep.")
        if not self.optimizers:
            raise ExperimentError("--optimizers must name one at least, such as turbo.")
        _check_axis("method", self.methods)
        _check_axis("optimizer", self.optimizers)
        check_baseline(self.baseline, _labels(self.optimizers + self.methods))

    def grown_by(self, later: Self) -> dict[str, Any]:
        """Returns the axes of both. A user's own object takes the place of its saved name."""
        _check_axis("method", later.methods)
        _check_axis("optimizer", later.optimizers)

        def joined(axis: str) -> tuple[Variant, ...]:
            return tuple(
                {v.label: v for axes in (self, later) for v in getattr(axes, axis)}.values()
            )

        sizes = {
            n: max(getattr(self, n), getattr(later, n)) for n in ("orders", "seeds", "control")
        }
        return sizes | {axis: joined(axis) for axis in ("methods", "optimizers")}


def _check_axis(kind: str, axis: tuple[Variant, ...]) -> None:
    if len({variant.folder.casefold() for variant in axis}) < len(axis):
        raise ExperimentError(f"--{kind}s must name each {kind} once.")
    for variant in axis:
        shared = sorted(variant.options.keys() & _SHARED)
        if shared:
            raise ExperimentError(
                f"{variant.label} cannot have a {flag(shared[0])} of its own, or its runs would "
                "not pair with the others'. Give it to all, or run a comparison for each value."
            )
