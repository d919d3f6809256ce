"""The study in benchmarks/, at toy size."""

import dataclasses
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.study import scores
from benchmarks.study.images import Subset
from benchmarks.study.protocol import study
from benchmarks.study.settings import SETTINGS, STEERED, Perceptron, Setting
from benchmarks.study.tables import tables
from cflat_jax.data.sources.arrays import from_arrays
from cflat_jax.data.sources.digits import load_digits
from cflat_jax.report.formats import markdown
from cflat_jax.training.loop import Diverged


def test_validation_images_are_neither_trained_nor_tested_on():
    # An image's grey is its number within its class, from 200 for test images.
    greys, labels = np.tile(np.arange(120), 10), np.repeat(np.arange(10), 120)
    images = np.broadcast_to(greys[:, None, None], (1200, 4, 4)).astype(np.uint8)
    dataset = from_arrays((images, labels), (images + 200, labels))
    subset = Subset("fashion", classes=4, train=100, scored=20, size=2)
    train, validation = subset.of(dataset, "validation", increment=2)
    test = subset.of(dataset, "test", increment=2)[1]
    found = [set(split[0].flat) for split in (train, validation, test)]
    assert found == [set(range(100)), set(range(100, 120)), set(range(200, 220))]

    noisy, clean = dataclasses.replace(subset, noise=0.2).of(dataset, "validation", increment=2)
    assert np.mean(noisy[1] != train[1]) == pytest.approx(0.2, abs=0.05)
    assert set(noisy[1][:200]) == set(train[1][:200]) and (clean[1] == validation[1]).all()


@pytest.mark.slow
def test_choices_follow_validation_and_no_run_is_repeated(tmp_path):
    options = {"method": "replay", "backbone": Perceptron(16), "increment": 2, "epochs": 6}
    subset = Subset("fashion", 2, train=16, scored=16, size=8)
    arms = "SGD", "Turbo", "SGD, Turbo's step length"
    toy = Setting(
        subset, options | {"trigger": None, "beta": 0.8}, (1e30, 0.02), (0.05,), arms, seeds=2
    )
    found = study(toy, load_digits().held_out(0.2, 0), tmp_path, None, {})
    assert [own[0].lr for own in found.values()] == pytest.approx(
        # Four of six steps reuse both terms: 1 + 4/6 · (0.2806 + 0.2106).
        [0.02, 0.02, 0.02 * 1.3275],
        rel=1e-3,
    )
    assert [score.seed for score in found["Turbo"]] == [0, 1]
    with mock.patch("cflat_jax.experiment.grid.attempt.execute", side_effect=Diverged):
        again = study(toy, load_digits().held_out(0.2, 0), tmp_path, None, {})
    np.testing.assert_equal(again, found)

    known = {"SGD": [score._replace(lr=0.03) for score in found["SGD"]]}
    more = dataclasses.replace(toy, options=options, arms=("SGD", STEERED))
    added = study(more, load_digits().held_out(0.2, 0), tmp_path / "more", None, known)
    assert added["SGD"] is known["SGD"] and [score.lr for score in added[STEERED]] == [0.03, 0.03]


def test_the_page_shows_the_saved_results():
    root = Path(__file__).parents[1]
    saved = {name: scores.read(root / f"benchmarks/study/results/{name}.csv") for name in SETTINGS}
    grids = [markdown(table).split("\n\n")[1].strip() for table in tables(saved)]
    page = (root / "docs/study.md").read_text("utf-8")
    assert grids and [grid for grid in grids if grid not in page] == []
