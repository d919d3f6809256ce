"""What the prompt methods share: a frozen ViT whose own features pick prompts from a pool."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.abilities import LearnsOnline, Online, ReadsItsBatch
from cflat_jax.methods.core.base import Scores, afresh
from cflat_jax.methods.core.frozen_vit import ViTMethod
from cflat_jax.methods.core.losses import batch_mean
from cflat_jax.methods.core.objectives import OutputObjective, Outputs
from cflat_jax.methods.core.prototypes import HeadOptions, imprinted
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import LinearHead, cosines
from cflat_jax.models.vit import ViT
from cflat_jax.options import Count, NonNegative
from cflat_jax.training.trainer import Trainer

RECIPE = {
    "base_optimizer": "adam",
    "weight_decay": 0,
    "schedule": "constant",
    "epochs": 5,
    "rho": 0.02,
}


class PoolOptions(HeadOptions):
    pool_size: Count = 10
    """The number of prompts in the pool. Default: 10, or 100 for coda-prompt."""
    prompt_length: Count = 5
    """The number of tokens in a prompt. Default: 5, or 8 for coda-prompt."""


class PromptOptions(PoolOptions):
    """The options of a method that picks prompts from a pool."""

    prompt_scale: NonNegative = 1.0
    """A factor on the prompts' first values, which lie within ±1, and on their learning rate."""
    key_weight: NonNegative = 0.1
    """The weight of the term that pulls the chosen keys towards their queries."""
    prompt_choice: Literal["image", "batch"] = "image"
    """Whether each test image picks its own prompts, or its batch votes as in PILOT. Test batches
    are sorted by class, so the vote leaks the task. The size of the vote is --eval-batch-size,
    which then defaults to --batch-size."""


class Pool(NamedTuple):
    """What a prompt method trains."""

    prompts: Any
    keys: jax.Array
    head: LinearHead


class State(NamedTuple):
    backbone: Variables
    weights: Pool


def choose(similarity: jax.Array, count: int, voters: jax.Array | None) -> jax.Array:
    """Returns (B, count) indices: each image's best keys, or the most voted for by the valid
    `voters`.

    Ties go to the lower index.
    """
    best = jax.lax.top_k(similarity, count)[1]
    if voters is None:
        return best
    votes = jnp.sum(jax.nn.one_hot(best, similarity.shape[1]), (0, 1), where=voters[:, None, None])
    return jnp.broadcast_to(jax.lax.top_k(votes, count)[1], best.shape)


