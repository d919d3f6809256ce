"""All that is chosen for the user because of their data or their other options.

A run says these choices in one line. docs/measurements/photos.md has the measurements behind those
for a user's own images.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from cflat_jax.config.protocols import IMPLYING_ONLINE, is_online
from cflat_jax.config.schema import SECTIONS, MethodChoice, Values
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.images.pipeline import SMALL_IMAGE
from cflat_jax.methods import method_type
from cflat_jax.models.backbones import BUILT_IN
from cflat_jax.models.own import is_own
from cflat_jax.options import flag, pick
from cflat_jax.training.optimizers import optimizer_defaults

_METHOD = "probe"
_BACKBONE = "facebook/dinov2-small"
_PATCH_SIZE = 14
_BACKBONE_OF_ANY_SIZE = "timm/resnet18.a1_in1k"
_LEAST_RHO_IN_TF32 = 0.05
"""Below it, rounding blurs a difference of gradients. docs/measurements/speed.md has the table."""
_ABOUT_TRAINING = {
    name
    for section in ("method", "training", "optimizer")
    for group in SECTIONS[section]
    for name in group.model_fields
} - {"method", "predict_by", "seed", "defaults", "batch_size"}


class Choice(NamedTuple):
    value: object
    cause: str
    """The flag that asks for it, or "this data"."""


Choices: TypeAlias = Mapping[str, Choice]


def choose(values: Values, own_data: Dataset | None = None) -> Choices:
    """Returns options that `values` lack. `own_data` is given if the run may be fitted to it."""
    rules = (
        _for_own_data(values, own_data) if own_data else {},
        _for_a_stream(values),
        _optimizer(values),
        _schedule(values),
        precision_for([values]),
    )
    return {name: choice for rule in rules for name, choice in rule.items() if name not in values}


def values_of(choices: Choices) -> dict[str, object]:
    return {name: choice.value for name, choice in choices.items()}


def in_words(choices: Choices) -> str:
    flags: dict[str, list[str]] = {}
    for name, (value, cause) in sorted(choices.items()):
        typed = flag(name) if value is True else f"{flag(name)} {value}"
        flags.setdefault(cause, []).append(typed)
    return "chosen " + "; ".join(f"for {cause}: {' '.join(each)}" for cause, each in flags.items())


def _for_own_data(values: Values, dataset: Dataset) -> Choices:
    """A benchmark gets nothing. Nor does an experiment that names another method, a protocol, or a
    network to train from scratch."""
    is_experiment = values["method"] != _METHOD if "method" in values else _is_from_scratch(values)
    has_protocol = is_online(values) or values.get("shots")
    if dataset.is_published or is_experiment or has_protocol:
        return {}
    about_training = [] if "method" in values else sorted(_ABOUT_TRAINING & values.keys())
    chosen: dict[str, object] = {
        "backbone": "identity" if dataset.vector_size else backbone_for(values),
        "predict_by": "best",
    }
    if not about_training:
        chosen |= {"method": _METHOD, "test_fraction": 0}
    if not (values.get("base_classes") or values.get("setting") == "til"):
        chosen["increment"] = "all"
    choices = {name: Choice(value, "this data") for name, value in chosen.items()}
    if about_training:
        choices["method"] = Choice(MethodChoice().method, flag(about_training[0]))
    return choices


def _is_from_scratch(values: Values) -> bool:
    backbone = values.get("backbone")
    if backbone is None:
        return bool(values.get("stem")) or 0 < values.get("image_size", 0) <= SMALL_IMAGE
    return is_own(backbone) or backbone in BUILT_IN.keys() - {"identity"}


def backbone_for(values: Values) -> str:
    return _BACKBONE_OF_ANY_SIZE if values.get("image_size", 0) % _PATCH_SIZE else _BACKBONE


def _for_a_stream(values: Values) -> Choices:
    if not is_online(values):
        return {}
    cause = flag(next(name for name in ("online", *IMPLYING_ONLINE) if values.get(name)))
    choices = {"online": Choice(True, cause), "method": Choice("er-ace", cause)}
    if values.get("blur"):
        choices["hide_tasks"] = Choice(True, flag("blur"))
    return choices


def _optimizer(values: Values) -> Choices:
    """One of Turbo's options asks for Turbo, unless a user's own method has one of that name."""
    of_method = method_type(pick(MethodChoice, values).method).options_type.model_fields
    asking = [n for n in optimizer_defaults("turbo") if n in values and n not in of_method]
    return {"optimizer": Choice("turbo", flag(asking[0]))} if asking else {}


def _schedule(values: Values) -> Choices:
    """Milestones ask for the step schedule, whatever the method's own is."""
    asking = [name for name in ("milestones", "first_milestones") if values.get(name)]
    return {"schedule": Choice("step", flag(asking[0]))} if asking else {}


def precision_for(runs: Iterable[Values]) -> Choices:
    """Returns what runs with these options need, if that is more than the usual precision."""
    radii = [(name, values.get(name)) for values in runs for name in ("rho", "rho_probe")]
    for name, rho in radii:
        if isinstance(rho, int | float) and 0 < rho < _LEAST_RHO_IN_TF32:
            return {"precision": Choice("float32", flag(name))}
    return {}
