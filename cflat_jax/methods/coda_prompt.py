"""CODA-Prompt (Smith et al., CVPR 2023): each image's prefixes are a weighted sum of components.

Each task trains components of its own. As in today's references, there is no orthogonality penalty.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.base import Scores
from cflat_jax.methods.core.frozen_vit import ViTMethod
from cflat_jax.methods.core.objectives import OutputObjective, Outputs
from cflat_jax.methods.core.prompting import RECIPE, PoolOptions, queried
from cflat_jax.methods.core.prototypes import imprinted
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import LinearHead, normalise
from cflat_jax.models.vit import ViT
from cflat_jax.training.trainer import Trainer

_BLOCKS = 5


class Components(NamedTuple):
    """Each array begins (components, blocks). A component of zeros adds nothing."""

    prompts: jax.Array
    """Then (length, width): the first half of the tokens are keys, and the rest values."""
    keys: jax.Array
    masks: jax.Array

    def mixed(self, query: jax.Array) -> jax.Array:
        """Returns prefixes (B, blocks, length, width). The weights are cos(query ⊙ mask, key)."""
        dots = jnp.einsum("bw,mlw->bml", query, self.masks * normalise(self.keys))
        squares = jnp.einsum("bw,mlw->bml", query**2, self.masks**2)
        weights = dots * jax.lax.rsqrt(jnp.maximum(squares, 1e-24))
        return jnp.einsum("bml,mltw->bltw", weights, self.prompts)


class State(NamedTuple):
    backbone: Variables
    components: Components
    head: LinearHead


def orthonormal(earlier: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Returns Gram–Schmidt of `drawn`'s rows after `earlier`'s, for as long as there is room."""
    rows = np.concatenate([earlier, drawn]).reshape(len(earlier) + len(drawn), -1).astype(float)
    basis, triangle = np.linalg.qr(rows.T)
    rows[: len(triangle)] = (basis * np.where(np.diag(triangle) < 0, -1, 1)).T
    rows = rows[len(earlier) :]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).reshape(drawn.shape)


def _features(vit: ViT, variables: Variables, tokens: jax.Array, prompts: jax.Array) -> jax.Array:
    prefixes = prompts.reshape(prompts.shape[0], _BLOCKS, 2, -1, vit.heads, vit.width // vit.heads)
    by_block = dict(enumerate(jnp.unstack(prefixes, axis=1)))
    encoded: Any = vit.apply(variables, tokens, keep=1, prefixes=by_block, method="encode")
    return encoded[:, 0]


@functools.partial(jax.jit, static_argnames="vit")
def _prompted(vit: ViT, state: State, images: jax.Array, query: jax.Array) -> jax.Array:
    tokens: Any = vit.apply(state.backbone, images, method="embed")
    return _features(vit, state.backbone, tokens, state.components.mixed(query))


@dataclasses.dataclass(frozen=True)
class CodaObjective(OutputObjective):
    vit: ViT
    options: PoolOptions

    def prepare(self, frozen: tuple[Variables, Components], batch: Batch, task: Task) -> Any:
        variables, old = frozen
        tokens, query = queried(self.vit, variables, batch.images)
        return variables, tokens, query, old.mixed(query)

    def loss(
        self,
        params: tuple[Components, LinearHead],
        stats: None,
        prepared: Any,
        batch: Batch,
        task: Task,
        key: jax.Array,
    ) -> tuple[jax.Array, None]:
        new, head = params
        variables, tokens, query, old_share = prepared
        features = _features(self.vit, variables, tokens, old_share + new.mixed(query))
        outputs = Outputs(features, head.logits(features))
        return self.output_loss(outputs, prepared, batch, task), None


class CodaPrompt(ViTMethod[State]):
    options_type = PoolOptions
    objective_type = CodaObjective
    recipe: ClassVar = RECIPE | {
        "epochs": 20,
        "lr": 0.001,
        "schedule": "quarter-cosine",
        "pool_size": 100,
        "prompt_length": 8,
    }
    gentle_recipe: ClassVar = {"head_init": "means", "epochs": 5}
    least_depth = _BLOCKS
    needs_rivals = True
    learns_later = "new classes"
    learns_online = "with tasks"
    fixed_options = ("pool_size", "prompt_length")

    @property
    def _per_task(self) -> int:
        return self.options.pool_size // len(self.tasks)

    def check(self) -> None:
        super().check()
        if not self._per_task:
            raise ExperimentError(
                f"--pool-size must be {len(self.tasks)} at least, one for a task."
            )
        if self.options.prompt_length % 2:
            raise ExperimentError("--prompt-length must be even: half are keys, and half values.")

    def room_for(self, tasks: int, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"pool_size": tasks * self._per_task}

    def init(self, variables: Variables, key: jax.Array) -> State:
        width = self.backbone.width
        leading = (self._per_task * len(self.tasks), _BLOCKS)
        shapes = (self.options.prompt_length, width), (width,), (width,)
        components = Components(*(jnp.zeros(leading + shape, jnp.float32) for shape in shapes))
        return State(variables, components, LinearHead.uniform(key, self.num_classes, width))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        first = trainer.task.number * self._per_task
        indices = trainer.new_indices
        draw_key, fit_key = jax.random.split(key)
        rng = np.random.default_rng(int(jax.random.bits(draw_key)))

        def draw(all_of_them: jax.Array) -> jax.Array:
            blocks = np.swapaxes(np.asarray(all_of_them)[:first], 0, 1)
            size = self._per_task, *blocks.shape[2:]
            drawn = [orthonormal(earlier, rng.normal(size=size)) for earlier in blocks]
            return jnp.asarray(np.stack(drawn, 1), jnp.float32)

        def with_own(new: Components, head: LinearHead) -> State:
            of_task = slice(first, first + self._per_task)
            components = jax.tree.map(lambda a, b: a.at[of_task].set(b), state.components, new)
            return State(state.backbone, components, head)

        new = jax.tree.map(draw, state.components)
        head = state.head
        if self.options.head_init == "means":
            features = functools.partial(self.represent, with_own(new, head))
            head = imprinted(head, trainer, features, indices)
        frozen = (state.backbone, state.components)
        (new, head), _ = trainer.fit(self.objective, (new, head), None, frozen, indices, fit_key)
        return with_own(new, head)

    def represent(self, state: State, batch: Batch) -> jax.Array:
        return _prompted(self.backbone, state, batch.images, self.untouched(state, batch))

    def predict(self, state: State, batch: Batch, task: Task) -> Scores:
        return Scores(state.head.logits(self.represent(state, batch)))
