"""The options of a run: one flat set of names outside, frozen groups inside."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic_core import to_jsonable_python

from cflat_jax.data.feeds import FeedOptions
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.inputs import Inputs, Vectors
from cflat_jax.data.sources import SourceOptions
from cflat_jax.data.stream import StreamOptions
from cflat_jax.methods import METHODS, Method, depends_on_batch, is_method
from cflat_jax.models.backbones import BackboneOptions
from cflat_jax.options import NonNegative, Options, Trait, describe, or_object
from cflat_jax.training.optimizers import OptimizerOptions, optimizer_defaults
from cflat_jax.training.probes import DiagnosticOptions
from cflat_jax.training.recipe import Recipe

Values: TypeAlias = Mapping[str, Any]
"""Options by their names."""


class MethodChoice(Options):
    method: Annotated[Literal[tuple(METHODS)], or_object(is_method), Trait.OF_THE_MODEL] = "icarl"  # type: ignore[valid-type]
    """The continual-learning method. Default: probe for your own data, unless an option asks for
    training. Otherwise it is icarl, or er-ace with --online."""
    predict_by: Annotated[Literal["best", "classifier", "nearest-mean"], Trait.OBSERVING] = (
        "classifier"
    )
    """Whether the saved model predicts by its classifier or by the nearest class mean. best takes
    the one that tested better. Default: best if the method is probe or is chosen for you, and
    otherwise classifier."""


class SavingOptions(Options):
    resume: bool = False
    """Continue what --out holds, or start afresh if it holds nothing yet."""
    overwrite: bool = False
    """Replace the work in --out, with its export, evaluation and report, once there is new work to
    save."""
    checkpoints: bool = True
    """Save the model, which --resume and `cflat predict` need. Default: on."""
    checkpoint_seconds: NonNegative = 300
    """The time between checkpoints within a task."""
    tensorboard: bool = False
    """Also write the training curves for TensorBoard. It needs the tensorboard extra."""


SECTIONS: dict[str, tuple[type[Options], ...]] = {
    "data": (SourceOptions, StreamOptions, Pipeline, Vectors, FeedOptions),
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
"""From Python, these options also take a user's own objects."""


def value_of(name: str, values: Values) -> Any:
    """Returns an option's value, or else the default that its field has."""
    return values.get(name, FIELDS[name].default)


def names_with(trait: Trait) -> set[str]:
    return {name for name, field in FIELDS.items() if trait in field.metadata}


def free_options(values: Values) -> set[str]:
    """Returns the names of the options that change no result of a run with these values."""
    free = names_with(Trait.FREE)
    if depends_on_batch(values):
        free.remove("eval_batch_size")
    return free


def as_json(values: Values) -> dict[str, Any]:
    """Returns checked options as JSON, with names in place of a user's own objects."""
    named = {name: describe(values[name]) for name in TAKE_OBJECTS if name in values}
    return to_jsonable_python({**values, **named})


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that decides a run, with all defaults filled in."""

    source: SourceOptions
    stream: StreamOptions
    pipeline: Inputs
    feeding: FeedOptions
    method: str | type[Method]
    predict_by: str
    method_options: Options
    backbone: BackboneOptions
    recipe: Recipe
    optimizer: OptimizerOptions
    diagnostics: DiagnosticOptions
    was_split: bool
    """Whether the test images were held out of the data, rather than given."""

    def flat(self) -> dict[str, Any]:
        """Returns the options that have an effect, as JSON. Given to `run`, they repeat the run."""
        values: dict[str, Any] = {"method": describe(self.method), "predict_by": self.predict_by}
        for field in dataclasses.fields(self):
            group = getattr(self, field.name)
            if isinstance(group, Options):
                read = self._read_by_optimizer() if group is self.optimizer else None
                values |= group.model_dump(mode="json", include=read)
        for name in self._unread_by_data():
            del values[name]
        for name in ("stem", "data_dir", "layout", "pixel_range", "split_weights"):
            if values[name] is None:
                del values[name]
        return values

    def _read_by_optimizer(self) -> set[str]:
        return {"optimizer", *optimizer_defaults(self.optimizer.optimizer)}

    def _unread_by_data(self) -> list[str]:
        if self.stream.setting == "dil":
            names = ["increment", "base_classes", "class_order", "order_seed"]
        elif self.stream.class_order:
            names = ["domains", "order_seed"]
        else:
            names = ["domains"]
        if not self.stream.online:
            names += ["tests_per_task", "hide_tasks", "blur"]
        return names if self.was_split else [*names, "test_fraction", "split_seed"]
