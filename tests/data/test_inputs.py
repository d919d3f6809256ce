"""Embeddings and tables as data."""

import flax.linen as nn
import numpy as np
import onnxruntime
import pytest
import sklearn.datasets

from cflat_jax.experiment import ExperimentError, evaluate, export, learn, load, run
from cflat_jax.methods import METHODS
from cflat_jax.methods.core.frozen_vit import ViTMethod
from tests.vectors import blobs

NAMES = ["ant", "bee", "cat", "dog"]
ON_FEATURES = [n for n, kind in METHODS.items() if not issubclass(kind, ViTMethod) and n != "memo"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ON_FEATURES)
def test_method_that_needs_only_features(method, tmp_path):
    options = {"setting": "til", "epochs": 5, "projection_size": 50, "progress": False}
    run(data=blobs(NAMES[:2]), method=method, out=tmp_path / "a", **options)
    learn(tmp_path / "a", data=blobs(NAMES[2:]), out=tmp_path / "b", progress=False)
    assert evaluate(load(tmp_path / "b"), blobs(NAMES, seed=1)).accuracy > 95


def test_table_whose_columns_have_units_of_their_own():
    """One of the wines' columns is a thousand times as large as others."""
    assert run(data=sklearn.datasets.load_wine(return_X_y=True), progress=False).last > 95


def test_own_backbone_and_its_export(tmp_path):
    backbone = nn.Sequential([nn.Dense(8), nn.tanh])
    options = {"method": "joint", "epochs": 10, "progress": False}
    assert run(data=blobs(NAMES), backbone=backbone, out=tmp_path, **options).last == 100
    model = load(tmp_path, backbone=backbone)
    session = onnxruntime.InferenceSession(export(model, tmp_path / "export", format="onnx"))
    rows, _ = blobs(NAMES, 2, seed=1)
    np.testing.assert_allclose(
        session.run(None, {"inputs": rows})[0], model.scores(rows), atol=1e-4
    )


def test_refusals(tmp_path):
    rows, labels = blobs(NAMES)
    run(data={"embeddings": rows, "labels": labels}, out=tmp_path, progress=False)
    model = load(tmp_path)
    assert model.predict(rows[0].tolist()) == model.predict(rows[0]) == ["ant"]
    images = np.zeros((len(rows), 8, 8)), labels
    gap = np.where(np.arange(16) == 3, np.nan, rows)
    for attempt, message in [
        (
            lambda: model.predict(rows[:, 1:]),
            "vectors of 16 numbers, but the data is vectors of 15",
        ),
        (lambda: model.predict("photo.jpg"), "but the data is images"),
        (lambda: evaluate(model, images), "but the data is images"),
        (lambda: learn(tmp_path, data=images), "but the data is images"),
        (lambda: run(data=(rows, labels), backbone="resnet8"), "resnet8 takes images"),
        (lambda: run(data=(gap, labels)), "nan in row 0, column 3"),
    ]:
        with pytest.raises(ExperimentError, match=message):
            attempt()
