"""MEMO (Zhou et al., ICLR 2023): one shared trunk, and a new last stage for each task."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.methods.base import Once, Scores, afresh
from cflat_jax.methods.losses import cross_entropy
from cflat_jax.methods.memory import Memory, MemoryOptions, WithMemory
from cflat_jax.methods.prototypes import imprinted
from cflat_jax.models.backbones import Backbone, Variables, train_features
from cflat_jax.models.heads import LinearHead
from cflat_jax.models.own import OwnBackbone
from cflat_jax.models.vit import ViT
from cflat_jax.training.trainer import Trainer


class MemoOptions(MemoryOptions):
    train_trunk: bool | None = None
    """memo: keep training the trunk after the first task. Default: for a ResNet, not for a ViT."""
    weight_alignment: bool = False
    """memo: scale the new classes' weights to the old ones' norm, as the C-Flat code does."""
    random_branch: bool = False
    """memo: start a ViT's first branch from random weights, as PILOT does, not its last block's."""


class Part(NamedTuple):
    params: Any
    stats: Any

    def infer(self, backbone: Backbone, x: jax.Array, part: str) -> Any:
        assert not isinstance(backbone, OwnBackbone)
        return backbone.apply({"params": self.params, "batch_stats": self.stats}, x, part=part)


class Network(NamedTuple):
    trunk: Part
    branches: tuple[Part, ...]
    head: LinearHead


class State(NamedTuple):
    network: Network
    memory: Memory


class Trained(NamedTuple):
    trunk: Any
    """None when the trunk is frozen."""
    branch: Any
    head: LinearHead
    auxiliary: LinearHead | None
    """Tells the new classes apart, and from all old ones, by the newest branch alone."""


def _branch_features(
    backbone: Backbone, branches: tuple[Part, ...], shared: jax.Array
) -> list[Any]:
    return [branch.infer(backbone, shared, "branch") for branch in branches]


_infer_part = jax.jit(Part.infer, static_argnames=("backbone", "part"))


def _features(backbone: Backbone, network: Network, images: jax.Array, once: Once) -> list[Any]:
    """Part by part, so that a further branch needs no further program."""
    trunk = functools.partial(_infer_part, network.trunk, backbone, images, "trunk")
    shared = once("trunk", trunk)
    return [
        once(number, functools.partial(_infer_part, branch, backbone, shared, "branch"))
        for number, branch in enumerate(network.branches)
    ]


@jax.jit
def _scores(features: list[Any], head: LinearHead, memory: Memory) -> Scores:
    joined = jnp.concatenate(features, 1)
    return Scores(head.logits(joined), memory.nearness(joined))


@dataclasses.dataclass(frozen=True)
class MemoObjective:
    backbone: Backbone
    train: bool = True

    def prepare(
        self, frozen: tuple[Part | None, tuple[Part, ...]], batch: Batch, task: Task
    ) -> Any:
        trunk, old_branches = frozen
        if trunk is None:  # Gradients reach a trained trunk through the old branches too.
            return old_branches
        shared = trunk.infer(self.backbone, batch.images, "trunk")
        return shared, _branch_features(self.backbone, old_branches, shared)

    def loss(
        self, params: Trained, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        run = functools.partial(
            train_features, self.backbone, valid=batch.valid, key=key, train=self.train
        )
        trunk_stats, branch_stats = stats
        if params.trunk is None:
            shared, old = prepared
        else:
            shared, trunk_stats = run(params.trunk, trunk_stats, batch.images, part="trunk")
            old = _branch_features(self.backbone, prepared, shared)
        new, branch_stats = run(params.branch, branch_stats, shared, part="branch")
        loss = cross_entropy(
            params.head.logits(jnp.concatenate([*old, new], 1)), batch, 0, task.stop
        )
        if params.auxiliary is not None:
            grouped = batch._replace(labels=jnp.maximum(batch.labels - task.start + 1, 0))
            loss += cross_entropy(
                params.auxiliary.logits(new), grouped, 0, task.stop - task.start + 1
            )
        return loss, (trunk_stats, branch_stats)


def _redrawn(block: dict[str, Any], key: jax.Array) -> dict[str, Any]:
    """A transformer block as PyTorch initialises it."""

    def draw(path: tuple[Any, ...], leaf: jax.Array, key: jax.Array) -> jax.Array:
        layer = block[path[0].key]
        if isinstance(layer, dict) and "kernel" in layer:
            bound = len(layer["kernel"]) ** -0.5
            return jax.random.uniform(key, leaf.shape, leaf.dtype, -bound, bound)
        return jnp.full_like(leaf, path[-1].key != "bias")

    return jax.tree.map_with_path(draw, block, optax.tree.split_key_like(key, block))


class Memo(WithMemory):
    options_type = MemoOptions

    def check(self) -> None:
        if isinstance(self.backbone, OwnBackbone):
            raise ExperimentError("memo has to cut its backbone in two. Choose a ResNet or a ViT.")

    def init(self, variables: Variables, key: jax.Array) -> State:
        backbone = self.backbone
        assert not isinstance(backbone, OwnBackbone)

        def part(is_branch: bool) -> Part:
            trees = variables["params"], variables.get("batch_stats", {})
            return Part(
                *({k: v for k, v in t.items() if backbone.in_branch(k) == is_branch} for t in trees)
            )

        branch = part(is_branch=True)
        if self.options.random_branch and isinstance(self.backbone, ViT):
            name = f"blocks_{self.backbone.depth - 1}"
            branch.params[name] = _redrawn(branch.params[name], key)
        network = Network(part(is_branch=False), (branch,), LinearHead.zeros(self.num_classes, 0))
        return State(network, Memory.empty(self.num_classes, self.backbone.feature_size))

    def layout(self, first_state: State, tasks_done: int) -> State:
        branches = first_state.network.branches * max(tasks_done, 1)
        return first_state._replace(network=first_state.network._replace(branches=branches))

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        task, size = trainer.task, self.backbone.feature_size
        trunk, branches, head = state.network
        head_key, auxiliary_key, fit_key = jax.random.split(key, 3)
        groups, is_first = task.stop - task.start + 1, task.number == 0
        train_trunk = is_first or self._keeps_training_trunk

        old_branches = () if is_first else branches
        indices, head = (
            state.memory.with_new_images(trainer),
            head.grow(head_key, task.start, task.stop, features=size),
        )
        if self.options.head_init == "means":  # Old classes too, since they gain features.
            start = State(Network(trunk, (*old_branches, branches[-1]), head), state.memory)
            head = imprinted(head, trainer, functools.partial(self.represent, start), indices)
        params = Trained(
            trunk=trunk.params if train_trunk else None,
            branch=branches[-1].params,  # The new branch starts as a copy of the previous one.
            head=head,
            auxiliary=None
            if is_first
            else LinearHead.zeros(groups, size).grow(auxiliary_key, 0, groups),
        )
        scale = self.options.backbone_lr_scale
        params, (trunk_stats, branch_stats) = trainer.fit(
            MemoObjective(self.backbone, not self.options.freeze_statistics),
            params,
            (trunk.stats, branches[-1].stats),
            (None if train_trunk else trunk, old_branches),
            indices,
            fit_key,
            rate_scales=Trained._make((scale, scale, 1.0, 1.0)),
        )
        aligns = self.options.weight_alignment and not is_first
        network = Network(
            Part(params.trunk, trunk_stats) if train_trunk else trunk,
            (*old_branches, Part(params.branch, branch_stats)),
            params.head.aligned(task.start, task.stop) if aligns else params.head,
        )
        features = functools.partial(self.represent, State(network, state.memory))
        return State(network, state.memory.rebuild(trainer, self.options, features))

    def represent(self, state: State, batch: Batch) -> jax.Array:
        return jnp.hstack(_features(self.backbone, state.network, batch.images, afresh))

    def predict(self, state: State, batch: Batch, task: Task, once: Once = afresh) -> Scores:
        # A trunk that goes on training changes what even the old branches give.
        once = afresh if self._keeps_training_trunk else once
        features = _features(self.backbone, state.network, batch.images, once)
        return _scores(features, state.network.head, state.memory)

    def model_parameters(self, state: State) -> Any:
        trunk, branches, head = state.network
        return [part.params for part in (trunk, *branches)], head

    @property
    def _keeps_training_trunk(self) -> bool:
        asked = self.options.train_trunk
        return not isinstance(self.backbone, ViT) if asked is None else asked
