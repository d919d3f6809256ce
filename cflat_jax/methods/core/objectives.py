"""The one seam at which a method's loss can be replaced."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.abilities import HasParts, LearnsLater, Trains
from cflat_jax.methods.core.base import Method, State
from cflat_jax.methods.core.losses import cross_entropy
from cflat_jax.training.step import Objective


class Outputs(NamedTuple):
    """What a network gives for a batch."""

    features: jax.Array
    """What the head reads, as (B, features)."""
    logits: jax.Array
    """The head's output, as (B, classes). It has columns for the classes of later tasks too."""


class OutputObjective:
    """The base of every built-in objective. Its `loss` runs the network, and calls `output_loss`.

    The method's options are `self.options`.
    """

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        """Returns the batch's loss. `prepared` is what `prepare` returned.

        Unless it is overridden, this is cross-entropy among the task's own classes.
        """
        return cross_entropy(outputs.logits, batch, task.start, task.stop)


class WithObjective(Method[State], Trains, LearnsLater, HasParts[State]):
    """The base of every built-in method that trains."""

    objective_type: ClassVar[Callable[..., Any]]
    """The class of what it minimises. Replace it in a subclass to change the loss."""

    @property
    def objective(self) -> Objective:
        """An instance of `objective_type`, for `Trainer.fit`."""
        return type(self).objective_type(self.backbone, self.options)
