"""Reads the precision of every product in programs that are lowered for a GPU and a TPU."""

import dataclasses
import importlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import cflat_jax
import cflat_jax.linen
import cflat_jax.nnx
from cflat_jax.optim.batches.measuring import measure_call
from cflat_jax.optim.core import precision
from tests.optim.problems import OPTIMIZERS, batches, initial_params, loss, update, with_sgd

BATCH = tuple(part[0] for part in batches(1))
NO_DIFFERENCE = {"sam", "ae_sam", "ss_sam", "msam"}
both_platforms = pytest.mark.parametrize("platform", ["cuda", "tpu"])


@pytest.fixture(autouse=True)
def as_in_a_users_program():
    with jax.default_matmul_precision(None):
        yield


def precisions(function, *args, platform="tpu"):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return [re.search("HIGHEST|HIGH|$", product)[0] or "DEFAULT" for product in products]


def of_value_and_grad(optimizer, loss_fn=loss, platform="tpu", **options):
    params, step = initial_params(), cflat_jax.value_and_grad(optimizer, loss_fn, **options)
    return precisions(step, optimizer.init(params), params, BATCH, platform=platform)


def raised_but_for_one_gradient(found, loss_fn=loss):
    plain = precisions(jax.value_and_grad(loss_fn), initial_params(), BATCH)
    return set(found) == {"DEFAULT", "HIGHEST"} and found.count("DEFAULT") == len(plain)


@both_platforms
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_differences_are_taken_in_full_float32(name, platform):
    found = of_value_and_grad(OPTIMIZERS[name](), platform=platform)
    if name in NO_DIFFERENCE:
        assert set(found) == {"DEFAULT"}
    else:
        assert raised_but_for_one_gradient(found)


def test_half_precision_products_are_left_alone():
    def halved(params, batch):
        return loss(*optax.tree.cast((params, batch), jnp.bfloat16)).astype(jnp.float32)

    assert set(of_value_and_grad(cflat_jax.cflat_turbo(), halved)) == {"DEFAULT"}


def test_pallas_kernel_is_left_alone():
    """Mosaic refuses full precision for bfloat16."""

    def attended(params, batch):
        tokens = jnp.resize(batch[0] @ params["w1"], (1, 1, 128, 128)).astype(jnp.bfloat16)
        return flash_attention(tokens, tokens, tokens).astype(jnp.float32).mean()

    turbo, params = cflat_jax.cflat_turbo(), initial_params()
    step = jax.make_jaxpr(cflat_jax.value_and_grad(turbo, attended))
    kernels = list(kernels_in(step(turbo.init(params), params, BATCH)))
    assert len(kernels) > 3 and all("dot_general" in text for text in kernels)
    assert not any("HIGHEST" in text for text in kernels)
    assert "HIGHEST" in of_value_and_grad(turbo, attended)


def kernels_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield str(equation.params["jaxpr"])
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from kernels_in(inner)


def test_parts_and_convolutions_too():
    def convolved(params, batch):
        images = batch[0].reshape(-1, 4, 1)
        return jnp.mean(jax.lax.conv(images, params["w2"][..., None], (1,), "SAME") ** 2)

    found = of_value_and_grad(cflat_jax.cflat(), convolved, share=0.5, accumulate=2)
    assert raised_but_for_one_gradient(found, convolved)


def test_the_user_can_say_otherwise():
    with jax.default_matmul_precision("tensorfloat32"):
        assert set(of_value_and_grad(cflat_jax.cflat())) == {"HIGH"}
    with jax.default_matmul_precision("default"):
        assert set(of_value_and_grad(cflat_jax.cflat())) == {"DEFAULT"}


@both_platforms
def test_helpers(platform):
    tx = with_sgd(cflat_jax.cflat_turbo())
    state = TrainState.create(apply_fn=None, params=initial_params(), tx=tx)
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    graph, variables = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def linen_step(state):
        return cflat_jax.linen.train_step(state, loss, BATCH)

    def nnx_step(variables):
        model, optimizer = nnx.merge(graph, variables)
        cflat_jax.nnx.train_step(model, optimizer, lambda m: jnp.mean(m(BATCH[0]) ** 2))
        return nnx.state(model)

    assert raised_but_for_one_gradient(precisions(linen_step, state, platform=platform))
    found = precisions(nnx_step, variables, platform=platform)
    assert found.count("DEFAULT") == 2 and "HIGHEST" in found  # The layer, and its gradient.


@both_platforms
def test_link_raises_all_but_the_callers_gradient(platform):
    tx, params = cflat_jax.cflat(), initial_params()
    grad_fn = jax.grad(lambda params: loss(params, BATCH))

    def step(params, state):
        return tx.update(grad_fn(params), state, params, grad_fn=grad_fn, check_gradient=False)

    found = precisions(step, params, tx.init(params), platform=platform)
    assert found.count("DEFAULT") == len(precisions(grad_fn, params))
    assert "HIGHEST" in found


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in NO_DIFFERENCE])
def test_link_subtracts_no_rounded_gradient(name, monkeypatch):
    """The CPU stands in for an accelerator, and the caller's gradient is rounded by hand."""
    tx = OPTIMIZERS[name](**{"level": 0.0} if name == "cflat_pp" else {})
    params, grad_fn = initial_params(), jax.grad(lambda params: loss(params, BATCH))
    exact, exact_state = update(tx, lambda p: loss(p, BATCH), params, tx.init(params))

    monkeypatch.setattr(precision, "is_low_by_default", lambda: jnp.array(True))
    rounded = optax.tree.cast(optax.tree.cast(grad_fn(params), jnp.bfloat16), jnp.float32)
    found, state = tx.update(rounded, tx.init(params), params, grad_fn=grad_fn)
    assert optax.tree.norm(optax.tree.sub(found, exact)) < 1e-6
    assert state.grad_evals == exact_state.grad_evals + 1


@pytest.mark.parametrize(("name", "gradients"), [("cflat", 4), ("gsam", 2), ("looksam", 3)])
def test_value_and_grad_subtracts_no_rounded_gradient(name, gradients, monkeypatch):
    """Where every step subtracts, the rounded gradient is dead code, and so costs nothing."""
    tx, params = OPTIMIZERS[name](), initial_params()
    _, exact, _ = cflat_jax.value_and_grad(tx, loss)(tx.init(params), params, BATCH)

    def with_rounded_gradient(*arguments, **keywords):
        measured = measure_call(*arguments, **keywords)
        rounded = optax.tree.cast(optax.tree.cast(measured.whole, jnp.bfloat16), jnp.float32)
        return dataclasses.replace(measured, whole=rounded, by_shard=rounded)

    monkeypatch.setattr(precision, "is_low_by_default", jax.jit(lambda: jnp.array(True)))
    module = importlib.import_module("cflat_jax.optim.value_and_grad")
    monkeypatch.setattr(module, "measure_call", with_rounded_gradient)
    _, found, state = jax.jit(cflat_jax.value_and_grad(tx, loss))(tx.init(params), params, BATCH)
    assert optax.tree.norm(optax.tree.sub(found, exact)) < 1e-5
    assert state.grad_evals == gradients
