"""A finished run learns more, after its own data and folder have gone."""

import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, Results, learn, load, report, run
from cflat_jax.methods import METHODS
from cflat_jax.methods.simplecil import SimpleCIL
from cflat_jax.storage import checkpoints, learned
from tests.experiment.planning.test_asking import failing_in_test, files
from tests.images import write_folder
from tests.runs import saved_checksums

QUICK = {"image_size": 8, "augment": "none", "batch_size": 8, "increment": 2, "progress": False}
MEANS = QUICK | {"method": "simplecil", "backbone": "vit2"}
REPLAY = QUICK | {"method": "replay", "backbone": "resnet4", "optimizer": "vanilla", "epochs": 8}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("all"), classes=6, train=8, patterned=True)


@pytest.fixture
def part(everything, tmp_path, monkeypatch):
    """Copies some classes' images, by their numbers, to a folder in the working directory."""
    monkeypatch.chdir(tmp_path)

    def part(name, classes, images=range(8), splits=("train", "test")):
        for file in (f for s in splits for c in classes for f in everything.glob(f"{s}/*{c}/*")):
            if int(file.stem) in images or "test" in file.parts[-3]:
                target = tmp_path / name / file.relative_to(everything)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)
        return name

    return part


def scores_by_name(out, everything):
    model = load(out)
    return model.scores(sorted(everything.glob("test/*/*")))[:, np.argsort(model.class_names)]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["simplecil", "ranpac", "probe"])
def test_two_sittings_equal_one_run(method, everything, tmp_path):
    options = MEANS | {"method": method, "data": everything, "epochs": 1, "optimizer": "vanilla"}
    options |= {"projection_size": 50, "lr": 1e-30}  # RanPAC's adapters stay the identity.
    whole = run(out=tmp_path / "whole", **options)
    run(out=tmp_path / "a", max_classes=2, **options)
    later = learn(tmp_path / "a", data=everything, out=tmp_path / "b", progress=False)
    for name in ("accuracy_matrix", "avg", "forgetting", "class_names", "task_sizes"):
        assert getattr(later, name) == getattr(whole, name)
    ours, theirs = (scores_by_name(tmp_path / name, everything) for name in ("b", "whole"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["replay", "joint"])
def test_rehearsal_in_two_sittings_equals_one_run(method, everything, tmp_path):
    options = REPLAY | {"data": everything, "memory_per_class": 3, "epochs": 2, "augment": "cifar"}
    options |= {"method": method}
    whole = run(**options)
    run(out=tmp_path, max_classes=4, **options)
    later = learn(tmp_path, data=everything, progress=False)
    assert later.accuracy_matrix == whole.accuracy_matrix
    assert later.final_loss[-1] == pytest.approx(whole.final_loss[-1], rel=1e-3)


def test_chain_stands_alone_and_says_what_it_could_not_measure(part, everything, tmp_path, capsys):
    run(data=part("first", [0, 1]), out="a", **REPLAY)
    shutil.rmtree("first")
    before = files(tmp_path / "a")
    assert main(["learn", "a", "--data", part("second", [2, 3]), "--out", "b"]) == 0
    assert files(tmp_path / "a") == before and "not measured" in capsys.readouterr().out
    second = Results.load("b")
    assert math.isnan(second.last) and (second.old_accuracy, second.new_accuracy) == (None, 100)
    assert sorted(second.untested_classes) == ["class00", "class01"]
    assert json.loads((tmp_path / "b/results.json").read_text())["accuracy_matrix"][1] == [
        None,
        100,
    ]
    assert "not measured" in report("b").read_text("utf-8")

    for gone in ("a", "second"):
        shutil.rmtree(gone)
    tests = part("tests", range(4), splits=["test"])
    third = learn("b", data=part("third", [4, 5]), old_data=tests, out="c", progress=False)
    assert (third.old_accuracy, third.new_accuracy, third.last) == (100, 100, 100)
    assert third.config["memory"] == 120 and len(learned.load(tmp_path / "c").exemplars) == 48


# The first five are tested above. The others inherit all that matters here from, or to, another.
ELSEWHERE = {"simplecil", "ranpac", "probe", "replay", "joint", "finetune", "icarl", "der"}


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(METHODS.keys() - ELSEWHERE))
def test_every_method_learns_later(method, part):
    deep = dict.fromkeys(("dualprompt", "coda-prompt"), "vit-micro")
    backbone = deep | {"wa": "resnet4", "memo": "vit2"}
    options = REPLAY | {"method": method, "backbone": backbone.get(method, "vit1")}
    options |= {"setting": "til", "head_init": "means", "pool_size": 1, "top_k": 1, "epochs": 2}
    first = run(data=part("first", [0, 1]), out="a", **options)
    later = learn("a", data=part("second", [2, 3]), out="b", progress=False)
    assert later.accuracy_matrix[0] == first.accuracy_matrix[0] and later.new_accuracy == 100
    assert later.config.get("pool_size", 1) == (2 if method in deep else 1)
    assert len(load("b").class_names) == 4


