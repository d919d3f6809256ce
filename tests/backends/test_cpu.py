"""What is done for the CPU's sake changes no result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cflat_jax.backends import Devices, choose_backend
from cflat_jax.backends.cpu import layers
from cflat_jax.experiment import run
from cflat_jax.models.backbones import features_of, train_features
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.training.inference import Reader

CPU = choose_backend(Devices())


def gradient_of(resnet, valid):
    def loss(params, images, stats):
        features, new_stats = train_features(
            resnet, params, stats, images, valid, jax.random.key(0)
        )
        inferred = resnet.apply({"params": params, "batch_stats": stats}, images)
        return jnp.sum(jnp.sin(features) + jnp.cos(inferred)), new_stats

    return jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))


@pytest.mark.parametrize(
    ("resnet", "shape", "by_product", "tolerance"),
    [
        (ResNet((1, 1), (4, 8), projection=False), (7, 6), True, 1e-4),
        (ResNet((1, 1), (4, 8), projection=False), (4, 2), True, 1e-4),  # Smaller than a kernel.
        (
            ResNet((1, 1), (8, 16), True, "imagenet", bottleneck=True, dtype="float64"),
            (16, 16),
            False,
            1e-9,
        ),
    ],
)
def test_tuned_resnet_has_flaxs_values_and_gradients(
    resnet, shape, by_product, tolerance, monkeypatch, request
):
    if (dtype := resnet.dtype) == "float64":  # Narrow bottlenecks amplify float32's rounding.
        request.getfixturevalue("x64")
    monkeypatch.setattr(layers, "_HAS_SLOW_KERNEL_GRADIENT", by_product)
    rng, tuned = np.random.default_rng(0), resnet.clone(layers=layers.CpuLayers())
    images, valid = rng.normal(size=(5, *shape, 3)).astype(dtype), np.arange(5) < 4
    shapes = jax.eval_shape(resnet.init, jax.random.key(0), images)
    assert shapes == jax.eval_shape(tuned.init, jax.random.key(0), images)
    params = jax.tree.map(lambda s: rng.normal(0, 0.4, s.shape).astype(dtype), shapes["params"])
    stats = jax.tree.map(lambda s: rng.uniform(1, 2, s.shape).astype(dtype), shapes["batch_stats"])

    expected = gradient_of(resnet, valid)(params, images, stats)
    lowered = gradient_of(tuned, valid).lower(params, images, stats)
    found = CPU.compile(lowered)(params, images, stats)
    for ours, flaxs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, flaxs, atol=tolerance * np.abs(flaxs).max(), rtol=0)


def test_tuned_vit_has_flaxs_values_and_gradients():
    vit, rng = ViT(width=8, depth=2, heads=2, mlp_size=16, patch_size=4), np.random.default_rng(0)
    images = rng.normal(size=(2, 8, 8, 3)).astype("f")
    shapes = jax.eval_shape(vit.init, jax.random.key(0), images)["params"]
    params = jax.tree.map(lambda s: rng.normal(0, 0.5, s.shape).astype("f"), shapes)
    found, expected = (
        gradient_of(v, None)(params, images, {})
        for v in (vit.clone(layers=layers.CpuLayers()), vit)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-5, rtol=1e-4)


def test_this_xla_knows_our_options():
    assert CPU.layers.compiler_options


def test_features_can_be_read_within_another_program_even_of_constants():
    resnet = ResNet((1,), (4,), projection=False, layers=CPU.layers)
    images = jnp.ones((2, 4, 4, 3))
    variables = resnet.init(jax.random.key(0), images)
    within = jax.jit(lambda: features_of(resnet, variables, images))()
    np.testing.assert_allclose(features_of(resnet, variables, images), within, atol=1e-5)


@pytest.mark.parametrize(("choice", "size"), [("image", 3), ("batch", 8)])
def test_large_images_are_read_a_few_at_a_time_unless_they_vote(choice, size, monkeypatch):
    monkeypatch.setattr("cflat_jax.backends.cpu._CACHED_VALUES", 3 * 8 * 8 * 3)
    images = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), np.uint8)
    options = {"method": "l2p", "backbone": "vit1", "image_size": 8, "prompt_choice": choice}

    def first_reading(reader, *_):
        raise SystemExit(reader.batch_size)

    monkeypatch.setattr(Reader, "each", first_reading)
    with pytest.raises(SystemExit) as read:
        run(data=(images, np.arange(16) % 2), epochs=1, eval_batch_size=8, **options)
    assert read.value.code == size
