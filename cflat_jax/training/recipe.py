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
    """Which training defaults a pretrained backbone gets. gentle changes the backbone slowly, which
    suits short runs. published takes each method's settings from its paper."""
    epochs: Count
    """The number of epochs in each task. Default: 30, or 5 for the digits. Pretrained backbones and
    some methods have their own."""
    first_epochs: Count
    """The number of epochs in the first task. Default: as in the others."""
    batch_size: Count
    """The number of images in a step, over all devices. Default: 128, or 64 and 32 if the first
    task has fewer than 4,096 and 2,048 images. Pretrained backbones and some methods have their
    own."""
    accumulate: Count = 1
    """Take each gradient in this many parts of the batch, one after another, to save memory.
    BatchNorm then sees one part at a time."""
    shards: Count = 1
    """Split the batch into this many parts, and perturb each along its own gradient. This is known
    as m-sharpness."""
    base_optimizer: BaseOptimizer = "sgd"
    """The optimizer that turns the corrected gradient into an update. Default: sgd, but adam for
    prompts, for a ViT with random weights, and under --defaults gentle."""
    lr: Positive
    """The learning rate at the start of each task. Default: 0.1, or 0.05 for batches under 128, or
    0.001 for Adam. Pretrained backbones and some methods have their own."""
    first_lr: Positive | None = None
    """The learning rate in the first task. Default: as in the others."""
    momentum: Decay = 0.9
    """SGD's momentum, or Adam's first decay rate."""
    weight_decay: NonNegative
    """The weight decay of every trained parameter. It is added to the corrected gradient, except in
    adamw. Default: 0.0002, or 0.01 for adamw. Pretrained backbones and some methods have their
    own."""
    first_weight_decay: NonNegative
    """The weight decay in the first task. Default: 0.0005, or the value that you give as
    --weight-decay."""
    schedule: Literal["cosine", "step", "constant", "quarter-cosine"]
    """How the learning rate falls from epoch to epoch. Default: cosine, or step if milestones are
    given. Pretrained backbones and some methods have their own."""
    milestones: Milestones = ()
    """The epochs at which the step schedule lowers the learning rate, counted from 0, as in
    80,120."""
    milestone_factor: Fraction = 0.1
    """The factor by which each milestone multiplies the learning rate."""
    first_milestones: Milestones
    """The milestones in the first task. Default: as in the others."""
    plain_first_task: bool = False
    """Train the first task with the base optimizer alone, as the C-Flat paper does."""
    seed: Index = 0
    """The seed of the weights, batches and augmentation. It repeats a run on the same device and
    library versions. On a GPU, that needs XLA_FLAGS=--xla_gpu_deterministic_ops=true."""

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
