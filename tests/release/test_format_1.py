"""What commit 248cf8f stored still predicts, resumes and reports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cflat_jax.experiment import (
    Comparison,
    ExperimentError,
    Results,
    compare,
    learn,
    predict,
    report,
    run,
)
from cflat_jax.storage import learned
from tests.runs import losses

FINISHED = [
    "finetune",
    "replay",
    "icarl",
    "memo",
    "simplecil",
    "l2p",
    "dualprompt",
    "ranpac",
    "ease",
    "duct",
]
STEPS_INTO_SECOND_TASK = {"turbo": 6, "looksam": 12}
RELEASE = "248cf8f"
pytestmark = pytest.mark.usefixtures("stored")


def assert_holds(new, old):
    """Everything in `old` is in `new`, which may have gained fields."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_holds(new[name], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


@pytest.mark.parametrize("method", FINISHED)
def test_finished_run_predicts_and_opens_whole(method):
    out, expected = Path("finished", method), json.loads(Path("predictions.json").read_text())
    assert predict(out, np.load("data.npz")["x_test"]) == expected[method]
    assert len(set(expected[method])) > 1
    results = run(out=out, resume=True)
    assert_holds(results.model_dump(mode="json"), json.loads((out / "results.json").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS_INTO_SECOND_TASK)
def test_interrupted_run_ends_as_it_would_have(name, capsys):
    """Both stopped between two refreshes, so their next step reads the saved caches."""
    out, whole = Path("interrupted", name), Path("uninterrupted", name)
    ours, theirs = run(out=out, resume=True), Results.load(whole)
    assert f"1 task and {STEPS_INTO_SECOND_TASK[name]} steps" in capsys.readouterr().err
    assert (ours.accuracy_matrix, ours.grad_evals) == (theirs.accuracy_matrix, theirs.grad_evals)
    np.testing.assert_allclose(losses(out), losses(whole), rtol=1e-4)


def test_comparison_opens_whole_and_gains_a_seed():
    old = Comparison.load("comparison")
    saved = json.loads(Path("comparison/comparison.json").read_text())
    assert_holds(old.model_dump(mode="json"), saved)
    new = compare(out="comparison", resume=True, optimizers="vanilla", seeds=2, progress=False)
    for name, (first, _) in new.runs.items():
        assert [first] == old.runs.pop(name)
    assert not old.runs


def test_old_comparison_keeps_the_beta_that_it_began_with():
    """Its Turbo has no trigger and no stated β, for which the default has changed."""
    new = compare(out="comparison", resume=True, seeds=2, progress=False)
    assert [results.config["beta"] for results in new.runs["turbo"]] == [0.8, 0.8]


def test_old_run_scales_pixels_as_it_was_trained():
    """It kept the high byte of a deep file, whatever the values."""
    images, files = np.load("data.npz")["x_test"][..., 0], []
    for index, image in enumerate(images):
        Image.fromarray(image.astype(np.uint16) << 4).save(file := f"{index}.png")
        files.append(file)
    dimmed, clean = (predict("finished/icarl", pixels) for pixels in (images >> 4, images))
    assert predict("finished/icarl", files) == dimmed != clean
    assert predict("finished/icarl", files, pixel_range=(0, 255 << 4)) == clean


@pytest.mark.parametrize("name", ["lr[0.1]", "a\\b"])
def test_run_that_was_saved_under_an_odd_name_opens(name):
    """The files are put where that release left them."""
    out = Path("finished/icarl").rename(name)
    (arrays,) = out.glob("checkpoints/*/arrays")
    (arrays / "manifest.ocdbt").unlink()
    shutil.rmtree(arrays / "d")
    if "\\" in name:
        astray = "a/b/checkpoints/.partial/arrays.orbax-checkpoint-tmp/ocdbt.process_0"
        shutil.move(arrays / "ocdbt.process_0", astray)
    expected = json.loads(Path("predictions.json").read_text())["icarl"]
    assert predict(out, np.load("data.npz")["x_test"]) == expected


@pytest.mark.parametrize(
    ("out", "results"), [("finished/icarl",) * 2, ("comparison", "comparison/turbo/seed-0")]
)
def test_report(out, results):
    assert f">{Results.load(results).avg:.2f}<" in report(out).read_text("utf-8")


def test_old_rehearsal_run_takes_its_data_once_to_learn_more():
    old = np.load("data.npz")
    new = [
        (255 - old[f"x_{s}"][old[f"y_{s}"] < 2], 4 + old[f"y_{s}"][old[f"y_{s}"] < 2])
        for s in ("train", "test")
    ]
    Path("data.npz").rename("moved.npz")
    with pytest.raises(ExperimentError, match=r"only the indices of its exemplars.*--old-data"):
        learn("finished/replay", data=new)
    assert learn("finished/simplecil", data=new, out="means").old_accuracy is None
    with pytest.raises(ExperimentError, match="how many images it has seen"):
        learn("means", data="moved.npz")
    results = learn("finished/replay", data=new, old_data="moved.npz", out="later")
    assert results.task_sizes == [2, 2, 2] and not results.untested_classes
    kept = learned.load(Path("later")).exemplars
    for index in kept.between(0, 4):
        own = old["x_train"][old["y_train"] == int(results.class_names[kept.labels[index]])]
        assert (kept.image(index) == own).all((1, 2, 3)).any()
    assert len(kept.between(0, 4)) == 32
