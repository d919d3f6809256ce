"""DualPrompt (Wang et al., ECCV 2022): one general prefix, and an expert prefix for each task.

PILOT mixes up the experts' keys and values across a batch. Here every image gets both.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from cflat_jax.data.stream import Task
from cflat_jax.methods.core.prompting import (
    RECIPE,
    Prompting,
    PromptOptions,
    State,
    choose,
    uniform,
)
from cflat_jax.models.backbones import Variables
from cflat_jax.training.trainer import Trainer

_GENERAL_BLOCKS = (0, 1)
_EXPERT_BLOCKS = (2, 3, 4)


class Prompts(NamedTuple):
    general: jax.Array
    """(blocks, 2, length, heads, head size), with keys and values on the second axis."""
    experts: jax.Array
    """The same, after an axis for the pool."""


class DualPrompt(Prompting):
    options_type = PromptOptions
    recipe: ClassVar = RECIPE | {"lr": 0.001, "batch_size": 24}
    least_depth = _EXPERT_BLOCKS[-1] + 1

    def room_for(self, tasks: int, options: Mapping[str, Any]) -> dict[str, Any]:
        """Makes room for an expert for each task."""
        return super().room_for(tasks, options) | {"pool_size": max(tasks, options["pool_size"])}

    def draw_prompts(self, key: jax.Array) -> Prompts:
        general_key, expert_key = jax.random.split(key)
        vit = self.backbone
        prefix = 2, self.options.prompt_length, vit.heads, vit.width // vit.heads
        return Prompts(
            uniform(general_key, len(_GENERAL_BLOCKS), *prefix),
            uniform(expert_key, self.options.pool_size, len(_EXPERT_BLOCKS), *prefix),
        )

    def pick(self, similarity: jax.Array, voters: jax.Array | None, task: Task | None) -> jax.Array:
        best = choose(similarity, 1, voters)
        # A task trains its own expert, for as long as the pool has one for it.
        return (
            best
            if task is None
            else jnp.where(task.number < self.options.pool_size, task.number, best)
        )

    def features(
        self, variables: Variables, tokens: jax.Array, prompts: Prompts, picked: jax.Array
    ) -> jax.Array:
        general = jnp.broadcast_to(prompts.general, (tokens.shape[0], *prompts.general.shape))
        layers = jnp.unstack(jnp.concatenate([general, prompts.experts[picked[:, 0]]], 1), axis=1)
        prefixes = dict(zip(_GENERAL_BLOCKS + _EXPERT_BLOCKS, layers, strict=True))
        encoded: Any = self.backbone.apply(
            variables, tokens, keep=1, prefixes=prefixes, method="encode"
        )
        return encoded[:, 0]

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        number = trainer.task.number
        general, experts = state.weights.prompts
        if 0 < number < self.options.pool_size:  # Its key is not copied.
            prompts = Prompts(general, experts.at[number].set(experts[number - 1]))
            state = state._replace(weights=state.weights._replace(prompts=prompts))
        return super().learn(state, trainer, key)
