"""What a method may be able to do, besides beginning, learning and predicting.

A method has an ability if it defines its members. Each default describes a method without it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.base import Method, Scores, State

Online: TypeAlias = Literal["with tasks", "without tasks"] | None
Phases: TypeAlias = list[tuple[int, int | None]]


class _Ability:
    _method_type: type | None = None
    """Set by `its`. A method that derives from the ability is its own owner."""

    @property
    def _owner(self) -> str:
        return (self._method_type or type(self)).__name__


Ability = TypeVar("Ability", bound=_Ability)


def members(ability: type[_Ability]) -> list[str]:
    return [name for name in vars(ability) if not name.startswith("_")]


def its(method: Method | type[Method], ability: type[Ability]) -> Ability:
    """Returns the method's members of an ability, with the defaults for those that it lacks.

    Of a method's class, only the settings can be read.
    """
    found = ability()
    found._method_type = method if isinstance(method, type) else type(method)
    for name in members(ability):
        if hasattr(method, name):
            setattr(found, name, getattr(method, name))
    return found


class Trains(_Ability):
    """An ability: the method says how it is best trained."""

    wants_pretrained: ClassVar[bool] = False
    """Whether the method builds on the backbone's first weights, rather than replacing them."""
    needs_rivals: ClassVar[bool] = False
    """Whether its loss sees only the task's own classes, so that a single one teaches nothing."""
    recipe: ClassVar[dict[str, Any]] = {}
    """Default training options, where the method has its own."""
    pretrained_recipe: ClassVar[dict[str, Any]] = {
        "epochs": 20,
        "lr": 1e-3,
        "batch_size": 32,
        "schedule": "constant",
    }
    """The default training options on a pretrained backbone, if it has no `recipe`."""
    gentle_recipe: ClassVar[dict[str, Any]] = {}
    """What --defaults gentle changes in either, on a pretrained backbone."""

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        """Lists each `fit` in `learn` for a dry run: its images, and any epochs of its own.

        `counts` has the number of training images of each label.
        """
        return [(int(counts[task.start : task.stop].sum()), None)]


class LearnsLater(_Ability):
    """An ability: `cflat learn` can take the method's finished run through further tasks."""

    learns_later: ClassVar[Literal["new classes", "any classes"] | None] = None
    """What `learn` may give a finished run. With any classes, `trainer.new_indices` may hold images
    of known ones."""
    fixed_options: ClassVar[tuple[str, ...]] = ()
    """The names of those of its options that `learn` cannot change."""

    def room_for(self, tasks: int, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options that have to rise for this method to reach that many tasks."""
        return {}


class LearnsOnline(_Ability):
    """An ability: the method can take one pass over a stream."""

    learns_online: ClassVar[Online] = None
    """Whether it can, and whether it then has to be told the tasks.

    For each test within a task, `learn` is called anew with the images so far, and `fit` skips
    the steps that it has taken. So `learn` may call `fit` only once, on `trainer.new_indices`, and
    what it passes there must not depend on images that come later.
    """


class KeepsImages(_Ability, Generic[State]):
    """An ability: the method rehearses training images, which its run then has to store."""

    def kept_images(self, state: State) -> np.ndarray:
        """Returns the indices of the training images whose pixels a finished run has to keep."""
        return np.zeros(0, int)

    def without_images(self, state: State, is_dropped: np.ndarray) -> State:
        """Returns `state` without some of its `kept_images`: relabelled or forgotten ones."""
        raise ExperimentError(
            f"{self._owner} cannot give up images, unless it defines `without_images`."
        )


class Forgets(_Ability, Generic[State]):
    """An ability: the method can remove what it knows of a class."""

    def forget(self, state: State, labels: Sequence[int]) -> State:
        """Removes what it can of these labels. They are never predicted again in any case."""
        return state

    def forgets_exactly(self, state: State, label: int) -> bool:
        """Says whether `forget` leaves no trace of the label, as if it had never been learned."""
        return False


class CrossValidates(_Ability, Generic[State]):
    """An ability: the method measures its own accuracy, and so needs no test images."""

    cross_validates: ClassVar[bool] = False
    """Whether `cross_validated` is to be used where the data has no test images."""

    def cross_validated(self, state: State) -> Iterator[tuple[np.ndarray, Scores]]:
        """Yields labels of learned images, with the scores of a model that has not seen them."""
        raise ExperimentError(f"{self._owner} sets `cross_validates`, but lacks `cross_validated`.")


class HasParts(_Ability, Generic[State]):
    """An ability: the method says which parts of its state a trained model needs."""

    def represent(self, state: State, batch: Batch) -> jax.Array:
        """Returns what the classifier reads, as (B, features)."""
        raise ExperimentError(f"{self._owner} has no features, unless it defines `represent`.")

    def model_parameters(self, state: State) -> object:
        """Returns the part of `state` that the results count as the model's parameters."""
        return [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]

    def for_prediction(self, state: State) -> State:
        """Returns `state` without what only learning needs."""
        return state

    def stripped(self, state: State) -> State:
        """Returns `state` without anything that it holds of single images, to be passed on."""
        return state


class ReadsItsBatch(_Ability):
    """An ability: with some options, the other images of a test batch sway a prediction."""

    unbatched_options: ClassVar[dict[str, Any]] = {}
    """The values with which they do not. A saved model takes these."""


def is_swayed(method: type[Method], options: Mapping[str, Any]) -> bool:
    """Says whether the other images of a test batch sway a prediction, with these options."""
    unbatched = its(method, ReadsItsBatch).unbatched_options
    return any(options.get(name, value) != value for name, value in unbatched.items())


ABILITIES = (
    Trains,
    LearnsLater,
    LearnsOnline,
    KeepsImages,
    Forgets,
    CrossValidates,
    HasParts,
    ReadsItsBatch,
)
