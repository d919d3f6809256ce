"""A model that is passed on holds no images, and no paths of the machine that made it."""

import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import cflat_jax
from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, evaluate, export, learn, load, report, run, strip
from tests.images import write_folder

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
