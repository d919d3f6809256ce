"""What RanPAC and EASE share: new adapters on a frozen ViT, trained under a throw-away head."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.objectives import OutputObjective, Outputs
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import CosineHead
from cflat_jax.models.vit import ViT
from cflat_jax.options import Index, Options
from cflat_jax.training.step import Objective
from cflat_jax.training.trainer import Trainer


class AdapterOptions(Options):
    adapter_size: Index = 64
    """The width of the adapters' bottleneck. With 0, or on a backbone that is not a ViT, ranpac has
    no adapters and trains nothing."""


_Prepared: TypeAlias = tuple[Variables, Any]


@dataclasses.dataclass(frozen=True)
class AdapterObjective(OutputObjective):
    """Cross-entropy among the task's classes, for adapters and a cosine head on a frozen ViT."""

    vit: ViT
    options: Options | None = None

    def prepare(self, frozen: Variables, batch: Batch, task: Task) -> _Prepared:
        """Returns the ViT's variables, and what its first block makes of the batch."""
        return frozen, self.vit.apply(frozen, batch.images, method="first_block")

    def features(self, adapters: Adapters, prepared: _Prepared, key: jax.Array | None) -> jax.Array:
        variables, (attended, tokens) = prepared
        tokens += adapters.output(0, attended, key)
        encoded: Any = self.vit.apply(
            variables, tokens, 1, keep=1, adapters=adapters, dropout_key=key, method="encode"
        )
        return encoded[:, 0]

    def loss(
        self,
        params: tuple[Adapters, CosineHead],
        stats: None,
        prepared: _Prepared,
        batch: Batch,
        task: Task,
        key: jax.Array,
    ) -> tuple[jax.Array, None]:
        adapters, head = params
        features = self.features(adapters, prepared, key)
        outputs = Outputs(features, head.logits(features))
        return self.output_loss(outputs, prepared, batch, task), None


@functools.partial(jax.jit, static_argnames="vit")
def adapted_features(
    vit: ViT, variables: Variables, adapters: Adapters, images: jax.Array
) -> jax.Array:
    """Returns the ViT's features with these adapters, in inference mode."""
    prepared = variables, vit.apply(variables, images, method="first_block")
    return AdapterObjective(vit).features(adapters, prepared, None)


def tune_adapters(
    vit: ViT,
    variables: Variables,
    size: int,
    num_classes: int,
    trainer: Trainer,
    key: jax.Array,
    objective: Objective | None = None,
) -> Adapters:
    """Trains new adapters of width `size` on the trainer's task, and returns them.

    `objective` takes the place of an `AdapterObjective`.
    """
    objective = objective or AdapterObjective(vit)
    adapter_key, head_key, fit_key = jax.random.split(key, 3)
    adapters = Adapters.draw(adapter_key, vit.depth, vit.width, size)
    head = CosineHead.zeros(num_classes, vit.width).grow(
        head_key, trainer.task.start, trainer.task.stop
    )
    (adapters, _), _ = trainer.fit(
        objective, (adapters, head), None, variables, trainer.new_indices, fit_key
    )
    return adapters
