"""A model follows its folder: `learn --sync`, in place too, and classes that stay forgotten."""

import errno
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, Results, forget, learn, load, run
from cflat_jax.storage import checkpoints, files, learned
from tests.experiment.planning.test_asking import files as files_in
from tests.images import write_folder
from tests.vectors import blobs, by_name

NAMES = ["apple", "cat", "lion", "rose"]
ROWS, LABELS = blobs(NAMES, spread=1)
FRESH, _ = blobs([*NAMES, "pear"], seed=1)
QUIET = {"progress": False}
WHOLE = QUIET | {"test_fraction": 0}
UNTRAINED = [
    {"method": "probe"},
    {"method": "simplecil"},
    {"method": "fecam"},
    {"method": "anacp", "projection_size": 40, "samples_per_class": 20},
    {"method": "ranpac", "projection_size": 40},  # It sums, as the rows are more than that.
    {"method": "ranpac", "projection_size": 400},
]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_model(ours, theirs):
    assert sorted(load(ours).class_names) == sorted(load(theirs).class_names)
    np.testing.assert_allclose(*(by_name(load(n), FRESH) for n in (ours, theirs)), 1e-3, 1e-4)


@pytest.mark.parametrize("options", UNTRAINED, ids=lambda options: options["method"])
def test_any_chain_equals_one_run_on_the_final_data(options):
    pears, pear_labels = blobs(["pear"], 7)
    run(data=(ROWS[:89], LABELS[:89]), out="a", **options, **WHOLE)
    learn("a", data=(ROWS[89:90], LABELS[89:90]), out="b", **QUIET)
    learn("b", data=(ROWS, LABELS), out="c", **QUIET)
    forget("c", "cat", out="d", **QUIET)
    rows = np.concatenate([ROWS[5:], pears, ROWS[100:102]])  # Two roses are apples as well.
    labels = np.concatenate([LABELS[5:], pear_labels, ["apple"] * 2])
    labels[:3] = "lion"
    last = learn("d", data=(rows, labels), sync=True, out="e", **QUIET)
    assert (last.changes.deleted, last.changes.not_unlearned) == ({"apple": 5}, 0)

    whole = run(
        data=(rows[labels != "cat"], labels[labels != "cat"]), out="one", **options, **WHOLE
    )
    assert_same_model("e", "one")
    if options["method"] == "probe":
        assert last.last == whole.last
        ours, theirs = (load(name).classify(FRESH) for name in ("e", "one"))
        np.testing.assert_array_equal(ours.is_known, theirs.is_known)


def test_stripped_ranpac_keeps_its_ridge_for_one_new_row(monkeypatch):
    monkeypatch.setattr(
        "cflat_jax.methods.ranpac.choose_ridge", lambda rows, _: len(rows) // 100 * 99 + 1
    )
    run(data=(ROWS[1:], LABELS[1:]), out="a", **UNTRAINED[-1], **WHOLE)
    assert main(["strip", "a", "--out", "copy"]) == 0
    learn("copy", data=(ROWS[:1], LABELS[:1]), out="later", **QUIET)
    run(data=(ROWS, LABELS), out="one", **UNTRAINED[-1], **WHOLE)
    assert_same_model("later", "one")


def test_double_is_named_and_leaves_the_class_that_it_was_deleted_from(capsys):
    data = write_folder(Path("photos"), classes=3, train=4, test=0) / "train"
    wrong = shutil.copy(data / "class00/001.png", data / "class01/wrong.png")
    first = run(data=data, backbone="vit1", method="probe", image_size=8, test_fraction=0, out="a")
    assert "1 image filed under a second class" in capsys.readouterr().err
    (double,) = first.doubles
    assert {Path(double.path).name, Path(double.other_path).name} == {"001.png", "wrong.png"}

    wrong.unlink()
    shutil.rmtree(data / "class02")
    assert learn("a", data=data, dry_run=True).gone == {"class01": 1, "class02": 4}
    later = learn("a", data=data, sync=True, out="b", **QUIET)
    assert (later.changes.forgotten, later.doubles) == (["class02"], [])
    assert len(load("b").class_names) == 2 and len(learned.load(Path("b"))) == 8


def test_class_that_has_left_one_domain_is_known_only_by_the_other():
    for domain, size in (("a", 8), ("b", 9)):
        write_folder(Path("both", domain), classes=3, train=3, test=1, size=size, patterned=True)
    options = {"data": "both", "method": "simplecil", "backbone": "vit1", "image_size": 8} | QUIET
    run(out="a", **options)
    for split in ("train", "test"):
        shutil.rmtree(f"both/b/{split}/class01")
    changes = learn("a", data="both", sync=True, out="b", **QUIET).changes
    assert (changes.deleted, changes.forgotten) == ({"class01": 4}, [])
    run(out="one", **options)
    images = sorted(Path("both").rglob("*.png"))
    np.testing.assert_allclose(*(by_name(load(out), images) for out in ("b", "one")), atol=1e-5)


