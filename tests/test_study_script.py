"""The study in benchmarks/, at toy size."""

import dataclasses
from pathlib import Path
from unittest import mock

import flax.linen as nn
import numpy as np
import pytest

from benchmarks.study import scores
from benchmarks.study.arms import QUARTER, SGD, STEERED
from benchmarks.study.averaging import Averaging
from benchmarks.study.images import Mixture, Subset
from benchmarks.study.networks import Perceptron
from benchmarks.study.protocol import Study
from benchmarks.study.settings import SETTINGS, Setting
from benchmarks.study.tables import tables
from benchmarks.study.tuning import Ladder, climb
from cflat_jax.data.sources.arrays import from_arrays
from cflat_jax.data.sources.digits import load_digits
from cflat_jax.experiment import load, run
from cflat_jax.report.formats import markdown
from cflat_jax.training.loop import Diverged
from tests.vectors import blobs


def numbered_images():
    """An image's grey is its number within its class, from 200 for test images."""
    greys, labels = np.tile(np.arange(120), 10), np.repeat(np.arange(10), 120)
    images = np.broadcast_to(greys[:, None, None], (len(greys), 4, 4)).astype(np.uint8)
    return from_arrays((images, labels), (images + 200, labels))


def test_validation_images_are_neither_trained_nor_tested_on():
    dataset = {"fashion": numbered_images()}
    subset = Subset("fashion", classes=4, train=100, scored=20, size=2)
    train, validation = subset.of(dataset, "validation", increment=2)
    test = subset.of(dataset, "test", increment=2)[1]
    found = [set(split[0].flat) for split in (train, validation, test)]
    assert found == [set(range(100)), set(range(100, 120)), set(range(200, 220))]

    noisy, clean = dataclasses.replace(subset, noise=0.2).of(dataset, "validation", increment=2)
    assert np.mean(noisy[1] != train[1]) == pytest.approx(0.2, abs=0.05)
    assert set(noisy[1][:200]) == set(train[1][:200]) and (clean[1] == validation[1]).all()


def test_a_data_set_that_comes_up_again_brings_other_classes():
    def greys_by_class(first):
        labels = np.repeat(np.arange(4), 3)
        images = np.broadcast_to(first + labels[:, None, None], (12, 2, 2)).astype(np.uint8)
        return from_arrays((images, labels), (images, labels))

    datasets = {"a": greys_by_class(0), "b": greys_by_class(100)}
    mixture = Mixture(("a", "b", "a"), train=1, scored=1, size=2)
    (images, labels), _ = mixture.of(datasets, "test", increment=2)
    greys = images[:, 0, 0, 0]
    assert labels.tolist() == [0, 1, 2, 3, 4, 5]
    assert sorted(greys[[0, 1, 4, 5]]) == [0, 1, 2, 3] and min(greys[2:4]) >= 100


def test_tuning_reaches_a_peak_that_needs_both_options_to_move():
    tried = []

    def score(point):
        tried.append((point["a"], point["b"]))
        return -((point["a"] - 5) ** 2) - (point["b"] - 1) ** 2

    ladder = Ladder(tuple(range(7)), 3)
    assert climb({"a": 3, "b": 3}, {"a": ladder, "b": ladder}, score) == {"a": 5, "b": 1}
    assert len(tried) == len(set(tried)) < 49


@pytest.mark.slow
def test_averaged_weights_are_the_mean_of_those_before_each_step(tmp_path):
    options = {"data": blobs(["ant", "bee"]), "backbone": nn.Dense(3), "method": Averaging}
    options |= {"increment": 2, "batch_size": 64, "schedule": "constant", "progress": False}

    def weights(epochs, averaged_steps):
        out = tmp_path / f"{epochs}-{averaged_steps}"
        results = run(**options, epochs=epochs, averaged_steps=averaged_steps, out=out)
        assert results.steps == epochs
        model = load(out, method=Averaging, backbone=nn.Dense(3))
        return model.features(np.eye(model.image_size))  # These are linear in the weights.

    first = weights(epochs=1, averaged_steps=9)
    after_one_step = weights(epochs=1, averaged_steps=0)
    assert np.abs(first - after_one_step).max() > 1e-3
    np.testing.assert_allclose(weights(2, 9), (first + after_one_step) / 2, atol=1e-6)


@pytest.mark.slow
def test_choices_follow_validation_and_no_run_is_repeated(tmp_path):
    toy = Setting(
        Subset("digits", 2, train=16, scored=16, size=8),
        {"method": "replay", "backbone": Perceptron(16), "increment": 2, "lr": 0.02},
        {"lr": Ladder((0.02, 1e30), 1e30), "rho": Ladder((0.05,), 0.05), "epochs": Ladder((6,), 6)},
        arms=(SGD, QUARTER),
        seeds=2,
        tuned_by_sgd=("lr", "epochs"),
        step_times={QUARTER: 2},
    )
    study = Study(toy, {"digits": load_digits().held_out(0.2, 0)}, tmp_path)
    found = dict(study.further_arms({}))
    assert found[SGD].options == {"lr": 0.02, "epochs": 6}
    assert found[QUARTER].options == {"lr": 0.02, "epochs": 3, "rho": 0.05}
    assert [score.seed for score in found[QUARTER].scores] == [0, 1]
    with mock.patch("cflat_jax.experiment.grid.attempt.execute", side_effect=Diverged):
        np.testing.assert_equal(dict(study.further_arms({})), found)

    known = {SGD: found[SGD]._replace(options={"lr": 0.03, "epochs": 2})}
    more = dataclasses.replace(study, setting=dataclasses.replace(toy, arms=(SGD, STEERED)))
    added = dict(more.further_arms(known))
    assert list(added) == [STEERED] and added[STEERED].options == known[SGD].options


def test_the_page_shows_the_saved_results():
    root = Path(__file__).parents[1]
    saved = {name: scores.read(root / f"benchmarks/study/results/{name}.csv") for name in SETTINGS}
    grids = [markdown(table).split("\n\n")[1].strip() for table in tables(saved)]
    page = (root / "docs/measurements/study.md").read_text("utf-8")
    assert grids and [grid for grid in grids if grid not in page] == []