def test_more_images_join_their_class(part, everything):
    run(data=everything, out="whole", **MEANS)
    run(data=part("first", range(4), images=range(3)), out="a", **MEANS)
    part("second", range(6))  # With the images that it has learned already.
    shutil.move("second/train/class00", "second/train/CLASS00")
    later = learn("a", data="second", out="b", progress=False)
    assert sorted(later.class_names) == [f"class0{n}" for n in range(6)]
    ours, theirs = (scores_by_name(name, everything) for name in ("b", "whole"))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.slow
def test_a_new_trigger_does_not_inherit_the_fixed_beta(part):
    first = run(
        data=part("old", [0, 1]), out="first", **REPLAY | {"optimizer": "turbo", "epochs": 1}
    )
    later = learn("first", data=part("new", [2, 3]), trigger=None, progress=False)
    assert (first.config["beta"], later.config["beta"]) == (0.8, "auto")


def test_only_known_classes(part, tmp_path):
    run(data=part("first", [0, 1], images=range(3)), out="a", **REPLAY)
    later = learn("a", data=part("second", [1]), out="b", progress=False)
    assert later.task_sizes == [2, 0] and later.last == 100
    assert sorted(np.bincount(learned.load(tmp_path / "b").exemplars.labels)) == [3, 8]
    assert learn("b", data=part("third", [2]), progress=False).forgetting == 0


def test_images_that_were_held_out_never_train(part):
    run(data=part("pile", [0, 1], splits=["train"]), out="a", **MEANS)
    learn("a", data=part("pile", [2, 3], splits=["train"]), out="b", split_seed=5, progress=False)
    first, later = (learned.load(load(out)._run.folder) for out in "ab")
    assert len(first.tested) and not later.trained.holds(first.tested.fingerprints).any()
    np.testing.assert_array_equal(
        later.trained.fingerprints[later.trained.labels < 2], first.trained.fingerprints
    )


def test_new_domain(part):
    part("first/real", range(3), images=range(4))
    run(data="first", setting="dil", out="a", **MEANS)
    later = learn("a", data=part("sketch", [1, 2, 3], images=range(4, 8)), out="b", progress=False)
    assert later.task_sizes == [3, 3] and later.accuracy_matrix == [[100], [100, 100]]
    assert load("b").class_names == [f"class0{n}" for n in range(4)]
    assert json.loads((load("b")._run.folder / "run.json").read_text())["domains"] == [
        "real",
        "sketch",
    ]


@pytest.mark.parametrize("command", [["learn", "a"], ["run"]])
def test_resumes_within_a_task_to_the_same_bits(command, part, tmp_path):
    run(data=part("first", [0, 1]), out="a", **REPLAY | {"epochs": 2})
    learn("a", data=part("second", range(2, 6)), out="whole", progress=False)
    save = checkpoints.save

    def save_then_stop(out, history, state, phases, **keywords):
        save(out, history, state, phases, **keywords)
        if [each.phase.cost.steps for each in phases] == [3]:
            raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "save", save_then_stop):
        assert (
            main(["learn", "a", "--data", "second", "--out", "b", "--checkpoint-seconds", "0"])
            == 130
        )
    with failing_in_test(2):
        assert main([*command, "--resume", "--out", "b", "--checkpoint-seconds", "99"]) == 130
    assert main([*command, "--resume", "--out", "b"]) == 0
    assert saved_checksums(tmp_path / "b") == saved_checksums(tmp_path / "whole")


def test_advice_for_a_single_new_class_can_be_followed(part, monkeypatch):
    run(data=part("first", [0, 1]), out="a", **MEANS)
    monkeypatch.setattr(SimpleCIL, "needs_rivals", True)
    with pytest.raises(ExperimentError, match="Add the images of a second new class"):
        learn("a", data=part("second", [2]))
    assert learn("a", data=part("second", [3])).task_sizes == [2, 2]


def test_refusals(part, monkeypatch):
    run(data=part("first", [0, 1], images=range(4)), out="a", **MEANS)
    with failing_in_test(2), pytest.raises(KeyboardInterrupt):
        run(data=part("more", range(4)), out="half", **MEANS)

    def refused(message, run="a", **options):
        with pytest.raises(ExperimentError, match=message):
            learn(run, **{"data": "more", "progress": False} | options)

    refused("not finished", run="half")
    refused("has --image-size 8, which later", image_size=16)
    refused("outside it", out="a/later")
    refused("no test image of a known class", old_data=part("other", [4, 5]))
    refused("continues no other", out="half", resume=True)
    monkeypatch.setattr(SimpleCIL, "learns_later", "new classes")
    refused("cannot add images to classes that it knows: class0., class0.")
    monkeypatch.setattr(SimpleCIL, "learns_later", None)
    refused("unless it sets `learns_later`")
