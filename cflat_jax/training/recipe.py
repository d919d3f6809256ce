"""How long and how fast each task trains."""

import math
from typing import Annotated, Any, Literal

import numpy as np

from cflat_jax.options import (
    CommaSeparated,
    Count,
    Decay,
    Fraction,
    Index,
    NonNegative,
    Options,
    Positive,
    or_object,
)
from cflat_jax.training.optimizers import is_own_optimizer

BaseOptimizer = Annotated[Literal["sgd", "adam", "adamw"], or_object(is_own_optimizer)]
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
    accumulate: Count = 1
    """Take each gradient in this many parts of the batch, one after another, to save memory."""
    shards: Count = 1
    """Perturb this many parts of the batch each along its own gradient (m-sharpness)."""
    base_optimizer: BaseOptimizer = "sgd"
    """What turns the corrected gradient into an update. Default: adam for prompts and under
    --defaults gentle, otherwise sgd."""
    lr: Positive
    """Learning rate at the start of each task. Default: by method, backbone and batch size."""
    first_lr: Positive | None = None
    """Learning rate in the first task. Default: as in the others."""
    momentum: Decay = 0.9
    """SGD's momentum, or Adam's first decay rate."""
    weight_decay: NonNegative
    """Added to the corrected gradient, for every trained parameter; adamw applies it to the update
    instead. Default: by method; 0.01 for adamw."""
    first_weight_decay: NonNegative
    """Weight decay in the first task. Default: 0.0005, or as in the others if that is given."""
    schedule: Literal["cosine", "step", "constant", "quarter-cosine"]
    """How the learning rate falls by epoch. Default: by method, or step if milestones are
    given."""
    milestones: Milestones = ()
    """Epochs, from 0, at which the step schedule lowers the learning rate."""
    milestone_factor: Fraction = 0.1
    """What it is then multiplied by."""
    first_milestones: Milestones
    """Milestones in the first task. Default: as in the others."""
    plain_first_task: bool = False
    """Train the first task with the base optimizer alone, as the C-Flat paper does."""
    seed: Index = 0
    """Seed of the weights, batches and augmentation."""

    def learning_rates(self, task: int, epochs: int | None = None) -> list[float]:
        """Returns a rate for each epoch of the task, or of an extra phase of `epochs`."""
        epochs = epochs or (self.epochs if task else self.first_epochs)
        lr = self.lr if task else self.first_lr or self.lr
        if self.schedule == "cosine":
            return [lr * (1 + math.cos(math.pi * e / epochs)) / 2 for e in range(epochs)]
        if self.schedule == "quarter-cosine":  # CODA-Prompt's, which starts an epoch late.
            angle = 0.495 * math.pi / max(epochs - 1, 1)
            return [lr * math.cos(angle * max(e - 1, 0)) for e in range(epochs)]
        milestones = self.milestones if task else self.first_milestones
        drops = np.array(milestones if self.schedule == "step" else ())
        return [
            lr * self.milestone_factor ** int((drops <= epoch).sum()) for epoch in range(epochs)
        ]

    def stretched(self, factor: float) -> dict[str, Any]:
        """Returns the options that make training `factor` times as long, in whole epochs."""
        return {
            "epochs": max(1, round(factor * self.epochs)),
            "first_epochs": max(1, round(factor * self.first_epochs)),
            "milestones": [round(factor * epoch) for epoch in self.milestones],
            "first_milestones": [round(factor * epoch) for epoch in self.first_milestones],
            "schedule": self.schedule,
        }

    def decay(self, task: int) -> float:
        return self.weight_decay if task else self.first_weight_decay
