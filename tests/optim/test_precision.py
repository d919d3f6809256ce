"""Reads the precision of every product in programs that are lowered for a GPU and a TPU."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import cflat_jax
import cflat_jax.linen
import cflat_jax.nnx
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
    return set(precisions(step, optimizer.init(params), params, BATCH, platform=platform))


@both_platforms
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_differences_are_taken_in_full_float32(name, platform):
    expected = "DEFAULT" if name in NO_DIFFERENCE else "HIGHEST"
    assert of_value_and_grad(OPTIMIZERS[name](), platform=platform) == {expected}


def test_parts_and_convolutions_too():
    def convolved(params, batch):
        images = batch[0].reshape(-1, 4, 1)
        return jnp.mean(jax.lax.conv(images, params["w2"][..., None], (1,), "SAME") ** 2)

    assert of_value_and_grad(cflat_jax.cflat(), convolved, share=0.5, accumulate=2) == {"HIGHEST"}


def test_the_user_can_say_otherwise():
    with jax.default_matmul_precision("tensorfloat32"):
        assert of_value_and_grad(cflat_jax.cflat()) == {"HIGH"}
    with jax.default_matmul_precision("default"):
        assert of_value_and_grad(cflat_jax.cflat()) == {"DEFAULT"}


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

    assert set(precisions(linen_step, state, platform=platform)) == {"HIGHEST"}
    assert set(precisions(nnx_step, variables, platform=platform)) == {"HIGHEST"}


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
