"""The study in benchmarks/, at toy size."""

import concurrent.futures
import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest

from benchmarks.study import ledger
from benchmarks.study.images import Subset
from benchmarks.study.protocol import study
from benchmarks.study.settings import SETTINGS, Perceptron, Setting
from benchmarks.study.tables import tables
from cflat_jax.data.arrays import from_arrays
from cflat_jax.errors import ExperimentError
from cflat_jax.report.formats import markdown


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


def test_choices_follow_validation_and_no_run_is_repeated(tmp_path, monkeypatch):
    options = {"method": "replay", "backbone": Perceptron(16), "increment": 2, "epochs": 6}
    subset, arms = Subset("fashion", 2, train=16, scored=16, size=8), ("SGD", "SAM")
    toy = Setting(subset, options, (1e30, 0.02), (0.05,), arms, seeds=2, tuning_seeds=1)
    monkeypatch.setitem(SETTINGS, "toy", toy)
    # Another process would not know the new setting.
    monkeypatch.setattr(ledger, "_pool", concurrent.futures.ThreadPoolExecutor)
    first = ledger.Ledger(tmp_path, {"fashion": "digits"}, 1)
    found = study("toy", first)
    assert found["SAM"].options == {"optimizer": "sam", "lr": 0.02, "rho": 0.05}
    assert [score.gradients for arm in found.values() for score in arm.scores] == [1, 1, 2, 2]
    diverged = ledger.Job.of("toy", "validation", {"optimizer": "vanilla", "lr": 1e30}, 1000)
    assert math.isnan(first.scores([diverged])[0].avg)

    again = study("toy", ledger.Ledger(tmp_path, {"fashion": None}, 1))
    assert tables({"toy": again}) == tables({"toy": found})
    monkeypatch.setitem(SETTINGS, "toy", dataclasses.replace(toy, options=options | {"epochs": 1}))
    with pytest.raises(ExperimentError, match="still to do"):
        study("toy", ledger.Ledger(tmp_path, {"fashion": None}, 1))


def test_the_page_shows_the_saved_results():
    root = Path(__file__).parents[1]
    saved = ledger.Ledger(root / "benchmarks/study/results", {"fashion": None, "cifar": None}, 1)
    page = (root / "docs/study.md").read_text("utf-8")
    grids = [markdown(t).split("\n\n")[1] for t in tables({n: study(n, saved) for n in SETTINGS})]
    assert grids and [grid for grid in grids if grid not in page] == []
