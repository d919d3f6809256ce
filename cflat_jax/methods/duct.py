"""DUCT (Zhou et al., CVPR 2025): merges each task's fine-tuned backbone into the pretrained one.

It follows the authors' repository. A ResNet's BatchNorm statistics stay the pretrained ones, since
merged variances could turn negative.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.abilities import Phases
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.classifier import Tuning
from cflat_jax.methods.core.objectives import OutputObjective, Outputs, WithObjective
from cflat_jax.methods.core.prototypes import HeadOptions
from cflat_jax.methods.core.prototypes import class_means as measured_means
from cflat_jax.models.backbones import Backbone, Variables, features_of
from cflat_jax.models.heads import CosineHead, cosines, normalise
from cflat_jax.options import Fraction, Index, NonNegative
from cflat_jax.training.trainer import Trainer


class DuctOptions(HeadOptions):
    backbone_lr_scale: NonNegative = 0.01
    """The backbone's learning rate, as a multiple of --lr. Default: 1, but 0.01 for slca and duct,
    and for pretrained weights under --defaults gentle."""
    merge_weight: NonNegative = 0.25
    """How much of each task's change to the backbone is kept."""
    merge_by_similarity: bool = False
    """Scale the merge weight by the cosine between the class means before and after tuning, as
    PILOT does."""
    retrain_epochs: Index = 5
    """The number of epochs for the head alone, on the merged backbone."""
    transport_weight: Fraction = 0.25
    """How far old classes' weights move to those transported from the new classes."""
    rescale_transport: bool = False
    """Transport a weighted mean of the new weights. The authors' code transports that divided by
    the number of classes."""


class State(NamedTuple):
    pretrained: Variables
    merged: Variables
    head: CosineHead
    class_means: jax.Array
    """Under the pretrained backbone."""


@dataclasses.dataclass(frozen=True)
class DuctObjective(OutputObjective):
    """Trains the head, and the backbone too unless it is `head_only`."""

    backbone: Backbone
    options: DuctOptions
    head_only: bool = False

    def prepare(self, frozen: Variables, batch: Batch, task: Task) -> Any:
        return features_of(self.backbone, frozen, batch.images) if self.head_only else frozen

    def loss(
        self,
        params: tuple[object, CosineHead],
        stats: None,
        prepared: Any,
        batch: Batch,
        task: Task,
        key: jax.Array,
    ) -> tuple[jax.Array, None]:
        backbone, head = params
        features = prepared
        if not self.head_only:
            features = features_of(self.backbone, prepared | {"params": backbone}, batch.images)
        outputs = Outputs(features, head.logits(features))
        return self.output_loss(outputs, prepared, batch, task), None


def transport_plan(cost: np.ndarray, regularisation: float = 0.01) -> np.ndarray:
    """Returns entropic optimal transport between uniform marginals, by Sinkhorn's iteration.

    It runs on logarithms, because exp(−cost / 0.01) underflows for ordinary feature distances.
    """
    log_plan = -cost.astype(np.float64) / regularisation
    rows, columns = cost.shape
    for _ in range(1000):  # It often stops unconverged, so the order is that of POT's.
        log_plan -= logsumexp(log_plan, axis=0, keepdims=True) + np.log(columns)
        log_plan -= logsumexp(log_plan, axis=1, keepdims=True) + np.log(rows)
        if np.linalg.norm(np.exp(log_plan).sum(0) - 1 / columns) < 1e-9:
            break
    return np.exp(log_plan)


@jax.jit
def _merge(merged: Any, tuned: Any, pretrained: Any, share: float) -> Any:
    return optax.tree.add_scale(merged, share, optax.tree.sub(tuned, pretrained))


class Duct(WithObjective[State]):
    options_type = DuctOptions
    objective_type = DuctObjective
    objective: DuctObjective
    recipe: ClassVar = {"epochs": 15, "lr": 0.1, "weight_decay": 0.0005, "schedule": "constant"}
    wants_pretrained = needs_rivals = True
    learns_later = "new classes"
    gentle_recipe: ClassVar = Tuning.gentle_recipe

    def init(self, variables: Variables, key: jax.Array) -> State:
        head = CosineHead.zeros(self.num_classes, self.backbone.feature_size)
        return State(variables, variables, head, jnp.zeros_like(head.weight))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        task = trainer.task
        options = self.options
        indices = trainer.new_indices
        head_key, tune_key, retrain_key = jax.random.split(key, 3)
        pretrained = state.pretrained

        def means_under(variables: Variables) -> jax.Array:
            return jnp.asarray(
                measured_means(trainer, lambda b: features_of(self.backbone, variables, b.images))
            )

        means = means_under(pretrained)
        head = state.head.grow(head_key, task.start, task.stop)
        if options.head_init == "means":
            head = head._replace(
                weight=head.weight.at[task.start : task.stop].set(normalise(means))
            )
        (tuned, head), _ = trainer.fit(
            self.objective,
            (pretrained["params"], head),
            None,
            {name: tree for name, tree in pretrained.items() if name != "params"},
            indices,
            tune_key,
            rate_scales=(options.backbone_lr_scale, 1.0),
        )
        share = options.merge_weight
        if options.merge_by_similarity:
            share *= float(
                cosines(means, means_under(pretrained | {"params": tuned})).diagonal().mean()
            )
        merged = pretrained | {
            "params": _merge(state.merged["params"], tuned, pretrained["params"], share)
        }

        if options.retrain_epochs:
            objective = dataclasses.replace(self.objective, head_only=True)
            epochs = options.retrain_epochs
            (_, head), _ = trainer.fit(
                objective, (None, head), None, merged, indices, retrain_key, epochs=epochs
            )
        class_means = state.class_means.at[task.start : task.stop].set(means)
        return State(pretrained, merged, self.transport(head, class_means, task), class_means)

    def phases(self, task: Task, counts: np.ndarray) -> Phases:
        ((images, _),) = super().phases(task, counts)
        epochs = self.options.retrain_epochs
        return [(images, None), (images, epochs)] if epochs else [(images, None)]

    def transport(self, head: CosineHead, class_means: jax.Array, task: Task) -> CosineHead:
        """Moves old classes' weights towards those of the new classes that resemble them."""
        weight = np.array(head.weight)
        means = np.asarray(class_means)
        new = slice(task.start, task.stop)
        for older in self.tasks[: task.number]:
            old = slice(older.start, older.stop)
            plan = transport_plan(cdist(means[new], means[old]))
            plan *= plan.shape[1] if self.options.rescale_transport else 1
            weight[old] += self.options.transport_weight * (plan.T @ weight[new] - weight[old])
        return head._replace(weight=jnp.asarray(weight))

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        return Scores(cosines(self.represent(state, batch), state.head.weight))

    def represent(self, state: State, batch: Batch) -> jax.Array:
        return features_of(self.backbone, state.merged, batch.images)

    def for_prediction(self, state: State) -> State:
        return state._replace(pretrained={})

    def model_parameters(self, state: State) -> object:
        return state.merged["params"], state.head
