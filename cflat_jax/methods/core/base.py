"""What the runner asks of a method."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.models.backbones import Backbone, Variables, features_of
from cflat_jax.models.vit import ViT
from cflat_jax.options import Options
from cflat_jax.training.trainer import Trainer

State = TypeVar("State")
LearnsOnline: TypeAlias = Literal["with tasks", "without tasks"] | None
Once: TypeAlias = Callable[[Hashable, Callable[[], Any]], Any]
"""`once(name, compute)` is a frozen network's output for a batch, which a run computes only once.

A name has to stand for the same network after every task.
"""


UNTOUCHED = "the untouched backbone"
"""The name of its features."""


def afresh(name: Hashable, compute: Callable[[], Any]) -> Any:
    """Computes anew, which suits images that are seen only once."""
    return compute()


class Scores(NamedTuple):
    """What a method makes of a batch. Columns of classes not yet seen are ignored."""

    classifier: jax.Array
    """A score for each image and class, as (B, classes). The highest wins."""
    nearest_mean: jax.Array | None = None
    """The same by the exemplars' means, if the method keeps any."""
    choices: jax.Array | None = None
    """(B, pool): whether each image uses each member of a pool, if the method chooses from one."""


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC, Generic[State]):
    """The base of every method. It holds no arrays: all that it learns is in its state, which is
    one tree of arrays."""

    backbone: Backbone
    """The Flax module that turns images into features."""
    tasks: tuple[Task, ...]
    """All the tasks of the run."""
    options: Any
    """An instance of `options_type`."""
    once: Once = dataclasses.field(default=afresh, kw_only=True, compare=False, repr=False)
    """`self.once(name, compute)` returns `compute()`. Within `predict`, it keeps that output of a
    frozen network for the tests after later tasks. A name has to stand for the same network
    throughout."""

    options_type: ClassVar[type[Options]] = Options
    """The class of its options. Their fields become keywords of `run`, and flags of the command."""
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
    learns_later: ClassVar[Literal["new classes", "any classes"] | None] = None
    """What `learn` may give a finished run. With any classes, `trainer.new_indices` may hold images
    of known ones."""
    learns_online: ClassVar[LearnsOnline] = None
    """Whether it can take one pass over a stream, and whether it then has to be told the tasks.

    For each test within a task, `learn` is called anew with the images so far, and `fit` skips
    the steps that it has taken. So `learn` may call `fit` only once, on `trainer.new_indices`, and
    what it passes there must not depend on images that come later.
    """
    cross_validates: ClassVar[bool] = False
    """Whether it defines `cross_validated`, and so needs no test images."""
    fixed_options: ClassVar[tuple[str, ...]] = ()
    """The names of those of its options that `learn` cannot change."""
    unbatched_options: ClassVar[dict[str, Any]] = {}
    """The values with which the other images of a batch do not sway a prediction."""

    @classmethod
    def depends_on_batch(cls, options: Mapping[str, Any]) -> bool:
        return any(options.get(name, v) != v for name, v in cls.unbatched_options.items())

    def check(self) -> None:
        """Refuses a backbone or options that the method cannot work with."""

    @property
    def num_classes(self) -> int:
        """The number of classes in all tasks together."""
        return self.tasks[-1].stop

    @abc.abstractmethod
    def init(self, variables: Variables, key: jax.Array) -> State:
        """Returns the state before the first task, given the backbone's first weights."""

    def layout(self, first_state: State, tasks_done: int) -> State:
        """Returns a tree with the state's structure after some tasks, to load a checkpoint into.

        Shapes do not matter, so only a state that gains or loses leaves needs to override this.
        """
        return first_state

    @abc.abstractmethod
    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        """Returns the state after learning `trainer.task`."""

    @abc.abstractmethod
    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        """Scores a batch after `task`. Its labels are not to be read."""

    def cross_validated(self, state: State) -> Iterator[tuple[np.ndarray, Scores]]:
        """Yields labels of learned images, with the scores of a model that has not seen them."""
        raise NotImplementedError

    def phases(self, task: Task, counts: np.ndarray) -> list[tuple[int, int | None]]:
        """Lists each `fit` in `learn` for a dry run: its images, and any epochs of its own.

        `counts` has the number of training images of each label.
        """
        return [(int(counts[task.start : task.stop].sum()), None)]

    def model_parameters(self, state: State) -> Any:
        """Returns the part of `state` that the results count as the model's parameters."""
        return [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]

    def represent(self, state: State, batch: Batch) -> jax.Array:
        """Returns what the classifier reads, as (B, features)."""
        raise ExperimentError(
            f"{type(self).__name__} has no features, unless it defines `represent`."
        )

    def for_prediction(self, state: State) -> State:
        """Returns `state` without what only learning needs."""
        return state

    def kept_images(self, state: State) -> np.ndarray:
        """Returns the indices of the training images whose pixels a finished run has to keep."""
        return np.zeros(0, int)

    def without_images(self, state: State, is_dropped: np.ndarray) -> State:
        """Returns `state` without some of its `kept_images`: relabelled or forgotten ones."""
        raise ExperimentError(
            f"{type(self).__name__} cannot give up images, unless it defines `without_images`."
        )

    def forget(self, state: State, labels: Sequence[int]) -> State:
        """Removes what it can of these labels. They are never predicted again in any case."""
        return state

    def forgets_exactly(self, state: State, label: int) -> bool:
        """Says whether `forget` leaves no trace of the label, as if it had never been learned."""
        return False

    def stripped(self, state: State) -> State:
        """Returns `state` without anything that it holds of single images, to be passed on."""
        return state

    def room_for(self, tasks: int, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options that have to rise for this method to reach that many tasks."""
        return {}

    def grown(self, state: State, fresh: State) -> State:
        """Returns an earlier run's last state, for this method's further tasks.

        `fresh` is a first state of this method, which fills the rows that `state` lacks. The
        `kept_images` are now the first training images, in their order.
        """
        return jax.tree.map(_laid_over, state, fresh)


def _laid_over(old: Any, fresh: Any) -> Any:
    if np.ndim(old) != np.ndim(fresh) or np.all(np.less_equal(np.shape(fresh), np.shape(old))):
        return old
    grown = np.zeros(np.maximum(old.shape, fresh.shape), old.dtype)
    for part in (fresh, old):
        grown[tuple(map(slice, part.shape))] = part
    return jnp.asarray(grown) if isinstance(old, jax.Array) else grown


@dataclasses.dataclass(frozen=True)
class ViTMethod(Method[State]):
    """A method that keeps a ViT frozen, and trains what it passes into it.

    Its state has the ViT's variables as `backbone`.
    """

    backbone: ViT

    wants_pretrained = True
    least_depth: ClassVar[int] = 1

    def check(self) -> None:
        if not isinstance(self.backbone, ViT) or self.backbone.depth < self.least_depth:
            depth = f" of {self.least_depth} blocks or more" if self.least_depth > 1 else ""
            raise ExperimentError(
                f"This --method needs a ViT{depth}. Choose a --backbone such as "
                "google/vit-base-patch16-224, or vit-micro for a quick trial."
            )

    def untouched(self, state: Any, batch: Batch) -> jax.Array:
        """Returns the ViT's features with nothing passed into it."""
        features = functools.partial(features_of, self.backbone, state.backbone, batch.images)
        return self.once(UNTOUCHED, features)
