import types

import numpy as np
import pytest

from cflat_jax.data.stream import Task
from cflat_jax.methods.core.memory import Memory, MemoryOptions, herd


def normalised(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_herding_on_a_circle():
    # The mean points to 25°. First comes the nearest, then the one that best balances it.
    angles = np.radians([0, 20, 35, 90, -10])
    features = np.stack([np.cos(angles), np.sin(angles)], 1) * [[1], [5], [2], [9], [3]]
    assert herd(features, 2).tolist() == [1, 2]


@pytest.mark.parametrize("seed", range(3))
def test_herding_equals_the_definition(seed):
    features = np.random.default_rng(seed).random((15, 6))
    vectors, picked = normalised(features), []
    for _ in range(15):
        errors = {
            i: np.linalg.norm(vectors.mean(0) - vectors[[*picked, i]].mean(0))
            for i in range(15)
            if i not in picked
        }
        picked.append(min(errors, key=errors.get))
    assert herd(features, 99).tolist() == picked


LABELS = np.repeat([0, 1, 2, 3], [9, 9, 9, 2])


def rebuild(memory, task, options, features):
    trainer = types.SimpleNamespace(
        task=task,
        labels=LABELS,
        new_indices=np.flatnonzero((task.start <= LABELS) & (task.stop > LABELS)),
        map=lambda _, indices: features[indices],
    )
    return memory.rebuild(trainer, options, None)


@pytest.mark.parametrize(
    ("options", "first_counts", "second_counts"),
    [
        (MemoryOptions(memory=13), [6, 6], [3, 3, 3, 2]),
        (MemoryOptions(memory_per_class=4), [4, 4], [4, 4, 4, 2]),
    ],
)
def test_quotas_and_means(options, first_counts, second_counts):
    before, after = np.random.default_rng(0).random((2, len(LABELS), 5))
    first = rebuild(Memory.empty(4, 5), Task(0, 0, 2), options, before)
    second = rebuild(first, Task(1, 2, 4), options, after)
    assert np.bincount(LABELS[first.exemplars]).tolist() == first_counts
    assert np.bincount(LABELS[second.exemplars]).tolist() == second_counts
    kept = second.exemplars[: second_counts[0]]
    np.testing.assert_array_equal(kept, herd(before[:9], len(kept)))
    np.testing.assert_allclose(
        second.class_means[0], normalised(normalised(after[kept]).mean(0)), rtol=1e-5
    )

    distances = np.linalg.norm(normalised(after)[:, None] - second.class_means, axis=-1)
    np.testing.assert_array_equal(second.nearness(after).argmax(1), distances.argmin(1))
