"""Probabilities, unknown images, and predicting within a task."""

import itertools
import json

import numpy as np
import pytest
import scipy.special
import sklearn.datasets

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


def cloud(sizes, seed, spreads=None, shots=1, separation=0.25):
    """Classes in 200 dimensions. Each scene is seen `shots` times, with little change."""
    centres = separation * np.random.default_rng(0).normal(size=(len(sizes), 200)) + 0.5
    rng = np.random.default_rng([1, seed])
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.array(spreads or [1] * len(sizes))[labels, None] * rng.normal(
        size=(len(labels), 200)
    )
    rows = np.repeat(centres[labels] + noise, shots, 0)
    return rows + 0.2 * rng.normal(size=rows.shape), np.repeat(labels, shots)


def trained_on(data, out):
    results = run(data=data, class_order="sorted", out=out, progress=False)
    way = results if results.predicts_by == "classifier" else results.nearest_mean
    return load(out), way.last, results


def by_class(hits, labels):
    return 100 * np.bincount(labels, hits) / np.bincount(labels)


@pytest.mark.parametrize("shots", [2, 4])
def test_estimate_and_threshold_hold_with_bursts_of_shots(shots, tmp_path):
    data = cloud([40] * 6, 0, shots=shots, separation=0.17)
    model, estimate, results = trained_on(data, tmp_path)
    found = evaluate(model, cloud([300] * 6, 1, separation=0.17))
    assert found.accuracy < 75 and estimate == pytest.approx(found.accuracy, abs=5)
    assert found.known_rejected < 10 and results.near_copies == 240 * (shots - 1)


def test_small_classes_are_served_and_kept(tmp_path, capsys):
    rows, labels = cloud([30, 30, 30, 1, 1, 3], 0, separation=0.5)
    np.savez(tmp_path / "data.npz", x=rows, y=labels)
    assert main(["run", f"--data={tmp_path}/data.npz", f"--out={tmp_path}/run"]) == 0
    said = " ".join("".join(capsys.readouterr()).split())
    assert "on 4 of 6 classes" in said and "for lack of a second scene" in said
    assert "take them for equally common" in said

    fresh, truth = cloud([200] * 6, 1, separation=0.5)
    means = np.array([rows[labels == label].mean(0) for label in range(6)])
    nearest = (fresh @ means.T / np.linalg.norm(means, axis=1)).argmax(1)
    names = load(tmp_path / "run").predict(fresh)
    ours, theirs = (by_class(found == truth, truth) for found in (np.array(names, int), nearest))
    assert (ours[3:] >= theirs[3:]).all() and ours[:3].min() > 90
    assert by_class(load(tmp_path / "run").classify(fresh).is_known, truth).min() >= 90


def test_digit_is_no_worse_for_having_large_neighbours(tmp_path):
    rows, labels = sklearn.datasets.load_digits(return_X_y=True)
    recalls = np.zeros((5, 2))
    for seed, (column, others) in itertools.product(range(5), enumerate((30, 3))):
        order = np.random.default_rng(seed).permutation(len(rows))
        groups = [order[labels[order] == digit] for digit in range(10)]
        taken = np.concatenate([g[: 3 if n == 2 else others] for n, g in enumerate(groups)])
        model, *_ = trained_on((rows[taken], labels[taken]), tmp_path / f"{seed}-{others}")
        recalls[seed, column] = np.mean(np.array(model.predict(rows[groups[2][3:]])) == "2")
    beside_large, beside_small = recalls.mean(0)
    assert beside_large > beside_small - 0.03


def test_small_and_varied_class_is_rejected_as_seldom_as_the_others(tmp_path):
    spreads = [0.5, 0.5, 1]
    model, *_ = trained_on(cloud([200, 200, 10], 0, spreads, separation=1), tmp_path)
    fresh, truth = cloud([1000] * 3, 1, spreads, separation=1)
    for strictness in (0.05, 0.2):
        rejected = by_class(~model.classify(fresh, reject=strictness).is_known, truth)
        assert (
            rejected[:2] == pytest.approx(100 * strictness, abs=5)
            and rejected[2] < 200 * strictness
        )


def test_probabilities_hold_if_the_classes_are_equally_common(tmp_path):
    model, *_ = trained_on(cloud([1000, 40], 0, separation=0.15), tmp_path)
    found = evaluate(model, cloud([2000, 2000], 1, separation=0.15))
    assert found.accuracy < 95 and found.confidence == pytest.approx(found.accuracy, abs=5)


def test_vectors_of_absurd_lengths_are_unknown(tmp_path):
    rows, _ = data = blobs(NAMES, spread=1.5)
    model, *_ = trained_on(data, tmp_path)
    assert model.classify(rows).is_known.mean() > 0.9
    for factor in (0, 1e-6, 1e6, 1e25):
        assert set(model.predict(rows * factor, reject=True)) == {None}


def test_strictness_at_the_command_line(tmp_path, capsys):
    run(data=blobs(NAMES), out=tmp_path, progress=False)
    np.save(file := tmp_path / "rows.npy", blobs(NAMES, 50, seed=1)[0])
    counts = []
    for words in (["--reject", "0.01", file], ["--reject", file], [file, "--reject=0.4"]):
        assert main(["predict", str(tmp_path), *map(str, words)]) == 0
        counts.append(capsys.readouterr().out.count("\tunknown\n"))
    assert counts[0] < counts[1] < 25 and 55 < counts[2] < 105
    for value, message in (("0.001", "needs 999 held-out"), ("5", "--reject cannot be")):
        assert main(["predict", str(tmp_path), str(file), "--reject", value]) == 2
        assert message in capsys.readouterr().err


def test_class_names_cannot_pass_for_a_rejection_or_break_the_columns(tmp_path, capsys):
    names = ["unknown", "a\tb", '"x']
    run(data=blobs(names), out=tmp_path, progress=False)
    np.save(file := tmp_path / "rows.npy", blobs([*names, "stranger"], 1, spread=0)[0])
    assert main(["predict", str(tmp_path), str(file), "--reject"]) == 0
    *known, rejected = (line.split("\t")[1] for line in capsys.readouterr().out.splitlines())
    assert [*map(json.loads, known)] == names and rejected == "unknown"
    assert main(["predict", str(tmp_path), str(file), "--reject", "--csv"]) == 0
    assert [line.split(",")[1] for line in capsys.readouterr().out.splitlines()[1:]] == [*"1110"]


def test_split_of_copies_measures_no_forgetting():
    data = blobs(NAMES)
    results = run(data=(data, data), method="simplecil", progress=False)
    assert np.isnan([results.last, results.forgetting]).all()
