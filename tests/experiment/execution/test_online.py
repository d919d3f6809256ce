"""The online and few-shot protocols."""

import math
from unittest import mock

import flax.linen as nn
import numpy as np
import pytest

from cflat_jax import extend
from cflat_jax.data.online import Arrivals
from cflat_jax.data.sources.arrays import from_arrays
from cflat_jax.data.stream import StreamOptions, build_stream
from cflat_jax.experiment import ExperimentError, compare, learn, load, report, run
from cflat_jax.methods.er_ace import rival_classes
from cflat_jax.storage import checkpoints
from cflat_jax.training.timer import CheckpointTimer
from cflat_jax.training.trainer import Trainer
from tests.runs import saved_checksums


def clusters(per_class, seed):
    labels = np.repeat(np.arange(6), per_class)
    noise = np.random.default_rng(seed).normal(0, 0.4, (len(labels), 6))
    return (np.eye(6)[labels] + noise).astype(np.float32), labels


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(12)(x)


DATA = clusters(31, 0), clusters(20, 1)
TASKS = {"data": DATA, "increment": 2, "class_order": "sorted", "progress": False}
TRAINED = TASKS | {"backbone": Dense(), "batch_size": 4, "momentum": 0.5, "lr": 0.03}


def arrivals(**options):
    options = StreamOptions(increment=2, class_order="sorted", online=True, **options)
    stream = build_stream(from_arrays(*DATA), options)
    return stream, Arrivals.of(stream, options, seed=0, batch_size=4)


def test_a_task_is_tested_after_whole_batches_and_at_its_end():
    stream, found = arrivals(tests_per_task=3)
    # A third of 62 images is 20.7.
    assert [len(given) for given in found.pauses(stream.tasks[1])] == [24, 44, 62]
    assert sorted(found.pauses(stream.tasks[1])[-1]) == [*range(62, 124)]
    stream, found = arrivals(tests_per_task=2, hide_tasks=True)
    assert [len(given) for given in found.pauses(stream.tasks[1])] == [96, 124]
    assert [len(given) for given in found.pauses(stream.tasks[2])] == [156, 186]


def test_blur_moves_the_expected_share_of_images_into_other_tasks():
    labels = np.repeat(np.arange(6), 3000)
    options = StreamOptions(increment=2, class_order="sorted", blur=0.1)
    stream = build_stream(from_arrays(*[(labels[:, None] * 1.0, labels)] * 2), options)
    order = Arrivals.of(stream, options, seed=0, batch_size=4).order
    assert sorted(order) == [*range(len(labels))]
    # An edge is crossed from each side by blur / √(2π) of a task.
    strangers = np.mean(labels[order[6000:12000]] // 2 != 1)
    assert strangers == pytest.approx(2 * 0.1 / math.sqrt(2 * math.pi), abs=0.01)


def test_er_ace_masks_old_classes_that_a_batch_lacks():
    labels = np.array([[2, 2, -1], [3, 0, 3], [2, 2, 2]])
    rivals = [np.flatnonzero(row).tolist() for row in rival_classes(labels, known=2, classes=5)]
    assert rivals == [[2, 3, 4], [0, 3, 4], [2, 3, 4]]


@pytest.mark.parametrize("protocol", [{}, {"blur": 0.3}], ids=["told", "blurred"])
def test_tests_change_no_weight_and_no_cost(protocol, tmp_path):
    """Momentum and Turbo's caches last through them."""
    options = TRAINED | protocol | {"optimizer": "steady"}
    rare = run(**options, tests_per_task=1, out=tmp_path / "rare")
    often = run(**options, tests_per_task=4, out=tmp_path / "often")
    assert saved_checksums(tmp_path / "rare") == saved_checksums(tmp_path / "often")
    assert (rare.images, rare.steps) == (186, 47 if protocol else 48)
    assert (often.images, often.steps, often.grad_evals) == (186, rare.steps, rare.grad_evals)

    arrived, accuracies = zip(*often.online_tests, strict=True)
    assert len(arrived) == 12 and arrived[-1] == 186 and sorted(set(arrived)) == [*arrived]
    assert [*accuracies[3::4]] == often.stage_accuracy == rare.stage_accuracy
    assert often.anytime == pytest.approx(np.mean(accuracies), abs=0.006)
    assert often.config["method"] == "er-ace" and often.last > 60


def test_hidden_tasks_reach_neither_the_method_nor_the_optimizer():
    class Watched(extend.Finetune):
        def learn(self, state, trainer, key):
            told.add((trainer.task, trainer.num_tasks))
            return super().learn(state, trainer, key)

    told = set()
    results = run(**TRAINED, method=Watched, hide_tasks=True)
    assert told == {((0, 0, 6), 1)} and results.task_sizes == [2, 2, 2]


def test_a_method_without_steps_reads_each_image_once_and_none_early():
    read = []
    each = Trainer.frozen_features

    def watched(trainer, function, indices):
        read.append(indices)
        return each(trainer, function, indices)

    with mock.patch.object(Trainer, "frozen_features", watched):
        online = run(**TASKS, method="simplecil", blur=0.3)
    assert sorted(np.concatenate(read)) == [*range(186)]
    assert np.cumsum([*map(len, read)]).tolist() == [count for count, _ in online.online_tests]
    assert online.last == run(**TASKS, method="simplecil").last


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [6, 17, 23])
@pytest.mark.parametrize("protocol", [{"online": True}, {"blur": 0.3}], ids=["told", "blurred"])
def test_online_run_resumes_to_the_same_bits(protocol, stop_at, tmp_path):
    options = TRAINED | protocol | {"optimizer": "steady"}
    whole = run(**options, out=tmp_path / "whole")
    save = checkpoints.save
    saves = []

    def save_then_stop(*arguments, **keywords):
        saves.append(None)
        if len(saves) == stop_at:
            save(*arguments, **keywords)
            raise KeyboardInterrupt

    with (
        mock.patch.object(CheckpointTimer, "is_due", lambda timer: True),
        mock.patch("cflat_jax.training.loop.CHUNK_SECONDS", 0),
        mock.patch.object(checkpoints, "save", save_then_stop),
        pytest.raises(KeyboardInterrupt),
    ):
        run(**options, out=tmp_path / "cut")
    resumed = run(**options, out=tmp_path / "cut", resume=True)
    assert saved_checksums(tmp_path / "cut") == saved_checksums(tmp_path / "whole")
    for field in ("online_tests", "accuracy_matrix", "images", "steps", "grad_evals"):
        assert getattr(resumed, field) == getattr(whole, field)


