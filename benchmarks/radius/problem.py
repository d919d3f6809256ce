"""What a problem is, and the losses and scores that several problems have in common."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

Rows: TypeAlias = tuple[Any, ...]
"""Arrays with a row for each example."""
Measure: TypeAlias = Callable[[Any, Rows], jax.Array]
"""From the parameters and some rows to a number."""


class Splits(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows

    @classmethod
    def of(cls, rows: Rows, train: int, validation: int) -> "Splits":
        """Deals the rows out at random. Those that are left over are for the test."""
        order = np.random.default_rng(0).permutation(len(rows[0]))
        parts = np.split(order, [train, train + validation])
        return cls(*(tuple(array[part] for array in rows) for part in parts))


@dataclasses.dataclass(frozen=True)
class Problem:
    data: Splits
    init: Callable[[jax.Array], Any]
    loss: Measure
    score: Measure
    steps: int = 3000
    batch_size: int = 32
    rate: float = 1e-3

    def batches(self, seed: int, steps: int) -> Iterator[Rows]:
        rng = np.random.default_rng(seed)
        size = len(self.data.train[0])
        epochs = -(-steps * self.batch_size // size)
        order = np.concatenate([rng.permutation(size) for _ in range(epochs)])
        for rows in order[: steps * self.batch_size].reshape(steps, -1):
            yield tuple(array[rows] for array in self.data.train)

    def base(self, steps: int, decay: float = 0) -> optax.GradientTransformation:
        return optax.adamw(optax.cosine_decay_schedule(self.rate, steps), weight_decay=decay)


class Perceptron(nn.Module):
    widths: Sequence[int]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths[:-1]:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


def _of(model: nn.Module, data: Splits, loss: Measure, score: Measure, **settings: Any) -> Problem:
    return Problem(data, lambda key: model.init(key, data.train[0][:2]), loss, score, **settings)


def _accuracy(model: Any) -> Measure:
    return lambda params, rows: 100 * jnp.mean(model.apply(params, rows[0]).argmax(-1) == rows[1])


def classification(model: Any, data: Splits, **settings: Any) -> Problem:
    def loss(params: Any, rows: Rows) -> jax.Array:
        logits = model.apply(params, rows[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[1]).mean()

    return _of(model, data, loss, _accuracy(model), **settings)


def rare_class(model: Any, data: Splits, **settings: Any) -> Problem:
    """Class 1 is the rare one, and the score is its recall."""

    def recall(params: Any, rows: Rows) -> jax.Array:
        return 100 * jnp.mean(model.apply(params, rows[0]).argmax(-1), where=rows[1] == 1)

    return dataclasses.replace(classification(model, data, **settings), score=recall)


def regression(model: Any, data: Splits, **settings: Any) -> Problem:
    def squared_error(params: Any, rows: Rows) -> jax.Array:
        return jnp.mean((model.apply(params, rows[0]) - rows[1]) ** 2)

    return _of(model, data, squared_error, squared_error, **settings)


def matching(model: Any, data: Splits, **settings: Any) -> Problem:
    """Finds an image's lower half from its upper half, with the batch's others as negatives."""

    def similarities(params: Any, images: Any) -> jax.Array:
        is_upper = (jnp.arange(images.shape[1]) < images.shape[1] // 2)[:, None]
        halves = (model.apply(params, images * mask) for mask in (is_upper, ~is_upper))
        upper, lower = (x / jnp.sqrt(jnp.sum(x**2, 1, keepdims=True) + 1e-12) for x in halves)
        return 10 * upper @ lower.T

    def loss(params: Any, rows: Rows) -> jax.Array:
        return -jnp.diag(jax.nn.log_softmax(similarities(params, rows[0]))).mean()

    def among_the_first_five(params: Any, rows: Rows) -> jax.Array:
        found = similarities(params, rows[0])
        return 100 * jnp.mean((found > jnp.diag(found)[:, None]).sum(1) < 5)

    return _of(model, data, loss, among_the_first_five, **settings)


def policy(model: Any, data: Splits, tries: int, **settings: Any) -> Problem:
    """Learns from rewarded random guesses by PPO's clipped loss, which starts near 0 and falls."""
    images, labels = (np.repeat(array, tries, 0) for array in data.train)
    classes = labels.max() + 1
    guesses = np.random.default_rng(0).integers(classes, size=len(labels))
    rewards = np.float32(guesses == labels)
    logged = images, guesses, (rewards - rewards.mean()) / rewards.std()

    def loss(params: Any, rows: Rows) -> jax.Array:
        x, guess, advantage = rows
        chances = jax.nn.softmax(model.apply(params, x))
        ratio = classes * jnp.take_along_axis(chances, guess[:, None], 1)[:, 0]
        return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()

    return _of(model, data._replace(train=logged), loss, _accuracy(model), **settings)


def with_wrong_labels(data: Splits, share: float) -> Splits:
    inputs, labels = data.train
    rng = np.random.default_rng(1)
    classes = labels.max() + 1
    others = (labels + rng.integers(1, classes, len(labels))) % classes
    return data._replace(train=(inputs, np.where(rng.random(len(labels)) < share, others, labels)))


def one_against_the_rest(data: Splits, label: int, kept: float = 1) -> Splits:
    """Training keeps only that share of the class's rows."""
    train, *scored = ((inputs, (labels == label).astype(np.int32)) for inputs, labels in data)
    stays = (train[1] == 0) | (np.random.default_rng(2).random(len(train[1])) < kept)
    return Splits(tuple(array[stays] for array in train), *scored)
