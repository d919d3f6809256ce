"""Probabilities, unknown images, and predicting within a task."""

import json

import numpy as np
import pytest
import scipy.special

from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, evaluate, load, run
from cflat_jax.experiment.calibration import HeldOut, calibrated, calibration_error, thresholds
from tests.vectors import blobs

NAMES = ["ant", "bee", "cat", "dog"]


def test_temperature_recovers_the_one_that_made_the_labels():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(5000, 4))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert calibrated(HeldOut.of(7 * logits - 100, truth)).temperature == pytest.approx(7, rel=0.06)


def test_few_images_without_a_mistake_do_not_make_it_certain():
    fitted = calibrated(HeldOut.of(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)))
    assert scipy.special.expit(1 / fitted.temperature) == pytest.approx(9 / 10, abs=1e-3)
    assert thresholds(fitted, 0.05) is None


@pytest.mark.parametrize("strictness", [0.01, 0.05, 0.2])
def test_each_class_gets_the_quantile_of_its_own_scores(strictness):
    truth = np.arange(40_000) % 2
    centres, spreads = np.array([-5, -50]), np.array([1, 10])
    scores = centres + spreads * np.random.default_rng(0).normal(size=(len(truth), 2))
    found = thresholds(calibrated(HeldOut.of(scores, truth)), strictness)
    np.testing.assert_allclose(
        (found - centres) / spreads, scipy.special.ndtri(strictness), atol=0.06
    )


def test_calibration_error():
    # Three at 0.9 of which two are right, and one at 0.55 which is right.
    found = calibration_error(np.array([0.9, 0.9, 0.9, 0.55]), np.array([1, 1, 0, 1]))
    assert found == pytest.approx(100 * (0.7 + 0.45) / 4)


@pytest.mark.parametrize("method", ["probe", "simplecil"])
def test_probabilities_and_threshold_hold_on_fresh_data(method, tmp_path):
    run(data=blobs(NAMES, 500, spread=1.5), method=method, out=tmp_path, progress=False)
    found = evaluate(load(tmp_path), blobs(NAMES, 1000, seed=1, spread=1.5))
    assert 70 < found.accuracy < 97 and found.calibration_error < 3
    assert found.confidence == pytest.approx(found.accuracy, abs=3)
    assert found.known_rejected == pytest.approx(5, abs=2.5) and found.unknown_rejected is None


def test_unknown_is_printed_and_counted(tmp_path, capsys):
    run(data=blobs(NAMES), out=tmp_path, progress=False)
    model = load(tmp_path)
    rows, labels = blobs(["cat", "stranger"], 40, seed=1)
    names = model.predict(rows, reject=True)
    assert set(names[40:]) == {None} and names.count("cat") >= 34
    found = evaluate(model, (rows, labels))
    assert (found.known_rejected, found.unknown_rejected) == (2.5 * names[:40].count(None), 100)

    np.save(file := tmp_path / "two.npy", rows[[names.index("cat"), 40]])
    assert main(["predict", str(tmp_path), str(file), "--reject"]) == 0
    known, unknown = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    assert known[:2] == [f"{file}:0", "cat"] and 0.9 < float(known[2]) <= 1
    assert unknown == [f"{file}:1", "unknown"]
    assert main(["predict", str(tmp_path), str(file), "--reject", "--json"]) == 0
    assert [each["unknown"] for each in json.loads(capsys.readouterr().out)] == [False, True]


def test_too_few_images_to_reject_any(tmp_path):
    run(data=blobs(NAMES, 1), out=tmp_path, progress=False)
    rows, labels = blobs(NAMES, 2, seed=1)
    assert load(tmp_path).predict(rows) == labels.tolist()
    with pytest.raises(ExperimentError, match="needs 19 held-out images"):
        load(tmp_path).predict(rows, reject=True)


def test_run_with_known_tasks_predicts_and_evaluates_within_one(tmp_path):
    """The second task's classes look just like the first's."""
    options = {"setting": "til", "class_order": "sorted", "method": "simplecil", "progress": False}
    rows = np.concatenate([blobs(NAMES[:2], seed=seed)[0] for seed in range(4)])
    labels = np.repeat(NAMES, 30)
    run(data=(rows[:120], labels), out=tmp_path, **options)
    model = load(tmp_path)
    assert [model.predict(rows[0], task=task) for task in (1, 2)] == [["ant"], ["cat"]]
    assert evaluate(model, (rows[120:], labels)).accuracy == 100
    assert len(set(model.predict(rows[:30], task="all"))) == 2
    for task in (None, 3):
        with pytest.raises(ExperimentError, match=r"--task: one of 1 \(ant, bee\), 2 \(cat, dog\)"):
            model.predict(rows, task=task)
