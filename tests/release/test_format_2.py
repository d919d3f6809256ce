"""What commit 4f1cd02 stored still predicts, resumes and learns. record.py made the archive."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cflat_jax.experiment import Comparison, Results, compare, evaluate, forget, learn, load, run
from cflat_jax.storage.comparison_folder import saved_baseline
from tests.release.record import COMMON, FINISHED
from tests.release.test_format_1 import assert_holds
from tests.runs import losses

RELEASE = "4f1cd02"
pytestmark = pytest.mark.usefixtures("stored")


@pytest.mark.parametrize("out", [*FINISHED, "learned", "from-format-1"])
def test_finished_run_predicts_and_opens_whole(out):
    expected = json.loads(Path("scores.json").read_text())[out]
    np.testing.assert_allclose(load(out).scores(np.load("data.npz")["x_test"]), expected, atol=1e-4)
    saved = json.loads(Path(out, "results.json").read_text())
    assert_holds(json.loads(run(out=out, resume=True).model_dump_json()), saved)


def test_run_learns_further_as_it_did_then():
    assert learn("replay", data="later.npz", out="learned", resume=True) == Results.load("learned")
    learn("replay", data="later.npz", max_classes=2, old_data="data.npz", out="again")
    assert Results.load("again").accuracy_matrix == Results.load("learned").accuracy_matrix
    np.testing.assert_allclose(losses(Path("again")), losses(Path("learned")), rtol=1e-4)


def test_stored_images_are_known_by_their_shorter_fingerprints():
    arrays = dict(np.load("data.npz"))
    names = load("replay").class_names
    old = arrays.get("class_names", np.arange(1 + arrays["y_train"].max())).astype(str)
    arrays["class_names"] = np.where(old == names[0], "renamed", old)
    assert learn("replay", data=arrays, max_classes=None, dry_run=True).renamed == {
        names[0]: "renamed"
    }
    forget("replay", names[0], out="less")
    assert load("less").class_names == names[1:]


def test_interrupted_run_ends_as_it_would_have(capsys):
    ours, theirs = run(out="interrupted", resume=True), Results.load("uninterrupted")
    assert "resuming after 1 task and 7 steps" in capsys.readouterr().err
    assert (ours.accuracy_matrix, ours.grad_evals) == (theirs.accuracy_matrix, theirs.grad_evals)
    found, expected = (losses(Path(out)) for out in ("interrupted", "uninterrupted"))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert len(list(Path("interrupted/checkpoints").iterdir())) == 1


def test_rule_for_pixels_is_handed_down_from_format_1():
    """That rule keeps the high byte of a deep file, whatever the values."""
    learn("from-format-1", data="later.npz", out="third")
    image = np.load("data.npz")["x_test"][0, ..., 0]
    Image.fromarray(image.astype(np.uint16) << 4).save("deep.png")
    model = load("third")
    np.testing.assert_array_equal(model.preprocess("deep.png"), model.preprocess([image >> 4]))


def test_comparison_knows_its_runs_and_trials():
    old = Comparison.load("comparison")
    assert compare(out="comparison", resume=True) == old and len(old.trials) == 2
    compare(out="comparison", overwrite=True, method="simplecil", optimizers="vanilla", **COMMON)
    assert len(list(Path("comparison").rglob("results.json"))) == 1


def test_comparison_takes_a_baseline_without_changing_its_results():
    old = Comparison.load("comparison")
    assert compare(out="comparison", resume=True, baseline="replay") == old
    assert saved_baseline(Path("comparison")) == "replay"


def test_evaluation_is_known_as_ours():
    evaluate(load("replay"), "data.npz", by="nearest-mean", out="replay/evaluation")
    assert "nearest-mean" in Path("replay/evaluation/evaluation.json").read_text()
