"""A backbone under a linear head, all of it trained."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.base import Method
from cflat_jax.methods.prototypes import HeadOptions, imprinted
from cflat_jax.models.backbones import Backbone, Variables, train_features
from cflat_jax.models.heads import LinearHead
from cflat_jax.options import NonNegative, Options
from cflat_jax.training.trainer import Trainer


class TuningOptions(HeadOptions):
    backbone_lr_scale: NonNegative = 1.0
    freeze_statistics: bool = False
    """Train the backbone in inference mode, with BatchNorm's statistics as they are. Those of a few
    classes would undo its pretraining. Default: under --defaults gentle, for pretrained weights."""


class Tuning(Method):
    """A method that trains the backbone itself."""

    options_type: ClassVar[type[Options]] = TuningOptions
    # Adam, since no rate of SGD's suits both DINOv2 and a ResNet.
    gentle_recipe: ClassVar = {
        "head_init": "means",
        "freeze_statistics": True,
        "base_optimizer": "adam",
        "lr": 1e-3,
        "backbone_lr_scale": 0.01,
        "schedule": "cosine",
        "weight_decay": 0,
        "epochs": 5,
    }


class Weights(NamedTuple):
    backbone: Any
    head: LinearHead


class Network(NamedTuple):
    params: Weights
    stats: Any
    """BatchNorm's running statistics."""

    @classmethod
    def of(cls, method: Method, variables: Variables) -> Self:
        head = LinearHead.zeros(method.num_classes, method.backbone.feature_size)
        return cls(Weights(variables["params"], head), variables.get("batch_stats", {}))


@functools.partial(jax.jit, static_argnames="backbone")
def infer(backbone: Backbone, network: Network, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Features and logits in inference mode."""
    variables = {"params": network.params.backbone, "batch_stats": network.stats}
    features: Any = backbone.apply(variables, images)
    return features, network.params.head.logits(features)


@dataclasses.dataclass(frozen=True)
class ClassifierObjective:
    """Runs the network in training mode. A subclass says what loss its logits incur."""

    backbone: Backbone
    train: bool = True
    """Otherwise it runs in inference mode."""

    def prepare(self, frozen: Network, batch: Batch, task: Task) -> Any:
        """`frozen` is the network as the previous task left it."""
        return None

    def logit_loss(self, logits: jax.Array, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        raise NotImplementedError

    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        features, stats = train_features(
            self.backbone, params.backbone, stats, batch.images, batch.valid, key, train=self.train
        )
        return self.logit_loss(params.head.logits(features), prepared, batch, task), stats

    def fit(
        self,
        network: Network,
        trainer: Trainer,
        indices: np.ndarray,
        key: jax.Array,
        options: TuningOptions,
    ) -> Network:
        """Adds the task's classes to the head, and trains."""
        head_key, fit_key = jax.random.split(key)
        head = network.params.head.grow(head_key, trainer.task.start, trainer.task.stop)
        if options.head_init == "means":
            new = indices[trainer.labels[indices] >= trainer.task.start]
            head = imprinted(
                head, trainer, lambda b: infer(self.backbone, network, b.images)[0], new
            )
        params, scales = (
            network.params._replace(head=head),
            Weights._make((options.backbone_lr_scale, 1.0)),
        )
        return Network(
            *trainer.fit(self, params, network.stats, network, indices, fit_key, rate_scales=scales)
        )
