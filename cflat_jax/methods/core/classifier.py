"""A backbone under a linear head, all of it trained."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.methods.core.losses import cross_entropy
from cflat_jax.methods.core.prototypes import HeadOptions, imprinted
from cflat_jax.models.backbones import Backbone, Variables, train_features
from cflat_jax.models.heads import LinearHead
from cflat_jax.options import NonNegative, Options
from cflat_jax.training.trainer import Trainer

T = TypeVar("T")


class TuningOptions(HeadOptions):
    backbone_lr_scale: NonNegative = 1.0
    freeze_statistics: bool = False
    """Train the backbone in inference mode, with BatchNorm's statistics as they are. Those of a few
    classes would undo its pretraining. Default: under --defaults gentle, for pretrained weights."""

    @property
    def rate_scales(self) -> "Weights":
        return Weights._make((self.backbone_lr_scale, 1.0))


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

    def objective(self, kind: Callable[..., T], *more: Any) -> T:
        """Makes an objective from the backbone, whether that is in training mode, and `more`."""
        return kind(self.backbone, not self.options.freeze_statistics, *more)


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

    def with_head(self, head: LinearHead) -> Self:
        return self._replace(params=self.params._replace(head=head))


@functools.partial(jax.jit, static_argnames="backbone")
def infer(backbone: Backbone, network: Network, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns features and logits in inference mode."""
    variables = {"params": network.params.backbone, "batch_stats": network.stats}
    features: Any = backbone.apply(variables, images)
    return features, network.params.head.logits(features)


def started(
    backbone: Backbone,
    network: Network,
    trainer: Trainer,
    indices: np.ndarray,
    options: TuningOptions,
    known: int,
) -> Weights:
    """Returns its weights, with the classes from `known` on as --head-init has them start."""
    if options.head_init == "random":
        return network.params
    new = indices[trainer.labels[indices] >= known]
    head = network.params.head
    head = imprinted(head, trainer, lambda b: infer(backbone, network, b.images)[0], new)
    return network.params._replace(head=head)


@dataclasses.dataclass(frozen=True)
class ClassifierObjective:
    """Runs the network in training mode. A subclass says what loss its logits incur."""

    backbone: Backbone
    train: bool = True
    """Otherwise it runs in inference mode."""

    def prepare(self, frozen: Any, batch: Batch, task: Task) -> Any:
        """`frozen` is the network as the previous task left it, unless `fit` is given another."""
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

    def new_rows(self, head: LinearHead, task: Task, key: jax.Array) -> LinearHead:
        return head.grow(key, task.start, task.stop)

    def fit(
        self,
        network: Network,
        trainer: Trainer,
        indices: np.ndarray,
        key: jax.Array,
        options: TuningOptions,
        *,
        frozen: Any = None,
        known: int | None = None,
        **phase: Any,
    ) -> Network:
        """Adds the classes from `known`, by default the task's, to the head, and trains.

        `phase` is for `Trainer.fit`.
        """
        added = trainer.task if known is None else trainer.task._replace(start=known)
        head_key, fit_key = jax.random.split(key)
        head = self.new_rows(network.params.head, added, head_key)
        params = started(
            self.backbone, network.with_head(head), trainer, indices, options, added.start
        )
        frozen = network if frozen is None else frozen
        phase["rate_scales"] = options.rate_scales
        return Network(*trainer.fit(self, params, network.stats, frozen, indices, fit_key, **phase))


class NewClassesObjective(ClassifierObjective):
    def logit_loss(self, logits: jax.Array, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        # As in PILOT, old logits are left out: their rows receive only weight decay.
        return cross_entropy(logits, batch, task.start, task.stop)


class SeenClassesObjective(ClassifierObjective):
    def logit_loss(self, logits: jax.Array, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        return cross_entropy(logits, batch, 0, task.stop)


class OneNetwork(Tuning):
    """A method that predicts with one `Network`."""

    def network(self, state: Any) -> Network:
        return state.network

    def predict(self, state: Any, batch: Batch, task: Task) -> Scores:
        return Scores(infer(self.backbone, self.network(state), batch.images)[1])

    def represent(self, state: Any, batch: Batch) -> jax.Array:
        return infer(self.backbone, self.network(state), batch.images)[0]

    def model_parameters(self, state: Any) -> Any:
        return self.network(state).params
