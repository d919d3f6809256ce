"""A saved run as a model: in Python, at the command line, and exported."""

import csv
import io
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from cflat_jax.backends import Backend
from cflat_jax.cli import main
from cflat_jax.experiment import Evaluation, ExperimentError, Results, evaluate, load, run
from tests.images import write_folder

OPTIONS = {"image_size": 8, "epochs": 3, "batch_size": 8, "optimizer": "vanilla", "progress": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_folder(tmp_path_factory.mktemp("colours"), train=8, test=3)
    for split in ("train", "test"):
        (root / split / "class00").rename(root / split / "=cmd, $a$")
    return root


@pytest.fixture(scope="module")
def out(data, tmp_path_factory):
    run(data=data, out=(out := tmp_path_factory.mktemp("run")), backbone="resnet4", **OPTIONS)
    return out


@pytest.fixture(scope="module")
def images(data):
    return sorted(data.glob("test/*/*"))


def test_one_program_serves_every_later_call(out, images, monkeypatch):
    model = load(out)
    first = model.scores(images[0])
    monkeypatch.setattr(Backend, "compile", None)
    pixels = np.asarray(Image.open(images[0]))
    for image in (images[0], Image.open(images[0]), [pixels], pixels):
        np.testing.assert_array_equal(model.scores(image), first)
    assert model.scores([]).shape == (0, 4)


def test_scores_are_the_head_on_the_features_and_apply_is_pure(out, images):
    model = load(out)
    head, scores = model.params.network.params.head, model.scores(images)
    np.testing.assert_allclose(
        model.features(images) @ head.weight.T + head.bias, scores, atol=1e-5
    )
    own = jax.jit(model.apply)(model.params, model.preprocess(images))
    np.testing.assert_allclose(own, scores, atol=1e-4)


@pytest.mark.parametrize("by", ["classifier", "nearest-mean"])
def test_evaluate_agrees_with_the_run_and_with_predict(by, out, data, images, tmp_path, capsys):
    assert main(["evaluate", str(out), f"--data={data}", f"--by={by}", f"--out={tmp_path}"]) == 0
    found, results, model = Evaluation.load(tmp_path), Results.load(out), load(out)
    assert found.accuracy == (results if by == "classifier" else results.nearest_mean).last
    pairs = [(f.parent.name, p) for f, p in zip(images, model.predict(images, by=by), strict=True)]
    names = found.class_names
    assert found.confusion == [[pairs.count((true, taken)) for taken in names] for true in names]
    assert f"{found.accuracy:.2f}% of 12 images" in capsys.readouterr().out
    assert Image.open(tmp_path / "confusion.png").width > 500


def test_evaluate_leaves_out_what_was_trained_on_or_is_unknown(out, data, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(data / split / "class01", tmp_path / "Class01" / split[:2])
    shutil.copytree(data / "test/class02", tmp_path / "stranger")
    found = evaluate(load(out), tmp_path)
    assert np.sum(found.confusion) == 3 and np.isnan(found.class_accuracy).sum() == 3
    assert "stranger" in found.notes[0] and "8 images that the run trained on" in found.notes[1]


def test_one_broken_file_costs_no_other(out, images, tmp_path, capsys):
    (broken := tmp_path / "broken.png").write_text("text")
    words, printed = ["predict", str(out), str(images[0]), str(broken), str(images[5])], {}
    for form in ("--top=2", "--json", "--csv"):
        assert main([*words, "--top=2", form]) == 2
        printed[form], said = capsys.readouterr()
        assert "broken.png: it is not an image" in said and "1 of 3 images" in said

    model = load(out)
    scores = model.scores([images[5]])[0]
    best = [
        (model.class_names[c], pytest.approx(scores[c], abs=1e-3)) for c in scores.argsort()[:1:-1]
    ]
    _, failure, last = json.loads(printed["--json"])
    assert [(each["name"], each["score"]) for each in last["classes"]] == best and failure["error"]
    rows = list(csv.DictReader(io.StringIO(printed["--csv"])))
    assert [(row["class"].lstrip("'"), float(row["score"])) for row in rows[2:]] == best
    assert "'=cmd, $a$" in [row["class"] for row in rows[:2]]
    cells = printed["--top=2"].splitlines()[1].split("\t")
    chances = np.sort(model.probabilities([images[5]])[0])[:1:-1]
    assert cells[1::2] == [name for name, _ in best]
    for shown in (cells[2::2], [row["probability"] for row in rows[2:]]):
        assert [*map(float, shown)] == pytest.approx(chances, abs=1e-3)


def test_nearest_mean_needs_exemplars(data, images, tmp_path):
    run(data=data, out=tmp_path, method="simplecil", backbone="vit2", **OPTIONS)
    with pytest.raises(ExperimentError, match="simplecil keeps no exemplars"):
        load(tmp_path).predict(images, by="nearest-mean")


ELSEWHERE = """
import json, pathlib, sys
sys.modules["cflat_jax"] = sys.modules["flax"] = None
import jax, numpy as np
from PIL import Image

folder, *files = map(pathlib.Path, sys.argv[1:])
program = jax.export.deserialize(bytearray((folder / "model.jaxexport").read_bytes()))
about = json.loads((folder / "model.json").read_text())
assert set(program.platforms) == {"cpu", "cuda", "tpu"} and about["shorter_side"] == 8
squares = np.stack([Image.open(file) for file in files])
scores = np.concatenate([program.call(squares[:1]), program.call(squares[1:])])
print(json.dumps([about["class_names"], scores.tolist()]))
"""


@pytest.mark.slow
def test_exported_program_needs_only_jax(out, images, tmp_path):
    assert main(["export", str(out), f"--out={tmp_path}"]) == 0
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE, tmp_path, *images])
    (names, scores), model = json.loads(printed), load(out)
    assert names == model.class_names
    np.testing.assert_allclose(scores, model.scores(images), atol=1e-4)