@pytest.mark.slow
@pytest.mark.usefixtures("nothing_timed")
def test_online_comparison_is_reported_and_its_model_learns_later(tmp_path):
    options = TRAINED | {"blur": 0.1, "optimizers": "vanilla", "out": tmp_path / "grid"}
    options["methods"] = "finetune,derpp,er-ace,probe,fecam"
    planned = compare(**options, dry_run=True).planned
    runs = compare(**options).runs
    assert [each.steps for each in planned] == [run.steps for (run,) in runs.values()]
    assert runs["er-ace/vanilla"][0].anytime > runs["finetune/vanilla"][0].anytime
    assert "Anytime" in report(tmp_path / "grid").read_text("utf-8")

    later = np.float32(np.random.default_rng(0).normal(-1, 0.2, (40, 6))), ["seventh"] * 40
    own = {"backbone": Dense(), "progress": False}
    learned = learn(tmp_path / "grid/er-ace/vanilla/seed-0", data=later, out=tmp_path / "b", **own)
    assert not learned.config["online"]
    assert load(tmp_path / "b", **own).predict(later[0][:1]) == ["seventh"]


class Twice(extend.Finetune):
    def learn(self, state, trainer, key):
        return super().learn(super().learn(state, trainer, key), trainer, key)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"online": True, "epochs": 2}, "--epochs cannot be 2"),
        ({"online": True, "head_init": "means"}, "--head-init cannot be means"),
        ({"online": True, "method": "icarl"}, "icarl cannot learn in one pass.*er-ace"),
        ({"blur": 0.1, "method": "lwf"}, "lwf cannot learn without being told the tasks"),
        ({"blur": 0.1, "hide_tasks": False}, "Leave out --no-hide-tasks"),
        ({"blur": 0.1, "online": False}, "are for --online"),
        ({"hide_tasks": True, "setting": "til"}, "--setting til needs the tasks"),
        ({"online": True, "method": Twice}, "may call `fit` once"),
        ({"shots": 5, "increment": "all"}, "there are none"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ExperimentError, match=message):
        run(**TRAINED | options)


def test_few_shots_are_taken_after_the_validation_split():
    options = StreamOptions(base_classes=4, increment=1, shots=3, validation=0.2)
    stream = build_stream(from_arrays(*DATA), options)
    assert np.bincount(stream.train.labels).tolist() == [25, 25, 25, 25, 3, 3]
    assert np.bincount(stream.test.labels).tolist() == [6] * 6


def test_few_shot_metrics_follow_from_nearest_means():
    results = run(**TASKS | {"increment": 1}, base_classes=4, shots=2, method="simplecil")
    (train, train_labels), (test, labels) = DATA
    means = [train[train_labels == c][: 31 if c < 4 else 2].mean(0) for c in range(6)]
    is_right = (test @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T).argmax(1) == labels
    base, novel = 100 * is_right[labels < 4].mean(), 100 * is_right[labels >= 4].mean()
    assert (results.old_accuracy, results.new_accuracy) == pytest.approx((base, novel), abs=0.006)
    assert results.harmonic_mean == pytest.approx(2 * base * novel / (base + novel), abs=0.02)
    assert results.performance_drop == round(results.stage_accuracy[0] - results.last, 2) > 0
