"""What the methods share that keep a ViT frozen, and train what they pass into it."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.base import UNTOUCHED, State
from cflat_jax.methods.core.objectives import WithObjective
from cflat_jax.models.backbones import features_of
from cflat_jax.models.vit import ViT


@dataclasses.dataclass(frozen=True)
class ViTMethod(WithObjective[State]):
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