def test_sync_follows_the_folders_split():
    run(data=((ROWS[::2], LABELS[::2]), (ROWS[1::2], LABELS[1::2])), out="a", **QUIET)
    swapped = (ROWS[1::2], LABELS[1::2]), (ROWS[::2], LABELS[::2])
    later = learn("a", data=swapped, sync=True, out="b", **QUIET)
    assert later.last == run(data=swapped, out="one", **QUIET).last
    assert_same_model("b", "one")


def test_method_that_trains_gives_up_exemplars_and_says_what_it_keeps(capsys):
    data = write_folder(Path("photos"), classes=2, train=4, test=1, size=40)
    options = {"backbone": "resnet4", "image_size": 8, "epochs": 1, "class_order": "sorted"}
    run(data=data, method="replay", out="a", **options, **QUIET)
    (data / "train/class00/000.png").unlink()
    assert main(["learn", "a", "--data", "photos", "--sync", "--out", "b", "--quiet"]) == 0
    assert "cannot unlearn" in capsys.readouterr().out
    assert np.bincount(learned.load(Path("b")).exemplars.labels).tolist() == [3, 4]


def test_forgotten_class_stays_out_until_it_is_asked_for():
    run(data=(ROWS, LABELS), out="a", **QUIET)
    forget("a", "lion", out="b", **QUIET)
    for earlier, out in ("bc", "cd"):
        later = learn(earlier, data=(ROWS, np.char.upper(LABELS)), out=out, **QUIET)
        assert later.changes.stays_forgotten == ["lion"] and "lion" not in load(out).class_names
    with pytest.raises(ExperimentError, match="'lyon', which is not forgotten"):
        learn("d", data=(ROWS, LABELS), relearn="lyon")
    learn("d", data=(ROWS, LABELS), relearn="lion", out="e", **QUIET)
    assert_same_model("e", "a")


@pytest.fixture
def nightly():
    run(data=(ROWS, LABELS), out="model", **QUIET)
    Path("model/notes.txt").write_text("mine")
    np.savez("now.npz", x=ROWS[40:], y=LABELS[40:])
    run(data="now.npz", out="one", **QUIET)
    return ["learn", "model", "--data", "now.npz", "--sync", "--in-place"]


def test_in_place_suits_a_nightly_job(nightly, capsys):
    for is_first in (True, False, False):
        assert main(nightly) == 0
        assert ("Nothing is new" in capsys.readouterr().err) != is_first
        assert_same_model("model", "one")
    names = {path.name for path in Path("model").iterdir()}
    assert names == {"notes.txt", *(path.name for path in Path("one").iterdir())}
    assert len(checkpoints.numbered(Path("model"))) == 1 and not Path("runs").exists()
    assert run(out="model", resume=True) == Results.load("model")
    assert Results.load("model").task_sizes == [4]


def test_in_place_leaves_the_old_model_or_the_new_wherever_it_is_cut_off(nightly):
    shutil.copytree("model", "old")
    link = files.link
    for allowed in range(100):
        shutil.rmtree("model")
        shutil.copytree("old", "model")
        calls = iter(range(allowed))

        def link_or_stop(*paths, calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            link(*paths)

        with mock.patch.object(files, "link", link_or_stop):
            status = main([*nightly, "--quiet"])
        assert_same_model("model", "one")
        if status == 0:
            break
        if allowed == 3:
            assert main([*nightly, "--quiet"]) == 0 and not [*Path("model").glob(".cflat*")]
    assert 5 < allowed < 99

    shutil.rmtree("model")
    shutil.copytree("old", "model")
    before = files_in(Path("model"))
    with mock.patch.object(learned, "save", side_effect=KeyboardInterrupt):
        assert main(nightly) == 130
    assert files_in(Path("model")) == before


def test_in_place_refuses_another_folder_and_a_last_class(nightly):
    before = files_in(Path("model"))
    for data, message in (
        (blobs(["x", "y"]), "none of the images"),
        ((ROWS[:30], LABELS[:30]), "Fewer than two"),
    ):
        with pytest.raises(ExperimentError, match=message):
            learn("model", data=data, sync=True, in_place=True, **QUIET)
    assert files_in(Path("model")) == before


def test_advice_after_a_full_disk_works_for_forget(capsys):
    run(data=(ROWS, LABELS), out="a", **QUIET)
    command = ["forget", "a", "lion", "--out", "b", "--quiet"]
    with mock.patch("zipfile.ZipFile.writestr", side_effect=OSError(errno.ENOSPC, "No space")):
        assert main(command) == 2
    assert "same command again, with --overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0 and "lion" not in load("b").class_names
