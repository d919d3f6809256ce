"""What MEMO, DER and FOSTER share: frozen old branches and a new one, under one head.

The branches follow a shared trunk. Without one, each is a whole backbone.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.base import Once, Scores, afresh
from cflat_jax.methods.core.classifier import TuningOptions
from cflat_jax.methods.core.losses import cross_entropy
from cflat_jax.methods.core.memory import Memory, WithMemory
from cflat_jax.methods.core.objectives import OutputObjective, Outputs
from cflat_jax.methods.core.prototypes import imprinted
from cflat_jax.models.backbones import Backbone, Variables, train_features
from cflat_jax.models.heads import LinearHead
from cflat_jax.training.trainer import Trainer


class Section(NamedTuple):
    """The arrays of a trunk or a branch."""

    params: Any
    stats: Any

    @classmethod
    def of(cls, variables: Variables) -> Self:
        return cls(variables["params"], variables.get("batch_stats", {}))

    def infer(self, backbone: Backbone, x: jax.Array, part: str | None) -> jax.Array:
        variables = {"params": self.params, "batch_stats": self.stats}
        return cast(jax.Array, backbone.apply(variables, x, **_only(part)))


def _only(part: str | None) -> dict[str, Any]:
    """A user's own backbone has no parts."""
    return {"part": part} if part else {}


class Branched(NamedTuple):
    trunk: Section | None
    branches: tuple[Section, ...]
    head: LinearHead


class State(NamedTuple):
    network: Branched
    memory: Memory


class Growth(NamedTuple):
    """What a task trains."""

    trunk: Any
    """None unless a trunk is trained."""
    branch: Any
    head: LinearHead
    auxiliary: LinearHead | None
    """Reads the newest branch alone."""


_infer_part = jax.jit(Section.infer, static_argnames=("backbone", "part"))


def branch_features(
    backbone: Backbone, network: Branched, images: jax.Array, once: Once = afresh
) -> list[jax.Array]:
    """Goes part by part, so that a further branch needs no further program."""
    shared = images
    part = network.trunk and "branch"
    if network.trunk:
        shared = once("trunk", lambda: _infer_part(network.trunk, backbone, images, "trunk"))
    return [
        once(number, functools.partial(_infer_part, branch, backbone, shared, part))
        for number, branch in enumerate(network.branches)
    ]


@jax.jit
def _scores(features: list[jax.Array], head: LinearHead, memory: Memory) -> Scores:
    joined = jnp.concatenate(features, 1)
    return Scores(head.logits(joined), memory.nearness(joined))


@dataclasses.dataclass(frozen=True)
class BranchObjective(OutputObjective):
    """Its auxiliary head tells the new classes apart, and from all old ones."""

    backbone: Backbone
    options: TuningOptions
    part: str | None = None
    """What a branch is of the backbone, if not all of it."""
    trains_trunk: bool = False

    def prepare(self, frozen: Any, batch: Batch, task: Task) -> Any:
        """`frozen` is a frozen trunk or None, and the old branches."""
        trunk, old_branches = frozen
        if self.trains_trunk:  # Gradients reach it through the old branches too.
            return old_branches
        shared = trunk.infer(self.backbone, batch.images, "trunk") if trunk else batch.images
        return shared, self._old(old_branches, shared)

    def _old(self, branches: tuple[Section, ...], shared: jax.Array) -> list[jax.Array]:
        return [branch.infer(self.backbone, shared, self.part) for branch in branches]

    def features(
        self, params: Growth, stats: Any, prepared: Any, batch: Batch, key: jax.Array
    ) -> tuple[list[jax.Array], Any]:
        """Returns every branch's features, and the new statistics."""
        train = not self.options.freeze_statistics
        run = functools.partial(
            train_features, self.backbone, valid=batch.valid, key=key, train=train
        )
        trunk_stats, branch_stats = stats
        if self.trains_trunk:
            shared, trunk_stats = run(params.trunk, trunk_stats, batch.images, part="trunk")
            old = self._old(prepared, shared)
        else:
            shared, old, *_ = prepared
        new, branch_stats = run(params.branch, branch_stats, shared, **_only(self.part))
        return [*old, new], (trunk_stats, branch_stats)

    def loss(
        self, params: Growth, stats: Any, prepared: Any, batch: Batch, task: Task, key: jax.Array
    ) -> tuple[jax.Array, Any]:
        features, stats = self.features(params, stats, prepared, batch, key)
        joined = jnp.concatenate(features, 1)
        loss = self.output_loss(Outputs(joined, params.head.logits(joined)), prepared, batch, task)
        if params.auxiliary is not None:
            loss += self.auxiliary_loss(params.auxiliary.logits(features[-1]), batch, task)
        return loss, stats

    def output_loss(self, outputs: Outputs, prepared: Any, batch: Batch, task: Task) -> jax.Array:
        return cross_entropy(outputs.logits, batch, 0, task.stop)

    def auxiliary_loss(self, logits: jax.Array, batch: Batch, task: Task) -> jax.Array:
        grouped = batch._replace(labels=jnp.maximum(batch.labels - task.start + 1, 0))
        return cross_entropy(logits, grouped, 0, task.stop - task.start + 1)


