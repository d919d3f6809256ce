"""What is done for the CPU's sake changes no result, and stays away from other devices."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from cflat_jax.cpu_tuning import layers
from cflat_jax.cpu_tuning.packing import packed
from cflat_jax.cpu_tuning.process import compile_tuned
from cflat_jax.cpu_tuning.shared_gradient import with_shared_gradient
from cflat_jax.models.backbones import BackboneOptions, open_backbone, train_features
from cflat_jax.models.resnet import ResNet
from cflat_jax.models.vit import ViT
from cflat_jax.training.optimizers import Flatness, OptimizerOptions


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
    monkeypatch.setattr(layers, "_WIDE", 8)
    rng, tuned = np.random.default_rng(0), resnet.clone(for_cpu=True)
    images, valid = rng.normal(size=(5, *shape, 3)).astype(dtype), np.arange(5) < 4
    shapes = jax.eval_shape(resnet.init, jax.random.key(0), images)
    assert shapes == jax.eval_shape(tuned.init, jax.random.key(0), images)
    params = jax.tree.map(lambda s: rng.normal(0, 0.4, s.shape).astype(dtype), shapes["params"])
    stats = jax.tree.map(lambda s: rng.uniform(1, 2, s.shape).astype(dtype), shapes["batch_stats"])

    expected = gradient_of(resnet, valid)(params, images, stats)
    lowered = gradient_of(tuned, valid).lower(params, images, stats)
    found = compile_tuned(lowered)(params, images, stats)
    for ours, flaxs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, flaxs, atol=tolerance * np.abs(flaxs).max(), rtol=0)


def test_tuned_vit_has_flaxs_values_and_gradients():
    vit, rng = ViT(width=8, depth=2, heads=2, mlp_size=16, patch_size=4), np.random.default_rng(0)
    images = rng.normal(size=(2, 8, 8, 3)).astype("f")
    shapes = jax.eval_shape(vit.init, jax.random.key(0), images)["params"]
    params = jax.tree.map(lambda s: rng.normal(0, 0.5, s.shape).astype("f"), shapes)
    found, expected = (
        gradient_of(v, None)(params, images, {}) for v in (vit.clone(for_cpu=True), vit)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-5, rtol=1e-4)


def test_packing_changes_no_update():
    params = {"large": jnp.linspace(-1, 1, 2**16 + 1), "small": (jnp.ones((2, 3)), jnp.float32(2))}
    grad_fn = jax.grad(lambda p: sum(jnp.sum(jnp.sin(3 * x)) for x in jax.tree.leaves(p)))

    def descend(tx):
        def step(carry, _):
            point, state = carry
            direction, state = tx.update(grad_fn(point), state, point, grad_fn=grad_fn)
            return (optax.tree.add_scale(point, -0.01, direction), state), state.grad_evals

        (point, state), evals = jax.lax.scan(step, (params, tx.init(params)), length=6)
        return point, evals, len(jax.tree.leaves(state.sharpness_cache.cached_component))

    turbo = cflat_jax.cflat_turbo(rho=5.0, k=3, trigger=None)
    ours, plain = descend(packed(turbo)), descend(turbo)
    chex.assert_trees_all_close(ours[:2], plain[:2], atol=1e-5)
    assert (ours[2], plain[2]) == (2, 3)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_only_the_cpu_gets_it(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    resnet = open_backbone("resnet8").sized(BackboneOptions(backbone="resnet8"), 8).module
    images = jnp.zeros((2, 8, 8, 3))
    variables = jax.eval_shape(resnet.init, jax.random.key(0), images)
    assert ("barrier" in jax.jit(resnet.apply).lower(variables, images).as_text()) == (
        platform == "cpu"
    )
    state = Flatness.of(OptimizerOptions(), 1, None).build().init({"a": jnp.zeros(2)})
    assert isinstance(state.sharpness_cache.cached_component, list) == (platform == "cpu")


@pytest.mark.parametrize(
    ("trigger", "beta", "costs"),
    [(0.0, 0.8, {1, 2, 3, 4}), (None, 0.8, {2, 4}), (None, "auto", {1, 4})],
)
def test_shared_gradient_is_compiled_once_and_changes_no_step(trigger, beta, costs):
    batches = np.random.default_rng(0).normal(size=(40, 4, 6)).astype("f")

    def descend(tx):
        def step(carry, batch):
            point, state = carry
            grad_fn = jax.grad(lambda p: jnp.sum(jnp.tanh(batch @ p[0] + p[1]) ** 2))
            direction, state = tx.update(grad_fn(point), state, point, grad_fn=grad_fn)
            return (optax.tree.add_scale(point, -0.01, direction), state), state.grad_evals

        params = [jnp.linspace(-1, 1, 6), jnp.float32(0.5)]
        compiled = jax.jit(lambda: jax.lax.scan(step, (params, tx.init(params)), batches))
        compiled = compiled.lower().compile()
        return compiled(), compiled.as_text().count(" tanh(")

    turbo = cflat_jax.cflat_turbo(rho=0.3, beta=beta, k=3, trigger=trigger)
    (ours, copies), (plain, plain_copies) = descend(with_shared_gradient(turbo)), descend(turbo)
    chex.assert_trees_all_close(ours, plain, atol=1e-5, rtol=1e-4)
    assert set(np.diff(ours[1])) == costs
    assert 2 * copies == plain_copies > 0
