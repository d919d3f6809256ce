"""The study in benchmarks/, at toy size."""

import dataclasses
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.radius import protocol
from benchmarks.radius import tables as radius_tables
from benchmarks.radius.development import waves
from benchmarks.study import scores
from benchmarks.study.arms import CFLAT, SGD
from benchmarks.study.images import Subset
from benchmarks.study.networks import Perceptron
from benchmarks.study.protocol import Study
from benchmarks.study.settings import SETTINGS, Setting
from benchmarks.study.tables import tables
from benchmarks.study.tuning import Ladder, climb
from cflat_jax.data.sources.arrays import from_arrays
from cflat_jax.data.sources.digits import load_digits
from cflat_jax.report.formats import markdown
from cflat_jax.training.loop import Diverged


def numbered_images():
    """An image's grey is its number within its class, from 200 for test images."""
    greys, labels = np.tile(np.arange(120), 10), np.repeat(np.arange(10), 120)
    images = np.broadcast_to(greys[:, None, None], (len(greys), 4, 4)).astype(np.uint8)
    return from_arrays((images, labels), (images + 200, labels))


def test_validation_images_are_neither_trained_nor_tested_on():
    dataset = numbered_images()
    subset = Subset("fashion", classes=4, train=100, scored=20, size=2)
    train, validation = subset.of(dataset, "validation", increment=2)
    test = subset.of(dataset, "test", increment=2)[1]
    found = [set(split[0].flat) for split in (train, validation, test)]
    assert found == [set(range(100)), set(range(100, 120)), set(range(200, 220))]

    noisy, clean = dataclasses.replace(subset, noise=0.2).of(dataset, "validation", increment=2)
    assert np.mean(noisy[1] != train[1]) == pytest.approx(0.2, abs=0.05)
    assert set(noisy[1][:200]) == set(train[1][:200]) and (clean[1] == validation[1]).all()


def test_tuning_reaches_a_peak_that_needs_both_options_to_move():
    tried = []

    def score(point):
        tried.append((point["a"], point["b"]))
        return -((point["a"] - 5) ** 2) - (point["b"] - 1) ** 2

    ladder = Ladder(tuple(range(7)), 3)
    assert climb({"a": 3, "b": 3}, {"a": ladder, "b": ladder}, score) == {"a": 5, "b": 1}
    assert len(tried) == len(set(tried)) < 49


@pytest.mark.slow
def test_choices_follow_validation_and_no_run_is_repeated(tmp_path):
    toy = Setting(
        Subset("digits", 2, train=16, scored=16, size=8),
        {"method": "replay", "backbone": Perceptron(16), "increment": 2, "epochs": 6},
        {"lr": Ladder((0.02, 1e30), 1e30), "rho": Ladder((0.05,), 0.05)},
        seeds=2,
    )
    study = Study(toy, load_digits().held_out(0.2, 0), tmp_path)
    found = dict(study.further_arms({}))
    assert found[SGD].options == {"lr": 0.02}
    assert found[CFLAT].options == {"lr": 0.02, "rho": 0.05}
    assert [score.seed for score in found[CFLAT].scores] == [0, 1]
    with mock.patch("cflat_jax.experiment.grid.attempt.execute", side_effect=Diverged):
        np.testing.assert_equal(dict(study.further_arms({})), found)

    added = dict(study.further_arms({SGD: found[SGD]._replace(options={"lr": 0.03})}))
    assert list(added) == [CFLAT] and added[CFLAT].options == {"lr": 0.03, "rho": 0.05}


@pytest.mark.slow
def test_sweep_chooses_by_validation_and_no_run_is_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "OURS", {"SAM": protocol.OURS["SAM"]})
    monkeypatch.setattr(protocol, "_SHRINKAGES", (0,))
    problem, file = dataclasses.replace(waves(1, noise=0), steps=16), tmp_path / "runs.csv"
    protocol.complete(problem, 2, True, file)
    runs = protocol.read(file)
    best = min((run for run in runs if run.arm == "trial"), key=lambda run: run.score)
    assert [run.length for run in runs if run.arm == "Sweep"] == [best.length] * 2
    found = radius_tables.Found(runs, is_error=True)
    plain, ours = (np.mean([r.score for r in runs if r.arm == arm]) for arm in ("AdamW", "SAM"))
    assert found.gain("SAM").mean == pytest.approx(100 * (1 - ours / plain))
    assert (found.gradients("Sweep"), found.gradients("SAM")) == (3.875, 2)
    protocol.complete(dataclasses.replace(problem, init=None), 2, True, file)
    assert protocol.read(file) == runs


def test_the_page_shows_the_saved_results():
    root = Path(__file__).parents[2]
    saved = {name: scores.read(root / f"benchmarks/study/results/{name}.csv") for name in SETTINGS}
    made = [*tables(saved), *radius_tables.tables(root / "benchmarks/radius/results")]
    grids = [markdown(table).split("\n\n")[1].strip() for table in made]
    page = (root / "docs/measurements/study.md").read_text("utf-8")
    assert grids and [grid for grid in grids if grid not in page] == []
