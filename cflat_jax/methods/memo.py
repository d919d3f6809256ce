"""MEMO (Zhou et al., ICLR 2023): one shared trunk, and a new last stage for each task."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.branches import Branching, Section, State
from cflat_jax.methods.core.memory import MemoryOptions
from cflat_jax.models.backbones import Variables
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.training.trainer import Trainer


class MemoOptions(MemoryOptions):
    train_trunk: bool | None = None
    """Keep training the shared layers after the first task. Default: on for a ResNet, and off for a
    ViT."""
    weight_alignment: bool = False
    """Scale the new classes' weights to the norm of the old ones, as the C-Flat code does. Default:
    on for der, and off for memo."""
    random_branch: bool = False
    """Start a ViT's first branch from random weights, as PILOT does, rather than from its
    pretrained last block."""


def _redrawn(block: dict[str, Any], key: jax.Array) -> dict[str, Any]:
    """Returns a transformer block as PyTorch initialises it."""

    def draw(path: tuple[Any, ...], leaf: jax.Array, key: jax.Array) -> jax.Array:
        layer = block[path[0].key]
        if isinstance(layer, dict) and "kernel" in layer:
            bound = len(layer["kernel"]) ** -0.5
            return jax.random.uniform(key, leaf.shape, leaf.dtype, -bound, bound)
        return jnp.full_like(leaf, path[-1].key != "bias")

    return jax.tree.map_with_path(draw, block, optax.tree.split_key_like(key, block))


class Memo(Branching):
    options_type = MemoOptions

    def check(self) -> None:
        if not isinstance(self.backbone, ResNet | ViT):
            raise ExperimentError("memo has to cut its backbone in two. Choose a ResNet or a ViT.")

    def init(self, variables: Variables, key: jax.Array) -> State:
        backbone = self.backbone
        state = super().init(variables, key)
        assert isinstance(backbone, ResNet | ViT)

        def part(is_branch: bool) -> Section:
            trees = Section.of(variables)
            return Section(
                *({k: v for k, v in t.items() if backbone.in_branch(k) == is_branch} for t in trees)
            )

        trunk = part(is_branch=False)
        branch = part(is_branch=True)
        if self.options.random_branch and isinstance(backbone, ViT):
            name = f"blocks_{backbone.depth - 1}"
            branch.params[name] = _redrawn(branch.params[name], key)
        return state._replace(network=state.network._replace(trunk=trunk, branches=(branch,)))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        trains_trunk = trainer.task.number == 0 or self._keeps_training_trunk
        objective = dataclasses.replace(self.objective, part="branch", trains_trunk=trains_trunk)
        indices = state.memory.with_new_images(trainer)
        network = self.extended(state.network, trainer, indices, key, objective)
        return self.ended(state, network, trainer, self.options.weight_alignment)

    @property
    def keeps_branches(self) -> bool:
        """A trunk that goes on training changes what even the old branches give."""
        return not self._keeps_training_trunk

    @property
    def _keeps_training_trunk(self) -> bool:
        asked = self.options.train_trunk
        return not isinstance(self.backbone, ViT) if asked is None else asked
