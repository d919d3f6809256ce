"""An ONNX export, fed as its description says, gives the model's scores in ONNX Runtime."""

import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.special
from PIL import Image

from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, export, load, run
from cflat_jax.onnx import to_onnx
from cflat_jax.onnx.operations import RULES
from tests.images import write_folder
from tests.vectors import blobs


def square(image, about):
    side, size = about["shorter_side"], about["image_size"]
    sides = [side if about["stretch"] else each * side // min(image.size) for each in image.size]
    resized = image.resize(sides, Image.Resampling[about["interpolation"].upper()])
    left, top = (round((each - size) / 2) for each in sides)
    return np.asarray(resized.crop((left, top, left + size, top + size)))


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "vit2", "stretch": True, "interpolation": "bilinear"},
        {"backbone": "resnet8", "stem": "imagenet"},
    ],
)
def test_runtime_agrees(options, tmp_path):
    data = write_folder(tmp_path / "data", patterned=True)
    options = options | {"image_size": 16, "augment": "resized-crop", "progress": False}
    run(data=data, method="probe", out=tmp_path, **options)
    assert main(["export", str(tmp_path), "--format", "onnx"]) == 0
    onnx.checker.check_model(file := tmp_path / "export/model.onnx", full_check=True)
    assert str(tmp_path).encode() not in file.read_bytes()

    about = json.loads((tmp_path / "export/model.json").read_text())
    images = [Image.open(path).resize((41, 30)) for path in sorted(data.glob("test/*/000.png"))]
    squares = np.stack([square(image, about) for image in images])
    session = onnxruntime.InferenceSession(file)
    parts = [session.run(["scores"], {"inputs": part})[0] for part in (squares[:1], squares[1:])]
    scores, model = np.concatenate(parts), load(tmp_path)
    assert about["class_names"] == model.class_names
    np.testing.assert_allclose(scores, model.scores(images), rtol=1e-3)
    chances = scipy.special.softmax(scores / about["temperature"], 1)
    np.testing.assert_allclose(chances, model.probabilities(images), atol=1e-3)


def symbolic(*shape):
    return jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *shape), np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.avg_pool(x, (2, 2), (2, 2), "SAME"),
        lambda x: nn.silu(x) + nn.gelu(x) + jnp.abs(x) ** 3,
        lambda x: jnp.stack([x[:, 1:3, 0], x[:, :2, 4]], 2).reshape(-1, 2).reshape(x.shape[0], -1),
        lambda x: jnp.where(x > 0, x, jnp.log(1 + x * x))[:, np.array([4, 0]), ::2],
        lambda x: x.reshape(x.shape[0], -1, order="F"),
        lambda x: jnp.take(x, np.array([-3, 1, 9]), axis=1, mode="clip"),
        lambda x: jnp.take(jnp.arange(5.0), (9 * x).astype(jnp.int32), mode="clip"),
        lambda x: jax.lax.pad(x, 0.5, [(0, 0, 0), (-1, 2, 0), (1, -2, 0), (0, 0, 0)]),
        lambda x: x * jnp.where(x > 0, x > 1, x < -1),
    ],
)
def test_operations_of_users_own_backbones(function):
    x = np.random.default_rng(0).normal(size=(3, 5, 5, 2)).astype(np.float32)
    session = onnxruntime.InferenceSession(to_onnx(function, symbolic(5, 5, 2)).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"inputs": x})[0], function(x), atol=1e-5)


def test_attention_in_float16():
    def attend(x):
        half = x.astype(jnp.float16)
        return jax.nn.dot_product_attention(half, half, half).astype(jnp.float32)

    x = np.random.default_rng(0).normal(size=(3, 5, 2, 4)).astype(np.float32)
    session = onnxruntime.InferenceSession(to_onnx(attend, symbolic(5, 2, 4)).SerializeToString())
    expected = jax.nn.dot_product_attention(x, x, x)
    np.testing.assert_allclose(session.run(None, {"inputs": x})[0], expected, atol=1e-5)


def test_kernels_are_stored_as_a_convolution_takes_them():
    kernel = np.ones((3, 3, 2, 4), np.float32)

    def convolve(x):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    graph = to_onnx(convolve, symbolic(5, 5, 2)).graph
    (node,) = (node for node in graph.node if node.op_type == "Conv")
    assert {array.name: array.dims for array in graph.initializer}[node.input[1]] == [4, 2, 3, 3]


@pytest.mark.parametrize(
    ("operation", "message"), [("Add", "other scores"), ("Nonesuch", "does not run")]
)
def test_wrong_translation_is_not_written(operation, message, tmp_path, monkeypatch):
    run(data=blobs(["a", "b"]), method="simplecil", out=tmp_path, progress=False)
    monkeypatch.setitem(RULES, "div", lambda graph, _, *inputs: graph.add(operation, *inputs))
    with pytest.raises(ExperimentError, match=message):
        export(load(tmp_path), tmp_path / "export", format="onnx")
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("format", ["jax", "onnx"])
def test_model_beyond_a_files_limit_is_refused(format, tmp_path, monkeypatch):
    run(data=blobs(["a", "b"]), method="fecam", out=tmp_path, progress=False)
    monkeypatch.setattr("cflat_jax.experiment.trained.exporting._MOST_BYTES", 8)
    with pytest.raises(ExperimentError, match="over 2 GB"):
        export(load(tmp_path), tmp_path / "export", format=format)


def test_what_is_lacking_is_named(tmp_path, monkeypatch):
    with pytest.raises(ExperimentError, match=r"JAX's sort .* --format jax"):
        to_onnx(jnp.sort, symbolic(3))
    run(data=blobs(["a", "b"]), out=tmp_path, progress=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ExperimentError, match="its onnx extra"):
        export(load(tmp_path), tmp_path / "export", format="onnx")
