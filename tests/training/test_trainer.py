"""The loop, on a problem small enough to follow by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cflat_jax.backends import Devices, choose_backend
from cflat_jax.data.batches import Extras
from cflat_jax.data.dataset import Split
from cflat_jax.data.feeds import DeviceFeed, HostFeed
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.stream import Task
from cflat_jax.errors import ExperimentError
from cflat_jax.progress import Progress
from cflat_jax.training.inference import Reader
from cflat_jax.training.optimizers import OptimizerOptions
from cflat_jax.training.phases import total_cost
from cflat_jax.training.recipe import Recipe
from cflat_jax.training.trainer import Setup, Trainer
from tests.images import read

RECIPE = Recipe(
    epochs=2,
    first_epochs=3,
    batch_size=4,
    lr=0.1,
    weight_decay=0.01,
    first_weight_decay=0.05,
    schedule="step",
    milestones=(1,),
    first_milestones=(0, 2),
)
OPTIMIZERS = ["vanilla", "sam", "looksam", "ae-sam", "ss-sam", "cflat", "turbo"]


@dataclasses.dataclass(eq=False)
class Bowl:
    """w²/2. It notes what really runs, and its statistics count their own updates."""

    traces: int = 0
    labels: list = dataclasses.field(default_factory=list)
    keys: list = dataclasses.field(default_factory=list)

    def prepare(self, frozen, batch, task):
        self.traces += 1
        jax.debug.callback(lambda labels: self.labels.append(labels.tolist()), batch.labels)
        return frozen

    def loss(self, params, stats, prepared, batch, task, key):
        jax.debug.callback(lambda bits: self.keys.append(int(bits)), jax.random.bits(key))
        return prepared * jnp.sum(params**2) / 2, stats + 1


def trainer_for(optimizer="vanilla", task=1, trigger=1.0, feed=HostFeed, share=1.0, **changes):
    """Six images, so two steps an epoch. Each has its label for its pixels."""
    pipeline = Pipeline(image_size=4, augment="none", mean=(0, 0, 0), std=(1, 1, 1))
    images = np.arange(6, dtype=np.uint8)[:, None, None, None] * np.ones((4, 4, 3), np.uint8)
    feed = feed(read(Split.of(images, np.arange(6))).splits[0], pipeline, Devices())
    setup = Setup(
        5,
        Reader(feed, 4, Progress(enabled=False)),
        RECIPE.model_copy(update=changes),
        OptimizerOptions(optimizer=optimizer, beta=0.8, trigger=trigger, share=share),
        choose_backend(Devices()),
        Progress(enabled=False),
    )
    return Trainer(Task(task, 0, 6), setup)


def fit(optimizer="vanilla", task=1, objective=None, **changes):
    trainer = trainer_for(optimizer, task, **changes)
    params, stats = trainer.fit(
        objective or Bowl(), jnp.ones(1), jnp.zeros(()), 1.0, np.arange(6), jax.random.key(task)
    )
    jax.effects_barrier()
    return float(params[0]), int(stats), total_cost(trainer.finished)


def test_cosine_and_constant_schedules():
    cosine = RECIPE.model_copy(update={"schedule": "cosine"})
    np.testing.assert_allclose(cosine.learning_rates(0), [0.1, 0.075, 0.025])
    assert RECIPE.model_copy(update={"schedule": "constant"}).learning_rates(3) == [0.1, 0.1]


@pytest.mark.parametrize(
    ("task", "rates", "decay"), [(0, [0.01, 0.01, 0.001], 0.05), (1, [0.1, 0.01], 0.01)]
)
def test_sam_over_sgd_with_coupled_decay(task, rates, decay):
    w, velocity = 1.0, 0.0
    for rate in np.repeat(rates, 2):
        velocity = 0.9 * velocity + (w + 0.05) + decay * w
        w -= rate * velocity
    assert fit("sam", task)[0] == pytest.approx(w, rel=1e-5)


def test_sam_on_a_quarter_of_each_batch():
    """The step climbs twice as far, except where the share's turn falls on padding.

    An epoch's second batch has two real rows of four, and the share takes row 1 of it, then row 3.
    """
    w, velocity = 1.0, 0.0
    for rate, climb in zip([0.1, 0.1, 0.01, 0.01], [0.1, 0.1, 0.1, 0], strict=True):
        velocity = 0.9 * velocity + (w + climb) + 0.01 * w
        w -= rate * velocity
    found, updates_of_statistics, cost = fit("sam", share=0.25)
    assert found == pytest.approx(w, rel=1e-5)
    assert (updates_of_statistics, cost.grad_evals) == (4, 5)


def test_adam():
    w, first, second = 1.0, 0.0, 0.0
    for t, rate in enumerate([0.1, 0.1, 0.01, 0.01], 1):
        g = 1.01 * w
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
        w -= rate * first / (1 - 0.9**t) / ((second / (1 - 0.999**t)) ** 0.5 + 1e-8)
    assert fit(base_optimizer="adam")[0] == pytest.approx(w, rel=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_gets_the_same_batches_and_is_billed_truly(optimizer):
    objective, plain = Bowl(), Bowl()
    _, updates_of_statistics, cost = fit(optimizer, objective=objective, epochs=5)
    fit(objective=plain, epochs=5)
    assert (cost.images, cost.steps, updates_of_statistics) == (30, 10, 10)
    assert cost.grad_evals == len(objective.keys)
    assert objective.labels == plain.labels and len(plain.labels) == 10
    assert set(objective.keys) == set(plain.keys) and len(set(plain.keys)) == 10


def test_later_tasks_reuse_the_compiled_step(caplog):
    objective = Bowl()
    with jax.log_compiles():
        for task in range(3):
            fit("turbo", task, objective, seed=task)
    assert objective.traces == 1
    assert caplog.text.count("XLA compilation of jit(train_chunk)") == 1


@pytest.mark.parametrize(("task", "plain_steps", "refreshes"), [(0, 4, 6), (2, 8, 3), (4, 12, 2)])
def test_turbo_is_told_the_task(task, plain_steps, refreshes):
    """Thirty steps, at intervals of 5, 9 and 13. A refresh costs 4, and a step after one 2."""
    cost = fit("turbo", task, trigger=None, epochs=15, first_epochs=15)[2]
    assert cost.grad_evals == 60 - plain_steps + 2 * refreshes


@pytest.mark.parametrize(("block_steps", "chunk_seconds"), [(256, 0), (3, 0), (3, 1e6)])
def test_chunks_and_blocks_change_no_step(block_steps, chunk_seconds, monkeypatch):
    objective = Bowl()
    expected = fit("turbo", objective=objective, trigger=0.0, epochs=7)
    labels, keys = objective.labels.copy(), objective.keys.copy()
    monkeypatch.setattr("cflat_jax.data.feeds._BLOCK_STEPS", block_steps)
    monkeypatch.setattr("cflat_jax.training.loop.CHUNK_SECONDS", chunk_seconds)
    assert fit("turbo", objective=objective, trigger=0.0, epochs=7)[:2] == expected[:2]
    assert (objective.labels, objective.keys) == (2 * labels, 2 * keys) and len(labels) == 14


def test_plain_first_task():
    assert fit("cflat", 0, plain_first_task=True)[2].grad_evals == 6
    assert fit("cflat", 1, plain_first_task=True)[2].grad_evals == 16


def test_divergence_stops_the_run():
    with pytest.raises(ExperimentError, match=r"diverged in task 2.*--lr"):
        fit(lr=1e20)


def test_further_schedules():
    quarter = RECIPE.model_copy(update={"schedule": "quarter-cosine", "epochs": 20})
    assert np.mean(quarter.learning_rates(1)) == pytest.approx(0.069, abs=5e-4)
    assert quarter.learning_rates(1)[:2] == [0.1, 0.1] and quarter.learning_rates(1, 1) == [0.1]
    fifths = RECIPE.model_copy(update={"milestone_factor": 0.2}).learning_rates(0)
    np.testing.assert_allclose(fifths, [0.02, 0.02, 0.004])


def test_a_phase_may_have_its_own_decay_and_the_plain_optimizer():
    trainer, arguments = trainer_for("sam", momentum=0), (jnp.ones(1), jnp.zeros(()), 1.0)
    params, _ = trainer.fit(
        Bowl(), *arguments, np.arange(6), jax.random.key(0), epochs=1, weight_decay=1, plain=True
    )
    assert (params[0], total_cost(trainer.finished).grad_evals) == (pytest.approx(0.8**2), 2)


@dataclasses.dataclass(frozen=True)
class Tally:
    """Its gradient is the mean label. It files each label, and that of the extra image beside it,
    at the row's note."""

    def prepare(self, frozen, batch, task):
        return None

    def loss(self, params, stats, prepared, batch, task, key):
        (other,) = batch.others or [batch]
        pairs = jnp.stack(
            [batch.labels, jnp.where(other.valid, 255 * other.images[:, 0, 0, 0], -1)]
        )
        return params * jnp.mean(batch.labels, where=batch.valid), pairs.T


