"""The models that are timed, each as the arguments that its method gives to `Trainer.fit`."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from cflat_jax.backends.base import reserved_bytes
from cflat_jax.data.batches import Epochs
from cflat_jax.data.feeds import make_feed
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.training.chunk import Chunk, train_chunk
from cflat_jax.training.inference import Reader
from cflat_jax.training.optimizers import OptimizerOptions, OptimizerSettings, optimizer_options
from cflat_jax.training.phases import total_cost
from cflat_jax.training.step import Carry, Problem, start
from cflat_jax.training.trainer import Setup, Trainer

VIT = "google/vit-base-patch16-224"
WORKLOADS: dict[str, dict[str, Any]] = {
    "resnet32": {"method": "replay", "backbone": "resnet32", "batch_size": 128},
    "resnet18": {"method": "replay", "backbone": "resnet18", "batch_size": 32},
    "vit-adapters": {"method": "ease", "backbone": VIT, "batch_size": 2},
    "vit-prompts": {"method": "l2p", "backbone": VIT, "batch_size": 2},
}
_SMALL_RESNET = {"method": "replay", "backbone": "resnet32", "batch_size": 32}
_SMALL_VIT = {"backbone": "facebook/dinov2-small", "image_size": 42, "batch_size": 8}
STAND_INS: dict[str, dict[str, Any]] = {
    "resnet32": _SMALL_RESNET,
    "resnet18": _SMALL_RESNET,
    "vit-adapters": _SMALL_VIT | {"method": "ease"},
    "vit-prompts": _SMALL_VIT | {"method": "l2p"},
}
"""Cheap enough on a CPU for the hundreds of steps that tell how often a trigger fires."""
# Turbo is told that it is in the middle of ten tasks, where it refreshes every 9 steps.
_TASK, _NUM_TASKS = 4, 10
_QUIET = Progress(enabled=False)


class _Captured(Exception):
    pass


class _CapturingTrainer(Trainer):
    def fit(self, *arguments: Any, **_: Any) -> Any:
        raise _Captured(*arguments)


class Workload:
    """The first task, of ten classes. Its programs have to be traced under `backend.active()`."""

    def __init__(self, data: object, options: dict[str, Any]) -> None:
        options = {"data": data, "max_classes": 10, "increment": 10, "test_per_class": 1} | options
        options["defaults"] = "published"
        plan = Planner(None, _QUIET).plan(options)
        key = jax.random.key(0)
        method = plan.method
        self.config = config = plan.config
        self.backend = plan.backend
        self.backbone = method.backbone
        self.batch_size = config.recipe.batch_size
        variables = plan.backbone.first_variables(key, config.pipeline.shape)
        self._feed = make_feed(
            plan.feed.name, plan.stream.train, config.pipeline, self.backend.devices
        )
        reader = Reader(self._feed, self.batch_size, _QUIET)
        self._task = plan.stream.tasks[0]
        self._setup = Setup(
            _NUM_TASKS, reader, config.recipe, config.optimizer, self.backend, _QUIET
        )
        trainer = _CapturingTrainer(self._task, self._setup)
        try:
            method.learn(method.init(variables, key), trainer, key)
        except _Captured as captured:
            objective, self.params, self.stats, frozen, self._indices, _ = captured.args
        problem = trainer._problem(objective, frozen, key, 1.0)
        task = problem.task._replace(number=problem.task.number + _TASK)
        self.problem = dataclasses.replace(problem, task=task)

    def chunks(self, steps: int = 1) -> Iterator[Chunk]:
        """Without end, and of up to `steps` steps each."""
        epochs = Epochs(self._indices, self.batch_size, 10**6, (0,))
        for number, block in enumerate(self._feed.blocks(epochs)):
            length = len(block.valid)
            rates = np.full(length, self.config.recipe.lr, np.float32)
            for first in range(0, length, steps):
                bounds = np.array([number * length, first, min(first + steps, length)], np.int32)
                yield Chunk(block, self._feed.pipeline.scaling, rates, *bounds)

    def whole_loop(self, steps: int) -> float:
        """Seconds a vanilla step as `cflat run` counts them, with loading and augmentation."""
        plain, problem = OptimizerOptions(optimizer="vanilla"), self.problem
        trainer = Trainer(self._task, dataclasses.replace(self._setup, optimizer=plain))
        indices = np.resize(self._indices, steps * self.batch_size)
        weights = self.params, self.stats, problem.frozen
        trainer.fit(problem.objective, *weights, indices, problem.key, epochs=1)
        cost = total_cost(trainer.finished)
        return cost.train_seconds / cost.steps


def settings_of(optimizer: str) -> OptimizerSettings:
    """Returns its defaults as a run has them, so β stays as it is when a trigger is forced."""
    options = optimizer_options({"optimizer": optimizer})
    return jax.device_put(OptimizerSettings.of(options, _NUM_TASKS, jax.random.key(0)))


class Stepper:
    """One optimizer's compiled chunk, and its own weights."""

    def __init__(self, work: Workload, optimizer: str) -> None:
        self._problem = dataclasses.replace(work.problem, optimizer=settings_of(optimizer))
        self.carry, chunk = start(self._problem, work.params, work.stats), next(work.chunks())
        jax.clear_caches()
        began = time.perf_counter()
        lowered = train_chunk.lower(self._problem, self.carry, chunk)
        self._program = work.backend.compile(lowered)
        self.compile_seconds = time.perf_counter() - began
        costs: Any = lowered.cost_analysis() or self._program.cost_analysis()
        self.flops, self.peak_bytes = costs["flops"], reserved_bytes(self._program)

    def take(self, chunk: Chunk, **settings: float) -> tuple[float, list[int]]:
        """Seconds a step, and each one's gradients. The settings need no other program."""
        optimizer = self._problem.optimizer
        changes = {name: optimizer.numbers[name] * 0 + value for name, value in settings.items()}
        optimizer = dataclasses.replace(optimizer, numbers=optimizer.numbers | changes)
        problem = dataclasses.replace(self._problem, optimizer=optimizer)
        jax.block_until_ready((problem, chunk))
        began = time.perf_counter()
        self.carry, columns = jax.block_until_ready(self._program(problem, self.carry, chunk))
        seconds, taken = time.perf_counter() - began, slice(chunk.start, chunk.stop)
        if not np.isfinite(columns["loss"]).all():
            raise SystemExit(f"{optimizer.name} has diverged, so its times would mean nothing.")
        gradients = np.asarray(columns["grad_evals"], int)[taken].tolist()
        return seconds / len(gradients), gradients

    def train(self, work: Workload, steps: int) -> list[int]:
        """Each step's gradients."""
        chunks = itertools.islice(work.chunks(), steps)
        return [gradients for chunk in chunks for gradients in self.take(chunk)[1]]


def optax_sam(work: Workload) -> Any:
    """A function that takes one step of `optax.contrib.sam`, and returns its seconds."""
    ascent, recipe = optax.chain(optax.contrib.normalize(), optax.sgd(0.05)), work.config.recipe
    base = getattr(optax, recipe.base_optimizer)(recipe.lr, 0.9)
    tx = optax.contrib.sam(base, ascent, opaque_mode=True)

    def step(problem: Problem, carry: Carry, chunk: Chunk) -> Carry:
        grad_fn = jax.grad(problem.loss_on(chunk.turn(chunk.start), carry.stats), has_aux=True)
        grads, stats = grad_fn(carry.params)
        updates, state = tx.update(
            grads, carry.optimizer_state, carry.params, grad_fn=lambda p, _: grad_fn(p)[0]
        )
        return Carry(optax.apply_updates(carry.params, updates), stats, state)

    carry = Carry(work.params, work.stats, tx.init(work.params))
    inputs = work.problem, carry, next(work.chunks())
    compiled = work.backend.compile(jax.jit(step).lower(*inputs))

    def timed() -> float:
        began = time.perf_counter()
        jax.block_until_ready(compiled(*inputs))
        return time.perf_counter() - began

    return timed
