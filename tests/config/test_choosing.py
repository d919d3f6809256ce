"""What a run does with someone's own data when they give no options."""

import json
import math

import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.config import choosing
from cflat_jax.experiment import Results, evaluate, learn, load, run
from cflat_jax.experiment.metrics import better_way
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.storage import learned
from cflat_jax.storage.results import Stage
from tests.images import write_folder
from tests.models.checkpoints import save, timm_vit
from tests.vectors import blobs


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A folder without splits. A tiny checkpoint stands in for the default one."""
    (weights := tmp_path / "weights").mkdir()
    monkeypatch.setattr(choosing, "_BACKBONE", save(weights, timm_vit()))
    (weights / "preprocessor_config.json").write_text(json.dumps({"size": 8}))
    return write_folder(tmp_path / "photos", classes=6, train=10, patterned=True) / "train"


def planned(preset=None, **options):
    return Planner(preset, Progress(False)).plan(options, is_alone=True).manifest.config


def test_learns_from_every_image_in_one_task_and_says_what_it_chose(photos, tmp_path, capsys):
    for file in sorted((photos / "class00").iterdir())[1:]:
        file.unlink()
    out = tmp_path / "out"
    assert main(["run", "--data", str(photos), "--out", str(out)]) == 0
    printed, said = capsys.readouterr()
    (line,) = (line for line in said.splitlines() if line.startswith("chosen"))
    assert "--method probe" in line and "--backbone" in line
    assert "no image to be tested on: class00" in said and "cross-validated" in printed

    results = Results.load(out)
    assert (results.task_sizes, results.last, results.steps) == ([6], 100, 0)
    assert sorted(np.bincount(learned.load(out).trained.labels)) == [1, 10, 10, 10, 10, 10]
    assert evaluate(load(out), photos.parent).accuracy == 100


def test_estimate_is_honest_on_noise_even_with_copies():
    """A model that had seen the scored rows, or their copies, would be right on nearly all."""
    rows = np.random.default_rng(0).normal(size=(90, 200)).repeat(2, 0)
    results = run(data=(rows, np.arange(90).repeat(2) % 3), progress=False)
    assert results.is_cross_validated and 15 < results.last < 50


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("probe", "all", "vanilla")),
        ({"increment": 2, "seed": 3}, ("probe", 2, "vanilla")),
        ({"epochs": 2}, ("icarl", "all", "vanilla")),
        ({"rho": 0.1}, ("icarl", "all", "turbo")),
        ({"method": "replay", "backbone": "resnet4"}, ("replay", 2, "vanilla")),
        ({"backbone": "resnet4", "k": 3}, ("icarl", 2, "turbo")),
        ({"image_size": 8}, ("icarl", 2, "vanilla")),
        ({"data": "digits"}, ("icarl", 2, "vanilla")),
    ],
)
def test_only_what_was_not_asked_for_is_chosen(photos, options, expected):
    config = planned(**{"data": photos} | options)
    assert (config["method"], config["increment"], config["optimizer"]) == expected


def test_the_papers_presets_keep_turbo():
    small = {"backbone": "vit2", "image_size": 8, "data": "digits", "increment": 2}
    assert planned("cifar100-ease", **small)["optimizer"] == "turbo"


def test_one_of_turbos_options_asks_for_it_in_learn_too(tmp_path):
    run(data=blobs(["a", "b"]), method="replay", epochs=1, out=tmp_path, progress=False)
    later = learn(tmp_path, data=blobs(["c", "d"]), rho=0.1, progress=False)
    assert (Results.load(tmp_path).config["optimizer"], later.config["optimizer"]) == (
        "vanilla",
        "turbo",
    )


@pytest.mark.parametrize(
    ("nearest", "is_cross_validated", "way"),
    [
        ([90, 71], True, "nearest-mean"),
        ([80, 80], True, "classifier"),
        ([95, 60], True, "classifier"),
        ([90, math.nan], True, "classifier"),
        ([90, math.nan], False, "nearest-mean"),
    ],
)
def test_better_way_counts_every_class_alike(nearest, is_cross_validated, way):
    stages = (Stage(pooled=each[0], by_task=[], by_class=each) for each in ([80, 80], nearest))
    assert better_way(*stages, is_cross_validated) == way


def test_saved_model_predicts_in_the_way_that_the_run_chose(tmp_path):
    rows, _ = data = blobs(["a", "b"])
    results = run(data=data, predict_by="nearest-mean", out=tmp_path, progress=False)
    model = load(tmp_path)
    assert results.predicts_by == model.by == "nearest-mean"
    np.testing.assert_array_equal(model.scores(rows), model.scores(rows, by="nearest-mean"))
    assert not np.allclose(model.scores(rows), model.scores(rows, by="classifier"))


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"share": 0.5}, "chosen for --share: --optimizer turbo"),
        ({"rho": 0.01}, "chosen for --rho: --optimizer turbo --precision float32"),
        ({"milestones": (3,)}, "chosen for --milestones: --schedule step"),
        ({"blur": 1}, "chosen for --blur: --hide-tasks --method er-ace --online"),
        ({"share": 0.5, "optimizer": "sam"}, None),
    ],
)
def test_one_line_says_what_an_option_has_chosen(options, line, capsys, nothing_timed):
    run(**options, max_classes=4, dry_run=True)
    said = [each for each in capsys.readouterr().err.splitlines() if each.startswith("chosen")]
    assert said == ([line] if line else [])
