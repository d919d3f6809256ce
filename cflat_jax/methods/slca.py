"""SLCA (Zhang et al., ICCV 2023): tunes the backbone slowly, then aligns a copy of the head on
features drawn from each class's Gaussian.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import (
    Network,
    NewClassesObjective,
    OneNetwork,
    TuningOptions,
)
from cflat_jax.models.backbones import Variables
from cflat_jax.models.heads import LinearHead
from cflat_jax.models.vit import ViT
from cflat_jax.options import Index
from cflat_jax.training.trainer import Trainer

_RIDGE = 1e-4
_SAMPLES = 256
"""For each class in an epoch of alignment, and in each of its batches."""
_RATE = 0.01
_DECAY = 5e-4
_TEMPERATURE = 0.1


class SlcaOptions(TuningOptions):
    alignment_epochs: Index = 5
    """The number of epochs for the head alone, on features drawn from each class's Gaussian."""
    reset_final_norm: bool = False
    """Start a ViT's last LayerNorm from scale 1 and bias 0, as SLCA's code does."""


class State(NamedTuple):
    network: Network
    """With the head from before alignment, which the next task goes on with."""
    aligned: LinearHead
    means: np.ndarray
    factors: np.ndarray
    """(classes, features, features): the Cholesky factors of the covariances."""


class SlowObjective(NewClassesObjective):
    def new_rows(self, head: LinearHead, task: Task, key: jax.Array) -> LinearHead:
        drawn = 0.02 * jax.random.normal(key, head.weight.shape, head.weight.dtype)
        return _rows_before(task.start, head, LinearHead(drawn, jnp.zeros_like(head.bias)))


def _rows_before(stop: int, first: LinearHead, rest: LinearHead) -> LinearHead:
    return jax.tree.map(lambda a, b: jnp.where(jnp.arange(len(a)) < stop, a.T, b.T).T, first, rest)


def gaussian(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean, and the covariance's factor.

    It computes in float64, since without the ridge it is singular.
    """
    mean = features.mean(0, np.float64)
    centred = features - mean
    covariance = centred.T @ centred / max(len(features) - 1, 1)
    return mean, np.linalg.cholesky(covariance + _RIDGE * np.eye(len(mean)))


def drawn_epoch(means: Any, factors: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns features (batches, `_SAMPLES`, F) and their labels, with a batch for each class."""
    noise_key, order_key = jax.random.split(key)
    classes, size = means.shape
    noise = jax.random.normal(noise_key, (classes, _SAMPLES, size), means.dtype)
    features = (means[:, None] + noise @ factors.mT).reshape(-1, size)
    order = jax.random.permutation(order_key, len(features)).reshape(classes, _SAMPLES)
    return features[order], order // _SAMPLES


@functools.partial(jax.jit, static_argnames=("seen", "epochs"))
def align(
    head: LinearHead, means: Any, factors: Any, seen: tuple[Task, ...], epochs: int, key: jax.Array
) -> LinearHead:
    classes = seen[-1].stop
    owner = np.concatenate([np.full(task.stop - task.start, task.number) for task in seen])
    means *= (0.9 + 0.1 * (owner[:, None] + 1) / len(seen)).astype(np.float32)
    members = (owner[:, None] == np.unique(owner)).astype(np.float32)
    rates = optax.cosine_decay_schedule(_RATE, epochs)
    sgd = optax.chain(
        optax.add_decayed_weights(_DECAY), optax.sgd(lambda step: rates(step // classes), 0.9)
    )

    def loss(head: LinearHead, features: jax.Array, labels: jax.Array) -> jax.Array:
        logits = head.logits(features)[:, :classes]
        norms = jnp.sqrt(jnp.maximum(jnp.square(logits) @ members, 1e-24)) + 1e-7
        logits /= _TEMPERATURE * norms.mean(1, keepdims=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        head, state = carry
        updates, state = sgd.update(jax.grad(loss)(head, *batch), state, head)
        return (optax.apply_updates(head, updates), state), None

    def epoch(carry: Any, key: jax.Array) -> Any:
        return jax.lax.scan(step, carry, drawn_epoch(means, factors, key))

    return jax.lax.scan(epoch, (head, sgd.init(head)), jax.random.split(key, epochs))[0][0]


class Slca(OneNetwork):
    options_type = SlcaOptions
    objective_type = SlowObjective
    recipe: ClassVar = {
        "epochs": 20,
        "lr": 0.01,
        "backbone_lr_scale": 0.01,
        "weight_decay": 0.0005,
        "schedule": "constant",
    }
    wants_pretrained = needs_rivals = True
    learns_later = "new classes"

    def init(self, variables: Variables, key: jax.Array) -> State:
        if self.options.reset_final_norm and isinstance(self.backbone, ViT):
            size = self.backbone.width
            norm = {"scale": jnp.ones(size, jnp.float32), "bias": jnp.zeros(size, jnp.float32)}
            variables = variables | {"params": variables["params"] | {"norm": norm}}
        network = Network.of(self, variables)
        classes, size = network.params.head.weight.shape
        means, factors = (np.zeros((classes, *[size] * n), np.float32) for n in (1, 2))
        return State(network, network.params.head, means, factors)

    def network(self, state: State) -> Network:
        return state.network.with_head(state.aligned)

    def learn(self, state: State, trainer: Trainer, key: jax.Array) -> State:
        task = trainer.task
        indices = trainer.new_indices
        fit_key, key = jax.random.split(key)
        network = self.objective.fit(state.network, trainer, indices, fit_key)
        # Only weight decay has reached the old rows.
        head = _rows_before(task.start, state.network.params.head, network.params.head)
        state = State(network.with_head(head), head, state.means.copy(), state.factors.copy())
        features = trainer.map(functools.partial(self.represent, state), indices)
        for label in range(task.start, task.stop):
            of_class = features[trainer.labels[indices] == label]
            state.means[label], state.factors[label] = gaussian(of_class)
        if task.number and (epochs := self.options.alignment_epochs):
            gaussians = state.means[: task.stop], state.factors[: task.stop]
            head = align(head, *gaussians, self.tasks[: task.number + 1], epochs, key)
        return state._replace(aligned=head)

    def for_prediction(self, state: State) -> State:
        return state._replace(means=state.means[:0], factors=state.factors[:0])
