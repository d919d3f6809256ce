"""A model that is passed on holds no images, and no paths of the machine that made it."""

import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

import cflat_jax
from cflat_jax.cli import main
from cflat_jax.experiment import (
    ExperimentError,
    evaluate,
    export,
    forget,
    learn,
    load,
    report,
    run,
    strip,
)
from cflat_jax.storage import arrays
from tests.images import write_folder
from tests.models.checkpoints import write_vit
from tests.vectors import blobs

OPTIONS = {"backbone": "vit1", "image_size": 8, "optimizer": "vanilla", "progress": False}
OPTIONS |= {"max_classes": 2, "epochs": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("private"), train=4, test=2)


def holding(folder, path):
    files = filter(Path.is_file, folder.rglob("*"))
    return [file.name for file in files if str(path).encode() in file.read_bytes()]


def test_stripped_run_predicts_but_cannot_rehearse(data, tmp_path, tmp_path_factory):
    first, whole, copy = (tmp_path / name for name in ("first", "whole", "copy"))
    run(data=data, method="replay", out=first, **OPTIONS)
    learn(first, data=data, old_data=data, out=whole, progress=False)
    assert main(["strip", str(whole), "--out", str(copy)]) == 0

    root = tmp_path_factory.getbasetemp()
    assert "run.json" in holding(whole, root) and not holding(copy, root)
    assert zipfile.ZipFile(copy / "learned.zip").namelist() == ["index.json"]
    images = sorted(data.glob("test/*/*"))
    np.testing.assert_array_equal(load(copy).scores(images), load(whole).scores(images))
    assert report(copy).exists()
    with pytest.raises(ExperimentError, match="16 images that the run trained on"):
        evaluate(load(copy), data / "train")
    with pytest.raises(ExperimentError, match="was stripped"):
        learn(copy, data=data)
    with pytest.raises(ExperimentError, match="already exists"):
        strip(first, copy)


def test_stripped_run_without_exemplars_learns_further(data, tmp_path):
    run(data=data, method="simplecil", out=tmp_path / "whole", **OPTIONS)
    copy = strip(tmp_path / "whole", tmp_path / "copy")
    ours, theirs = (learn(out, data=data, progress=False) for out in (copy, tmp_path / "whole"))
    assert ours.accuracy_matrix == theirs.accuracy_matrix


def test_export_holds_no_path_of_the_installation(data, tmp_path):
    run(data=data, method="simplecil", out=tmp_path / "run", **OPTIONS)
    jax.config.update("jax_traceback_in_locations_limit", 10)  # As users have it.
    try:
        program = export(load(tmp_path / "run"), tmp_path / "export")
    finally:
        jax.config.update("jax_traceback_in_locations_limit", 0)
    text = jax.export.deserialize(bytearray(program.read_bytes())).mlir_module()
    assert "stablehlo" in text and ".py" not in text
    assert not holding(program.parent, Path(cflat_jax.__file__).parent)


def test_copy_names_no_folder_and_no_forgotten_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = write_folder(Path("clients/Acme"), classes=4, train=6, test=0) / "train"
    photos = photos.rename(photos.with_name("Acme-photos"))
    (photos / "class00").rename(photos / "JaneDoe")
    shutil.copy(photos / "class01/000.png", photos / "class02/twice.png")
    Path("Acme.toml").write_text("image_size = 8")
    weights = write_vit(Path("clients/Acme"))
    options = {"method": "probe", "backbone": weights, "test_fraction": 0, "progress": False}
    order = "JaneDoe,class01,class02,class03"
    run(data=photos, preset="Acme.toml", class_order=order, out="Acme-1", **options)
    forget("Acme-1", "JaneDoe", out="Acme-2", progress=False)
    learn("Acme-2", data=photos, out="Acme-3", progress=False)
    for number in (1, 2, 3):
        report(copy := strip(f"Acme-{number}", f"copy-{number}"))
        index = zipfile.ZipFile(copy / "learned.zip").read("index.json")
        assert not holding(copy, "Acme") and b"Acme" not in index
        assert bool(holding(copy, "JaneDoe")) == (number == 1)


def test_class_of_one_row_is_named(tmp_path, capsys):
    rows, labels = blobs(["many", "Jane"], 5)
    run(data=(rows[:6], labels[:6]), out=tmp_path / "run", progress=False)
    strip(tmp_path / "run", tmp_path / "copy")
    assert "a single example: Jane. The row can be worked out" in capsys.readouterr().err


def test_strip_that_is_cut_off_leaves_nothing_in_the_way(tmp_path):
    run(data=blobs(["a", "b"]), out=tmp_path / "run", progress=False)
    command = ["strip", str(tmp_path / "run"), "--out", str(tmp_path / "copy")]

    def terminate(_):
        shutil.copytree(tmp_path / "copy", tmp_path / "killed")  # As SIGKILL would leave it.
        signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(arrays, "forget_paths", terminate):
        assert main(command) == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed", "run"]
    (tmp_path / "killed").rename(tmp_path / "copy")
    assert main(command) == 0 and not [*tmp_path.glob("copy/UNFINISHED*")]


WITHOUT_US = (
    "import runpy, sys; sys.modules['cflat_jax'] = None; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.mark.parametrize(("kind", "format"), [("images", "onnx"), ("vectors", "jax")])
def test_example_of_an_export_answers_as_the_model_does(kind, format, tmp_path):
    if kind == "images":
        data = write_folder(tmp_path / "data", classes=3, train=2, test=8, size=12)
        run(data=data, method="probe", out=tmp_path / "run", **OPTIONS | {"max_classes": 3})
        odd = np.random.default_rng(0).integers(0, 256, (11, 400, 3), np.uint8)
        Image.fromarray(odd).save(tmp_path / "odd.png")
        inputs = files = [*sorted(data.glob("train/*/*")), tmp_path / "odd.png"]
    else:
        run(data=blobs(["a", "b"], spread=2), out=tmp_path / "run", progress=False)
        inputs = blobs(["a", "b"], 10, seed=1, spread=2)[0] * np.array([100, *[1] * 19])[:, None]
        files = [tmp_path / "rows.npy"]
        np.save(files[0], inputs)
    model = load(tmp_path / "run")
    example = export(model, tmp_path / "export", format=format, reject=0.2).with_name("example.py")
    command = [sys.executable, "-c", WITHOUT_US, example, *files]
    answers = [*map(json.loads, subprocess.check_output(command).splitlines())]

    found = model.classify(inputs, reject=0.2)
    assert [answer["class"] for answer in answers] == model.predict(inputs)
    assert [not answer["unknown"] for answer in answers] == found.is_known.tolist()
    assert 0 < found.is_known.mean() < 1
    probabilities = [answer["probability"] for answer in answers]
    np.testing.assert_allclose(probabilities, found.probabilities.max(1), atol=1e-3)
