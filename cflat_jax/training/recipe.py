"""How long and how fast each task trains."""

import math
from typing import Annotated, Any, Literal

import numpy as np
import optax

from cflat_jax.options import (
    CommaSeparated,
    Count,
    Decay,
    Index,
    NonNegative,
    Options,
    Positive,
    or_object,
)

BaseOptimizer = Annotated[
    Literal["sgd", "adam"],
    or_object(lambda value: callable(value) or isinstance(value, optax.GradientTransformation)),
]
Milestones = Annotated[tuple[Index, ...], CommaSeparated]


class Recipe(Options):
    defaults: Literal["gentle", "published"] = "gentle"
    """For a pretrained backbone. gentle starts from what it knows, and changes it slowly;
    published takes each method's settings from its paper, which are made for one ViT-B."""
    epochs: Count
    """Epochs in each task. Default: by method and data."""
    first_epochs: Count
    """Epochs in the first task. Default: as in the others."""
    batch_size: Count
    """Default: by method and data."""
    base_optimizer: BaseOptimizer = "sgd"
    """What turns the corrected gradient into an update. Default: adam for l2p and dualprompt,
    otherwise sgd."""
    lr: Positive
    """Learning rate at the start of each task. Default: by method, backbone and batch size."""
    momentum: Decay = 0.9
    """SGD's momentum, or Adam's first decay rate."""
    weight_decay: NonNegative
    """Added to the corrected gradient, for every trained parameter. Default: by method."""
    first_weight_decay: NonNegative
    """Weight decay in the first task. Default: 0.0005, or as in the others if that is given."""
    schedule: Literal["cosine", "step", "constant"]
    """How the learning rate falls by epoch. Default: by method, or step if milestones are
    given."""
    milestones: Milestones = ()
    """Epochs, from 0, at which the step schedule divides the learning rate by 10."""
    first_milestones: Milestones
    """Milestones in the first task. Default: as in the others."""
    plain_first_task: bool = False
    """Train the first task with the base optimizer alone, as the C-Flat paper does."""
    seed: Index = 0
    """Seed of the weights, batches and augmentation."""

    def learning_rates(self, task: int, epochs: int | None = None) -> list[float]:
        """One for each epoch of the task, or of an extra phase of `epochs`."""
        epochs = epochs or (self.epochs if task else self.first_epochs)
        if self.schedule == "cosine":
            return [self.lr * (1 + math.cos(math.pi * e / epochs)) / 2 for e in range(epochs)]
        milestones = self.milestones if task else self.first_milestones
        drops = np.array(milestones if self.schedule == "step" else ())
        return [self.lr * 0.1 ** int((drops <= epoch).sum()) for epoch in range(epochs)]

    def stretched(self, factor: float) -> dict[str, Any]:
        """The options that make training `factor` times as long, in whole epochs."""
        return {
            "epochs": max(1, round(factor * self.epochs)),
            "first_epochs": max(1, round(factor * self.first_epochs)),
            "milestones": [round(factor * epoch) for epoch in self.milestones],
            "first_milestones": [round(factor * epoch) for epoch in self.first_milestones],
            "schedule": self.schedule,
        }

    def decay(self, task: int) -> float:
        return self.weight_decay if task else self.first_weight_decay
