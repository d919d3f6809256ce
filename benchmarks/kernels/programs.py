"""The programs of an experiment at their real size, found without training anything."""

import dataclasses
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from benchmarks.kernels.card import CARDS, AbsentBackend, absent_cards, described
from cflat_jax.backends import Backend, Devices, Layers, Precision
from cflat_jax.config.presets import Preset
from cflat_jax.data.batches import Batch, Epochs
from cflat_jax.experiment.execution.equipment import equip
from cflat_jax.experiment.planning.plan import Plan
from cflat_jax.experiment.planning.planner import Planner, with_weights_placed
from cflat_jax.methods.core.abilities import HasParts, its
from cflat_jax.methods.core.prompting import PromptObjective
from cflat_jax.models.backbones import initial_variables
from cflat_jax.progress import Progress
from cflat_jax.training.chunk import Chunk, train_chunk
from cflat_jax.training.inference import Reader
from cflat_jax.training.loop import whole_blocks
from cflat_jax.training.phases import Phase, Snapshot
from cflat_jax.training.step import Carry, Objective, Problem, start
from cflat_jax.training.trainer import Trainer

PREDICTION = "prediction"
_QUIET = Progress(enabled=False)
_IMAGES_PER_CLASS = 3
_DOMAINS = 6
"""As in DomainNet."""


class Setting(NamedTuple):
    card: str
    cards: int
    precision: Precision


class _ShapeReader(Reader):
    """It returns noise in the shape of the function's rows."""

    def each(
        self, function: Callable[[Batch], Any], indices: np.ndarray
    ) -> Generator[tuple[np.ndarray, Any]]:
        shapes = jax.eval_shape(function, _batch(1, self.feed.pipeline.shape))
        rng = np.random.default_rng(0)

        def noise(leaf: Any) -> np.ndarray:
            return rng.random((len(indices), *leaf.shape[1:])).astype(leaf.dtype)

        yield indices, jax.tree.map(noise, shapes)


def _batch(size: int, shape: tuple[int, ...]) -> Any:
    of_rows = (jax.ShapeDtypeStruct((size,), kind) for kind in (np.int32, bool))
    return Batch(jax.ShapeDtypeStruct((size, *shape), np.float32), *of_rows)  # type: ignore[arg-type]


class _Fit(NamedTuple):
    problem: Problem
    params: Any
    stats: Any
    chunk: Chunk


@dataclasses.dataclass
class _NotingTrainer(Trainer):
    fits: dict[Objective, _Fit] = dataclasses.field(default_factory=dict)
    """The latest for each objective, which is the largest. MEMO's first task has its own."""

    def mean_over_gradients(self, function: Any, objective: Any, params: Any, *_: Any) -> Any:  # type: ignore[override]
        return optax.tree.zeros_like(params)

    def _train(
        self, problem: Problem, params: object, stats: object, epochs: Epochs, saved: object
    ) -> Snapshot:
        rates = [0.0] * epochs.count
        (chunk,) = whole_blocks(self._feed, epochs, rates, epochs.steps - 1)
        self.fits[problem.objective] = _Fit(problem, params, stats, chunk)
        return Snapshot(Phase(is_finished=True), Carry(params, stats, None))


@dataclasses.dataclass(frozen=True)
class Programs:
    plan: Plan
    fits: dict[str, _Fit]
    state: Any
    """The method's, after the last task."""

    @classmethod
    def of(cls, options: dict[str, Any], classes: int) -> Self:
        """Goes through all tasks, on tiny images. A pretrained ViT gives way to a built-in one."""
        name = options["backbone"]
        if "/" in name:
            options = options | {"backbone": "vit-large" if "large" in name else "vit-base"}
        labels = np.arange(classes * _IMAGES_PER_CLASS) % classes
        images = np.random.default_rng(0).integers(256, size=(len(labels), 32, 32, 3), dtype="B")
        options = options | {"data": [(images, labels)] * 2, "epochs": 1, "feed": "host"}
        options = {"setting": "cil", "validation": 0, "keep_copies": True} | options
        plan = Planner(None, _QUIET).plan(_in_tasks_of_classes(options, classes), Preset(""))

        key = jax.random.key(0)
        method = plan.method
        shapes = initial_variables.eval_shape(method.backbone, key, plan.config.pipeline.shape)
        state = method.init(optax.tree.full_like(shapes, 0.01), key)
        setup = equip(plan, _QUIET, reader=_ShapeReader).setup
        fits: dict[Objective, _Fit] = {}
        for task in plan.stream.tasks:
            state = method.learn(state, _NotingTrainer(task, setup, fits=fits), key)
        named = {
            f"step {number + 1}" if number else "step": fit
            for number, fit in enumerate(fits.values())
        }
        return cls(plan, named, its(method, HasParts).for_prediction(state))

    @property
    def names(self) -> list[str]:
        return [*self.fits, PREDICTION]

    def lowered(self, name: str, setting: Setting, recomputes: bool = False) -> jax.stages.Lowered:
        """cuDNN is not installed, so its fused attention is left out."""
        plan = self.plan
        config = plan.config
        cards = absent_cards(setting.cards, setting.card)
        absent = AbsentBackend(cards, card=CARDS[setting.card])
        cards = with_weights_placed(absent, plan.backbone, config).devices
        backend = Backend(cards if setting.cards > 1 else Devices(), Layers(setting.precision))
        options = config.backbone.model_copy(update={"precision": setting.precision})
        module = plan.backbone.sized(options, config.pipeline.shape, backend).module

        with backend.precise():
            if name == PREDICTION:
                method = _with_backbone(plan.method, plan.method.backbone, module)
                batch = _batch(config.feeding.eval_batch_size, config.pipeline.shape)
                predict = functools.partial(method.predict, task=method.tasks[-1])
                arguments = described(self.state, cards), described(batch, cards, 0)
                return jax.jit(predict).lower(*arguments)
            problem, params, stats, chunk = self.fits[name]
            objective = _with_backbone(problem.objective, plan.method.backbone, module)
            problem = dataclasses.replace(
                problem, objective=objective, backend=backend, recomputes=recomputes
            )
            carry = described(jax.eval_shape(start, problem, params, stats), cards)
            block = described(chunk.block, cards, 1)
            chunk = described(chunk, Devices(cards.mesh))._replace(block=block)
            return train_chunk.lower(described(problem, cards), carry, chunk)


def _in_tasks_of_classes(options: dict[str, Any], classes: int) -> dict[str, Any]:
    """To a method, a domain's classes are further labels."""
    if options["setting"] != "dil":
        return options
    domains = _DOMAINS
    (images, labels), _ = options["data"]
    labels = np.concatenate([labels + number * classes for number in range(domains)])
    data = [(np.concatenate([images] * domains), labels)] * 2
    return options | {"data": data, "setting": "cil", "increment": classes}


def _with_backbone(holder: Any, old: Any, new: Any) -> Any:
    if isinstance(holder, PromptObjective):
        return dataclasses.replace(holder, method=_with_backbone(holder.method, old, new))
    names = [f.name for f in dataclasses.fields(holder) if getattr(holder, f.name) is old]
    assert names, f"{holder} has no backbone."
    return dataclasses.replace(holder, **dict.fromkeys(names, new))
