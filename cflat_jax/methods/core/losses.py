"""Batch means that leave out padding, over a range of a preallocated head's classes."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cflat_jax.data.batches import Batch

# Finite, because -inf times a probability of zero is NaN.
_EXCLUDED_LOGIT = -1e30
_TEMPERATURE = 2.0


def among(logits: jax.Array, is_allowed: jax.Array) -> jax.Array:
    """Gives the classes that are not allowed no probability and no gradient."""
    return jnp.where(is_allowed, logits, _EXCLUDED_LOGIT)


def restrict(logits: jax.Array, start: ArrayLike, stop: ArrayLike) -> jax.Array:
    """Allows only the classes from `start` to before `stop`."""
    classes = jnp.arange(logits.shape[-1])
    return among(logits, (classes >= start) & (classes < stop))


def batch_mean(values: jax.Array, batch: Batch) -> jax.Array:
    """Returns the mean of a value for each image, without the batch's padding. With no
    images it is 0."""
    count = jnp.broadcast_to(batch.valid, jnp.shape(values)).sum()
    return jnp.sum(values, where=batch.valid) / jnp.maximum(count, 1)


def cross_entropy(logits: jax.Array, batch: Batch, start: ArrayLike, stop: ArrayLike) -> jax.Array:
    """Returns the batch's mean cross-entropy among the classes from `start` to before `stop`."""
    logits = restrict(logits, start, stop)
    return batch_mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels), batch)


def distillation(logits: jax.Array, teacher: jax.Array, batch: Batch, stop: ArrayLike) -> jax.Array:
    """Returns cross-entropy to the teacher on the first `stop` classes, at temperature 2.

    As in PILOT, there is no factor of the temperature squared. With no classes it is 0.
    """
    targets = jax.nn.softmax(restrict(teacher / _TEMPERATURE, 0, stop))
    losses = optax.softmax_cross_entropy(restrict(logits / _TEMPERATURE, 0, stop), targets)
    return jnp.where(jnp.asarray(stop) > 0, batch_mean(losses, batch), 0)