class Branching(WithMemory):
    """Its state has a `Branched` called `network`, whose head begins without columns."""

    objective_type = BranchObjective
    objective: BranchObjective

    def init(self, variables: Variables, key: jax.Array) -> Any:
        network = Branched(None, (Section.of(variables),), LinearHead.zeros(self.num_classes, 0))
        return State(network, Memory.empty(self.num_classes, self.backbone.feature_size))

    def layout(self, first_state: Any, tasks_done: int) -> Any:
        branches = first_state.network.branches * max(tasks_done, 1)
        return first_state._replace(network=first_state.network._replace(branches=branches))

    def extended(
        self,
        network: Branched,
        trainer: Trainer,
        indices: np.ndarray,
        key: jax.Array,
        objective: BranchObjective,
        auxiliary: tuple[int, int] | None = None,
        more_frozen: tuple[object, ...] = (),
    ) -> Branched:
        """Trains a copy of the newest branch beside the others; in the first task, that branch.

        `auxiliary` has the rows of that head, and how many are in use.
        """
        task = trainer.task
        size = self.backbone.feature_size
        trunk, branches, head = network
        head_key, auxiliary_key, fit_key = jax.random.split(key, 3)
        old_branches = branches if task.number else ()
        head = head.grow(head_key, task.start, task.stop, features=size)
        if self.options.head_init == "means":  # Old classes too, since they gain features.
            start = Branched(trunk, (*old_branches, branches[-1]), head)
            head = imprinted(head, trainer, functools.partial(self._joined, start), indices)
        rows, used = auxiliary or (task.stop - task.start + 1,) * 2
        params = Growth(
            trunk.params if trunk and objective.trains_trunk else None,
            branches[-1].params,
            head,
            LinearHead.zeros(rows, size).grow(auxiliary_key, 0, used) if task.number else None,
        )
        scale = self.options.backbone_lr_scale
        params, (trunk_stats, branch_stats) = trainer.fit(
            objective,
            params,
            (trunk and trunk.stats, branches[-1].stats),
            (None if objective.trains_trunk else trunk, old_branches, *more_frozen),
            indices,
            fit_key,
            rate_scales=Growth._make((scale, scale, 1.0, 1.0)),
        )
        return Branched(
            Section(params.trunk, trunk_stats) if objective.trains_trunk else trunk,
            (*old_branches, Section(params.branch, branch_stats)),
            params.head,
        )

    def ended(self, state: Any, network: Branched, trainer: Trainer, aligns: bool) -> Any:
        """Returns `state` with `network`, and the exemplars that it chooses."""
        if aligns:
            task = trainer.task
            network = network._replace(head=network.head.aligned(task.start, task.stop))
        features = functools.partial(self._joined, network)
        return state._replace(
            network=network, memory=state.memory.rebuild(trainer, self.options, features)
        )

    def _joined(self, network: Branched, batch: Batch) -> jax.Array:
        return jnp.hstack(branch_features(self.backbone, network, batch.images))

    def represent(self, state: Any, batch: Batch) -> jax.Array:
        return self._joined(state.network, batch)

    @property
    def keeps_branches(self) -> bool:
        """Whether a branch gives the same features after every later task."""
        return True

    def predict(self, state: Any, batch: Batch, task: Task) -> Scores:
        once = self.once if self.keeps_branches else afresh
        features = branch_features(self.backbone, state.network, batch.images, once)
        return _scores(features, state.network.head, state.memory)

    def model_parameters(self, state: Any) -> object:
        trunk, branches, head = state.network
        return [part.params for part in (trunk, *branches) if part], head