def file_pairs(stats, pairs, batch):
    places = jnp.where(batch.valid, batch.notes, len(stats))
    return stats.at[places].set(pairs, mode="drop")


@pytest.mark.parametrize(("feed", "accumulate"), [(HostFeed, 1), (DeviceFeed, 3)])
def test_extras_arrive_with_their_steps_and_rows(feed, accumulate):
    trainer = trainer_for(feed=feed, accumulate=accumulate)
    batches, notes = trainer.batches(np.arange(6)), np.arange(16).reshape(4, 4)
    assert [sorted(epoch) for epoch in batches.reshape(2, 8)] == [[-1, -1, *range(6)]] * 2
    others = np.array([[-1] * 4, [5, 3, -1, -1], [1, 1, 2, 0], [4, -1, -1, -1]])
    arguments = 0.0, jnp.full((16, 2), -1.0), None, np.arange(6), jax.random.key(0)
    _, filed = trainer.fit(
        Tally(), *arguments, extras=Extras((others,), notes), next_stats=file_pairs
    )
    expected = np.stack([batches, np.where(batches < 0, -1, others)], -1)
    np.testing.assert_allclose(filed, expected.reshape(16, 2), atol=1e-5)


def test_mean_over_gradients_changes_and_counts_nothing():
    trainer = trainer_for("cflat")
    means = [batch[batch >= 0].mean() for batch in trainer.batches(np.arange(6), 1)]
    arguments = jnp.ones(()), jnp.zeros((1, 2)), None, np.arange(6), jax.random.key(0)
    found = trainer.mean_over_gradients(jnp.square, Tally(), *arguments)
    assert (
        found == pytest.approx(np.mean(np.square(means)))
        and total_cost(trainer.finished).steps == 0
    )
