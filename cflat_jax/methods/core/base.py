"""What every method does: it begins, learns and predicts."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.models.backbones import Backbone, Variables
from cflat_jax.options import Options
from cflat_jax.training.trainer import Trainer

State = TypeVar("State")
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
    """The base of every method. A subclass defines `init`, `learn` and `predict`.

    It holds no arrays: all that it learns is in its state, which is one tree of arrays.
    """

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

    @property
    def num_classes(self) -> int:
        """The number of classes in all tasks together."""
        return self.tasks[-1].stop

    @abc.abstractmethod
    def init(self, variables: Variables, key: jax.Array) -> State:
        """Returns the state before the first task, given the backbone's first weights."""

    @abc.abstractmethod
    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        """Returns the state after learning `trainer.task`."""

    @abc.abstractmethod
    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        """Scores a batch after `task`. Its labels are not to be read."""

    def check(self) -> None:
        """Refuses a backbone or options that the method cannot work with."""

    def layout(self, first_state: State, tasks_done: int) -> State:
        """Returns a tree with the state's structure after some tasks, to load a checkpoint into.

        Shapes do not matter, so only a state that gains or loses leaves needs to override this.
        """
        return first_state

    def grown(self, state: State, fresh: State) -> State:
        """Returns an earlier run's last state, for this method's further tasks.

        `fresh` is a first state of this method, which fills the rows that `state` lacks. The
        images that it keeps are now the first training images, in their order.
        """
        return jax.tree.map(_laid_over, state, fresh)


def _laid_over(old: Any, fresh: Any) -> Any:
    if np.ndim(old) != np.ndim(fresh) or np.all(np.less_equal(np.shape(fresh), np.shape(old))):
        return old
    grown = np.zeros(np.maximum(old.shape, fresh.shape), old.dtype)
    for part in (fresh, old):
        grown[tuple(map(slice, part.shape))] = part
    return jnp.asarray(grown) if isinstance(old, jax.Array) else grown
