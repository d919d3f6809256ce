"""What the runner asks of a method."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.models.backbones import Backbone, Variables
from cflat_jax.models.vit import ViT
from cflat_jax.options import Options
from cflat_jax.training.trainer import Trainer

Once: TypeAlias = Callable[[Hashable, Callable[[], Any]], Any]
"""`once(name, compute)` is a frozen network's output for a batch, which a run computes only once.

A name has to stand for the same network after every task.
"""


def afresh(name: Hashable, compute: Callable[[], Any]) -> Any:
    """The `Once` of images that are seen only once."""
    return compute()


class Scores(NamedTuple):
    """(B, classes) each; the highest wins. Columns of classes not yet seen are ignored."""

    classifier: jax.Array
    nearest_mean: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """A method holds no arrays. All that it learns is in its state, one tree of arrays."""

    backbone: Backbone
    tasks: tuple[Task, ...]
    options: Any
    """An instance of `options_type`."""

    options_type: ClassVar[type[Options]] = Options
    wants_pretrained: ClassVar[bool] = False
    """Whether the method builds on the backbone's first weights, rather than replacing them."""
    needs_rivals: ClassVar[bool] = False
    """Whether its loss sees only the task's own classes, so that a single one teaches nothing."""
    recipe: ClassVar[dict[str, Any]] = {}
    """Default training options, where the method has its own."""

    def check(self) -> None:  # noqa: B027
        """Refuses a backbone or options that the method cannot work with."""

    @property
    def num_classes(self) -> int:
        return self.tasks[-1].stop

    @abc.abstractmethod
    def init(self, variables: Variables, key: jax.Array) -> Any:
        """The state before the first task, given the backbone's first weights."""

    def layout(self, first_state: Any, tasks_done: int) -> Any:
        """A tree with the state's structure after some tasks, to load a checkpoint into.

        Shapes do not matter, so only a state that gains or loses leaves needs to override this.
        """
        return first_state

    @abc.abstractmethod
    def learn(self, state: Any, trainer: Trainer, key: jax.Array) -> Any:
        """The state after learning `trainer.task`."""

    @abc.abstractmethod
    def predict(self, state: Any, batch: Batch, task: Task) -> Scores:
        """Scores a batch after `task`. Its labels are not to be read.

        If it has a further argument `once: Once = afresh`, the tests after each task pass one.
        """

    def model_parameters(self, state: Any) -> Any:
        """The part of `state` that the results count as the model's parameters."""
        return [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]


@dataclasses.dataclass(frozen=True)
class ViTMethod(Method):
    """A method that keeps a ViT frozen, and trains what it passes into it."""

    backbone: ViT

    wants_pretrained = True

    def check(self) -> None:
        if not isinstance(self.backbone, ViT):
            raise ExperimentError(
                f"{type(self).__name__.lower()} needs a ViT. Choose a --backbone such as "
                "google/vit-base-patch16-224, or vit-micro for a quick trial."
            )
