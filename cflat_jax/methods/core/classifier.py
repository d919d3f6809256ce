"""A backbone under a linear head, all of it trained."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Method, Scores
from cflat_jax.methods.core.losses import cross_entropy
from cflat_jax.methods.core.objectives import OutputObjective, Outputs, WithObjective
from cflat_jax.methods.core.prototypes import HeadOptions, imprinted
from cflat_jax.models.backbones import Backbone, Variables, train_features
from cflat_jax.models.heads import LinearHead
from cflat_jax.options import NonNegative, Options
from cflat_jax.training.trainer import Trainer


class TuningOptions(HeadOptions):
    """The options of a method that trains the backbone."""

    backbone_lr_scale: NonNegative = 1.0
    """The backbone's learning rate, as a multiple of --lr. Default: 1, but 0.01 for slca and duct,
    and for pretrained weights under --defaults gentle."""
    freeze_statistics: bool = False
    """Train the backbone in inference mode, so that BatchNorm's statistics stay as they are.
    Default: on for pretrained weights under --defaults gentle."""

    @property
    def rate_scales(self) -> "Weights":
        return Weights._make((self.backbone_lr_scale, 1.0))


class Tuning(WithObjective):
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
    """What a `Network` trains: the backbone's parameters, and the head."""

    backbone: Any
    head: LinearHead


class Network(NamedTuple):
    """The arrays of a backbone and its linear head."""

    params: Weights
    stats: Any
    """BatchNorm's running statistics."""

    @classmethod
    def of(cls, method: Method, variables: Variables) -> Self:
        """Returns the backbone's first weights under a head of zeros."""
        head = LinearHead.zeros(method.num_classes, method.backbone.feature_size)
        return cls(Weights(variables["params"], head), variables.get("batch_stats", {}))

    def with_head(self, head: LinearHead) -> Self:
        return self._replace(params=self.params._replace(head=head))


@functools.partial(jax.jit, static_argnames="backbone")
def infer(backbone: Backbone, network: Network, images: jax.Array) -> Outputs:
    """Returns features and logits in inference mode."""
    variables = {"params": network.params.backbone, "batch_stats": network.stats}
    features: Any = backbone.apply(variables, images)
    return Outputs(features, network.params.head.logits(features))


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
    head = imprinted(head, trainer, lambda b: infer(backbone, network, b.images).features, new)
    return network.params._replace(head=head)


@dataclasses.dataclass(frozen=True)
class ClassifierObjective(OutputObjective):
    """Runs a `Network` in training mode. Its loss is cross-entropy among the task's own classes,
    unless a subclass overrides `output_loss`.

    Attributes:
        backbone: The method's backbone.
        options: The method's options.
    """

    backbone: Backbone
    options: Any

    def prepare(self, frozen: Any, batch: Batch, task: Task) -> Any:
        """Returns what the loss needs of `frozen`, the network that the previous task left."""
        return None

    def loss(
        self, params: Weights, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        outputs, stats = self.outputs(params, stats, batch, key)
        return self.output_loss(outputs, prepared, batch, task), stats

    def outputs(
        self, params: Weights, stats: Any, batch: Batch, key: jax.Array
    ) -> tuple[Outputs, Any]:
        """Runs the network on a batch. It returns BatchNorm's new statistics too."""
        train = not self.options.freeze_statistics
        features, stats = train_features(
            self.backbone, params.backbone, stats, batch.images, batch.valid, key, train=train
        )
        return Outputs(features, params.head.logits(features)), stats

    def new_rows(self, head: LinearHead, task: Task, key: jax.Array) -> LinearHead:
        return head.grow(key, task.start, task.stop)

    def fit(
        self,
        network: Network,
        trainer: Trainer,
        indices: np.ndarray,
        key: jax.Array,
        *,
        frozen: Any = None,
        known: int | None = None,
        **phase: Any,
    ) -> Network:
        """Adds the classes from `known`, by default the task's, to the head, and trains.

        `frozen` takes the place of `network` in `prepare`, and `phase` is for `Trainer.fit`.
        """
        added = trainer.task if known is None else trainer.task._replace(start=known)
        head_key, fit_key = jax.random.split(key)
        head = self.new_rows(network.params.head, added, head_key)
        params = started(
            self.backbone, network.with_head(head), trainer, indices, self.options, added.start
        )
        frozen = network if frozen is None else frozen
        phase["rate_scales"] = self.options.rate_scales
        return Network(*trainer.fit(self, params, network.stats, frozen, indices, fit_key, **phase))


class NewClassesObjective(ClassifierObjective):
    """Cross-entropy among the task's own classes, as in fine-tuning.

    As in PILOT, old logits are left out, so their rows receive only weight decay.
    """


class SeenClassesObjective(ClassifierObjective):
    """Cross-entropy among all the classes so far, as in replay."""

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        return cross_entropy(outputs.logits, batch, 0, task.stop)


class OneNetwork(Tuning):
    """A method that predicts with one `Network`."""

    objective: ClassifierObjective

    def network(self, state: Any) -> Network:
        return state.network

    def predict(self, state: Any, batch: Batch, task: Task) -> Scores:
        return Scores(infer(self.backbone, self.network(state), batch.images).logits)

    def represent(self, state: Any, batch: Batch) -> jax.Array:
        return infer(self.backbone, self.network(state), batch.images).features

    def model_parameters(self, state: Any) -> object:
        return self.network(state).params
