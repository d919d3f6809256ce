"""Each objective against NumPy on sliced logits, for a task of classes 2 and 3 out of 6."""

import jax
import numpy as np
import pytest

from cflat_jax.data.batches import Batch
from cflat_jax.data.stream import Task
from cflat_jax.methods.core.classifier import NewClassesObjective, Outputs, SeenClassesObjective
from cflat_jax.methods.derpp import DarkObjective, DerPPOptions
from cflat_jax.methods.icarl import DistillationObjective

LOGITS, TEACHER = np.random.default_rng(0).normal(0, 3, (2, 4, 6)).astype("f")
BATCH = Batch(None, np.array([2, 3, 3, 2]), np.array([True, True, True, False]))


def log_softmax(z):
    return z - np.log(np.exp(z).sum(1, keepdims=True))


def cross_entropy(start, stop):
    return -log_softmax(LOGITS[:3, start:stop])[np.arange(3), BATCH.labels[:3] - start].mean()


DISTILLED = (
    -(np.exp(log_softmax(TEACHER[:3, :2] / 2)) * log_softmax(LOGITS[:3, :2] / 2)).sum(1).mean()
)


@pytest.mark.parametrize(
    ("objective", "task", "expected", "columns"),
    [
        (NewClassesObjective, Task(1, 2, 4), cross_entropy(2, 4), [2, 3]),
        (SeenClassesObjective, Task(1, 2, 4), cross_entropy(0, 4), [0, 1, 2, 3]),
        (DistillationObjective, Task(1, 2, 4), cross_entropy(0, 4) + DISTILLED, [0, 1, 2, 3]),
        (DistillationObjective, Task(0, 0, 4), cross_entropy(0, 4), [0, 1, 2, 3]),
    ],
    ids=["finetune", "replay", "icarl", "icarl-first-task"],
)
def test_loss_and_where_its_gradient_reaches(objective, task, expected, columns):
    def loss_of(logits):
        teacher = Outputs(None, TEACHER)
        return objective(None, None).output_loss(Outputs(None, logits), teacher, BATCH, task)

    loss, gradient = jax.value_and_grad(loss_of)(LOGITS)
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    assert np.isfinite(gradient).all()
    assert np.flatnonzero(gradient.any(0)).tolist() == columns
    assert not gradient[3].any()


def test_plain_replay_passes_over_the_new_images_and_one_replayed_batch():
    class Counting(DarkObjective):
        def outputs(self, params, passes, batch, key):
            return Outputs(None, batch.images), passes + 1

    options = DerPPOptions(logit_replay_weight=0, label_replay_weight=1)
    drawn = BATCH._replace(images=LOGITS)
    batch = drawn._replace(others=(drawn._replace(images=TEACHER), drawn))
    objective = Counting(None, options)
    loss, (passes, _) = objective.loss(None, (0, None), None, batch, None, jax.random.key(0))
    assert passes == 2
    np.testing.assert_allclose(loss, 2 * cross_entropy(0, 6), rtol=1e-5)
