"""`learn` on data that has changed, and `forget`. An image is known by its content."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, Results, evaluate, forget, learn, load, run, strip
from cflat_jax.storage import learned
from tests.images import write_folder
from tests.vectors import blobs, by_name

NAMES = ["apple", "cat", "lion", "rose"]
ROWS, LABELS = blobs(NAMES)
FRESH, FRESH_LABELS = blobs(NAMES, seed=1)
ALL = {"increment": "all", "class_order": "sorted", "test_fraction": 0, "progress": False}
SUMS = {"probe": {}, "simplecil": {}, "ranpac": {"projection_size": 40}}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first(method="probe", data=(ROWS, LABELS), out="first", **options):
    return run(data=data, method=method, out=out, **ALL | SUMS.get(method, {}) | options)


def called(old, new, labels=LABELS):
    return np.where(labels == old, new, labels)


@pytest.mark.parametrize("method", ["probe", "finetune"])
def test_renamed_class_stays_one_class(method):
    first(method, test_fraction=0.2, epochs=2)
    later = learn("first", data=(ROWS, called("lion", "big_cat")), out="later", progress=False)
    assert later.changes.renamed == {"lion": "big_cat"} and not later.changes.new_classes
    assert (later.last, later.steps) == (Results.load("first").last, 0)
    assert load("later").class_names == ["apple", "cat", "big_cat", "rose"]
    np.testing.assert_array_equal(load("later").scores(FRESH), load("first").scores(FRESH))


@pytest.mark.parametrize("method", SUMS)
def test_relabelled_images_count_only_for_their_new_class(method):
    wrong = np.where(np.arange(len(ROWS)) < 10, "rose", LABELS)
    first(method, data=(ROWS, wrong))
    later = learn("first", data=(ROWS, LABELS), out="later", progress=False)
    assert later.changes.relabelled == [("rose", "apple", 10)] and not later.changes.new_images
    first(method, out="right")
    expected = by_name(load("right"), FRESH)
    np.testing.assert_allclose(by_name(load("later"), FRESH), expected, rtol=1e-3, atol=1e-3)
    assert np.bincount(learned.load(load("later")._run.folder).trained.labels).tolist() == [30] * 4


def test_relabelled_exemplar_is_found_although_it_was_stored_smaller(tmp_path):
    data = write_folder(tmp_path / "data", classes=2, train=4, test=1, size=40)
    options = {"backbone": "resnet4", "image_size": 8, "epochs": 1, "class_order": "sorted"}
    run(data=data, method="replay", out="first", progress=False, **options)
    (data / "train/class00/000.png").rename(data / "train/class01/moved.png")
    learn("first", data=data, out="later", progress=False)
    assert np.bincount(learned.load(tmp_path / "later").exemplars.labels).tolist() == [3, 5]


def test_class_that_was_merged_into_another_is_forgotten():
    first()
    later = learn("first", data=(ROWS, called("lion", "cat")), out="later", progress=False)
    assert (later.changes.relabelled, later.changes.forgotten) == ([("lion", "cat", 30)], ["lion"])
    assert load("later").predict(FRESH) == called("lion", "cat", FRESH_LABELS).tolist()


def test_swapped_names():
    first("simplecil")
    swapped = {"cat": "lion", "lion": "cat"}
    learn("first", data=(ROWS, [swapped.get(n, n) for n in LABELS]), out="later", progress=False)
    assert load("later").predict(FRESH) == [swapped.get(name, name) for name in FRESH_LABELS]


def test_dry_run_shows_all_kinds_and_absent_images_stay_learned(tmp_path, capsys):
    first()
    labels = called("lion", "big_cat")
    labels[:2] = "cat"
    more, more_labels = blobs(["cat", "pear"], count=3, seed=2)
    rows = np.concatenate([ROWS[:90], more, ROWS[30:31]])  # Without the roses; a cat twice.
    np.savez("now.npz", embeddings=rows, labels=[*labels[:90], *more_labels, "pear"])
    assert main(["learn", "first", "--data", "now.npz", "--dry-run", "--out", "later"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "New classes: pear (4).",
        "New images of known classes: cat (3).",
        "Renamed: lion to big_cat.",
        "Relabelled: 2 from apple to cat.",
        "Gone from the data, but still learned until you give --sync: rose (30).",
        "Now in a second class too: 1 known image.",
        "Nothing was written.",
    ]
    assert not (tmp_path / "later").exists()
    later = learn("first", data="now.npz", out="later", progress=False)
    assert later.changes == learn("first", data="now.npz", dry_run=True)
    assert later.changes == Results.load("later").changes
    assert set(load("later").predict(FRESH[90:])) == {"rose"} and later.old_accuracy > 95


def test_spellings_are_one_class_in_run_learn_and_evaluate(capsys):
    names = ["Caf\u00e9", "cat", "A", "a"]
    rows, labels = blobs(names)
    labels[30:35] = "Cat "
    assert run(data=(rows, labels), out="first").class_order == run(data=blobs(names)).class_order
    assert capsys.readouterr().err.count("'cat' and 'Cat '") == 1
    more, _ = blobs(names[:2], seed=1)
    later = learn("first", data=(more, np.repeat(["cafe\u0301", "\ufeffcat "], 30)), progress=False)
    assert sorted(later.class_names) == sorted(names)
    assert evaluate(load("first"), (more, np.repeat(["CAF\u00c9", " cat"], 30))).accuracy == 100
    assert len(run(data=(rows, labels), exact_names=True, progress=False).class_names) == 5


def test_folders_that_differ_in_case_are_one_class(tmp_path):
    data = write_folder(tmp_path / "data", classes=3, train=2, test=1)
    for split in ("train", "test"):
        (data / split / "class02").rename(data / split / "CLASS01")
    found = run(data=data, method="simplecil", backbone="vit1", image_size=8, progress=False)
    assert sorted(map(str.lower, found.class_names)) == ["class00", "class01"]


def test_copies_of_training_images_are_not_scored(capsys):
    noise = np.random.default_rng(0).normal(size=(120, 300))
    labels = np.arange(120) % 3
    data = (noise[:30], labels[:30]), (noise, labels)
    honest = run(data=data, method="simplecil", increment="all", out="first")
    assert "30 test images are copies of training images, and are not" in capsys.readouterr().err
    flattered = run(data=data, method="simplecil", increment="all", keep_copies=True)
    assert flattered.last == pytest.approx((30 * 100 + 90 * honest.last) / 120, abs=0.01)
    evaluation = evaluate(load("first"), data)
    assert evaluation.accuracy == honest.last and "30 images that the run" in evaluation.notes[0]


def test_old_tasks_are_not_measured_on_some_of_their_classes():
    first("simplecil", test_fraction=0.2)
    options = {"data": blobs(["pear", "plum"]), "progress": False}
    assert learn("first", old_data=(FRESH[:60], FRESH_LABELS[:60]), **options).old_accuracy is None
    assert learn("first", old_data=(FRESH, FRESH_LABELS), **options).old_accuracy == 100


@pytest.mark.parametrize("method", SUMS)
def test_forgetting_equals_never_having_learned(method):
    first(method)
    results = forget("first", "LION ", out="less", progress=False)
    never = first(method, data=(ROWS[LABELS != "lion"], LABELS[LABELS != "lion"]), out="never")
    ours, theirs = load("less"), load("never")
    assert ours.class_names == theirs.class_names and not results.changes.still_in_weights
    np.testing.assert_allclose(ours.scores(FRESH), theirs.scores(FRESH), rtol=1e-4, atol=1e-4)
    assert results.changes.lines() == ["Forgotten: lion."]
    assert run(out="less", resume=True).changes == results.changes
    np.testing.assert_equal(results.class_accuracy, never.class_accuracy)
    if method == "probe":
        np.testing.assert_allclose(
            ours.probabilities(FRESH), theirs.probabilities(FRESH), atol=1e-4
        )


@pytest.mark.parametrize("method", ["icarl", "derpp", "joint"])
def test_forgotten_class_leaves_no_image_and_can_be_learned_anew(method, tmp_path, capsys):
    np.savez("data.npz", x=ROWS, y=LABELS)
    first(method, data="data.npz", epochs=10, test_fraction=0.2)
    assert main(["forget", "first", "cat", "--out", "less", "--quiet"]) == 0
    assert "its weights were trained on cat" in capsys.readouterr().out
    kept = learned.load(tmp_path / "less").exemplars
    kept_rows = {kept.image(index).tobytes() for index in range(len(kept))}
    assert kept_rows and not kept_rows & {row.tobytes() for row in ROWS[LABELS == "cat"]}
    assert Results.load("less").last == 100 and "cat" not in load("less").predict(FRESH)

    learn("less", data=blobs(["cat", "pear"], seed=5), relearn="cat", out="again", progress=False)
    assert load("again").class_names == ["apple", "lion", "rose", "cat", "pear"]
    assert np.mean(load("again").predict(FRESH) == FRESH_LABELS) > 0.9


def test_forgetting_in_every_domain(tmp_path):
    data = write_folder(tmp_path / "a", classes=3, train=3, test=1, patterned=True)
    shutil.copytree(data, tmp_path / "both/a")
    for file in data.rglob("*.png"):
        Image.open(file).point(lambda level: level // 2).save(file)
    shutil.copytree(data, tmp_path / "both/b")
    run(data="both", method="simplecil", backbone="vit1", image_size=8, out="first", progress=False)
    assert forget("first", ["class00"], out="less", progress=False).last == 100
    assert load("less").class_names == ["class01", "class02"]


def test_refusals():
    first()
    for classes, message in (("lyon", "Did you mean lion"), (NAMES[1:], "Fewer than two")):
        with pytest.raises(ExperimentError, match=message):
            forget("first", classes, out="less")
    with pytest.raises(ExperimentError, match="stay as it is"):
        forget("first", "lion", out="first")
    strip("first", "shared")
    assert load("shared").predict(FRESH) == FRESH_LABELS.tolist()
    with pytest.raises(ExperimentError, match="stripped of the features"):
        learn("shared", data=blobs(["pear"]), progress=False)
