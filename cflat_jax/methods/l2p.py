"""L2P (Wang et al., CVPR 2022), with PILOT's settings: prompts are extra input tokens."""

from typing import Any, ClassVar

import jax

from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.prompting import RECIPE, Prompting, PromptOptions, choose, uniform
from cflat_jax.models.backbones import Variables
from cflat_jax.options import Count


class L2POptions(PromptOptions):
    top_k: Count = 5
    """The number of prompts that an image uses."""


class L2P(Prompting):
    options_type = L2POptions
    learns_online = "without tasks"
    recipe: ClassVar = RECIPE | {"lr": 0.001875, "batch_size": 16}
    # Each further token costs a backbone some of its accuracy, if it was trained without any.
    gentle_recipe: ClassVar = Prompting.gentle_recipe | {"prompt_length": 1}

    def check(self) -> None:
        super().check()
        if self.options.top_k > self.options.pool_size:
            raise ExperimentError(f"--top-k must not exceed --pool-size {self.options.pool_size}.")

    def draw_prompts(self, key: jax.Array) -> jax.Array:
        return uniform(key, self.options.pool_size, self.options.prompt_length, self.backbone.width)

    def pick(self, similarity: jax.Array, voters: jax.Array | None, task: Task | None) -> jax.Array:
        return choose(similarity, self.options.top_k, voters)

    def features(
        self, variables: Variables, tokens: jax.Array, prompts: jax.Array, picked: jax.Array
    ) -> jax.Array:
        chosen = prompts[picked].reshape(tokens.shape[0], -1, self.backbone.width)
        encoded: Any = self.backbone.apply(
            variables, tokens, keep=1 + chosen.shape[1], prompts=chosen, method="encode"
        )
        return encoded[:, 1:].mean(1)