def queried(vit: ViT, variables: Variables, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the images' tokens, and their queries: the features without any prompt."""
    tokens: Any = vit.apply(variables, images, method="embed")
    encoded: Any = vit.apply(variables, tokens, keep=1, method="encode")
    return tokens, encoded[:, 0]


def uniform(key: jax.Array, *shape: int) -> jax.Array:
    return jax.random.uniform(key, shape, jnp.float32, -1, 1)


@dataclasses.dataclass(frozen=True)
class PromptObjective(OutputObjective):
    """Only the method knows how its prompts enter the ViT, so it runs the network."""

    method: "Prompting"
    options: PromptOptions

    def prepare(self, frozen: Variables, batch: Batch, task: Task) -> Any:
        return self.method.prepare(frozen, batch, task)

    def loss(
        self, params: Pool, stats: None, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, None]:
        return self.method.loss(params, stats, prepared, batch, task, key)


@dataclasses.dataclass(frozen=True)
class Prompting(ViTMethod[State], LearnsOnline, ReadsItsBatch):
    """A method that trains a pool of prompts, of which each image picks some by their keys."""

    objective_type = PromptObjective
    needs_rivals = True
    learns_later = "new classes"
    learns_online: ClassVar[Online] = "with tasks"
    fixed_options = ("prompt_length",)
    unbatched_options: ClassVar = {"prompt_choice": "image"}
    gentle_recipe: ClassVar = {"head_init": "means", "prompt_scale": 0.1}

    @property
    def objective(self) -> PromptObjective:
        return type(self).objective_type(self._static, self.options)

    def room_for(self, tasks: int, options: Mapping[str, Any]) -> dict[str, Any]:
        if options["pool_size"] < self.options.pool_size:
            raise ExperimentError(
                f"The run has --pool-size {self.options.pool_size}, which can only grow."
            )
        return {}

    @abc.abstractmethod
    def draw_prompts(self, key: jax.Array) -> Any:
        """Returns the first values of `Pool.prompts`."""

    @abc.abstractmethod
    def pick(self, similarity: jax.Array, voters: jax.Array | None, task: Task | None) -> jax.Array:
        """Returns (B, n) indices into the pool. `task` is None at test time."""

    @abc.abstractmethod
    def features(
        self, variables: Variables, tokens: jax.Array, prompts: Any, picked: jax.Array
    ) -> jax.Array:
        """Returns the ViT's features with the picked prompts."""

    def init(self, variables: Variables, key: jax.Array) -> State:
        prompt_key, keys_key, head_key = jax.random.split(key, 3)
        head = LinearHead.zeros(self.num_classes, self.backbone.width)
        head = head._replace(
            weight=0.02 * jax.random.normal(head_key, head.weight.shape, jnp.float32)
        )
        keys = uniform(keys_key, self.options.pool_size, self.backbone.width)
        prompts = optax.tree.scale(self.options.prompt_scale, self.draw_prompts(prompt_key))
        return State(variables, Pool(prompts, keys, head))

    def prepare(self, frozen: Variables, batch: Batch, task: Task) -> Any:
        """Returns the ViT's variables, the batch's tokens, and its queries."""
        return frozen, *queried(self.backbone, frozen, batch.images)

    def loss(
        self, params: Pool, stats: None, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, None]:
        """Returns the objective's `output_loss`, with the term that pulls the keys."""
        variables, tokens, query = prepared
        similarity = cosines(query, params.keys)
        picked = self.pick(similarity, batch.valid, task)
        features = self.features(variables, tokens, params.prompts, picked)
        match = jnp.take_along_axis(similarity, picked, 1).sum(1)
        outputs = Outputs(features, params.head.logits(features))
        pull = self.options.key_weight * batch_mean(match, batch)
        return self.objective.output_loss(outputs, prepared, batch, task) - pull, None

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        weights = state.weights
        indices = trainer.new_indices
        if self.options.head_init == "means":
            features = functools.partial(self.represent, state)
            weights = weights._replace(head=imprinted(weights.head, trainer, features, indices))
        scales = Pool._make((self.options.prompt_scale, 1.0, 1.0))
        weights, _ = trainer.fit(
            self.objective, weights, None, state.backbone, indices, key, rate_scales=scales
        )
        return state._replace(weights=weights)

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        features, choices = self._static._prompted(state, batch, self.untouched(state, batch))
        return Scores(state.weights.head.logits(features), choices=choices)

    def represent(self, state: State, batch: Batch) -> jax.Array:
        return self._static._prompted(state, batch, self.untouched(state, batch))[0]

    @property
    def _static(self) -> Self:
        """This method as a static argument, which any split into tasks compiles alike."""
        return dataclasses.replace(self, tasks=(), once=afresh)

    @functools.partial(jax.jit, static_argnums=0)
    def _prompted(self, state: State, batch: Batch, query: jax.Array) -> tuple[Any, jax.Array]:
        """Returns test images' features, and whether each uses each prompt."""
        voters = batch.valid if self.options.prompt_choice == "batch" else None
        picked = self.pick(cosines(query, state.weights.keys), voters, None)
        tokens: Any = self.backbone.apply(state.backbone, batch.images, method="embed")
        features = self.features(state.backbone, tokens, state.weights.prompts, picked)
        return features, (picked[..., None] == jnp.arange(self.options.pool_size)).any(1)
