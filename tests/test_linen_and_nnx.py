"""The one-call steps for Linen and NNX, on models with BatchNorm and dropout."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state

import cflat_jax.linen
import cflat_jax.nnx
from tests.optim.problems import OPTIMIZERS, batches, grad_evals

DATA = list(zip(*batches(4), strict=True))
SGD = optax.sgd(0.1, momentum=0.9)
# With radius 0, only another dropout mask could make an extra pass differ from the first.
NO_CORRECTION = optax.chain(cflat_jax.cflat_turbo(rho=0.0, k=1, trigger=-100.0), SGD)


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(8)(x))
        return nn.Dense(4)(nn.Dropout(0.5, deterministic=False)(jnp.tanh(x)))


class State(train_state.TrainState):
    batch_stats: dict


def linen_loss(params, state, batch):
    key = jax.random.fold_in(jax.random.key(0), state.step)
    variables = {"params": params, "batch_stats": state.batch_stats}
    out, mutated = state.apply_fn(variables, batch[0], mutable="batch_stats", rngs={"dropout": key})
    return jnp.mean((out - batch[1]) ** 2), mutated


@jax.jit
def linen_helper_step(state, batch):
    state, (_, mutated) = cflat_jax.linen.train_step(
        state, linen_loss, state, batch, has_aux=True, task=0
    )
    return state.replace(**mutated)


@jax.jit
def linen_plain_step(state, batch):
    grads, mutated = jax.grad(linen_loss, has_aux=True)(state.params, state, batch)
    return state.apply_gradients(grads=grads, **mutated)


def train_linen(step, tx, data=DATA):
    model = LinenModel()
    state = State.create(apply_fn=model.apply, tx=tx, **model.init(jax.random.key(0), DATA[0][0]))
    for batch in data:
        state = step(state, batch)
    return {"params": state.params, "stats": state.batch_stats, "step": state.step}, state.opt_state


class NnxModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.norm = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.input_dropout = nnx.Dropout(0.2)  # It gets its random stream with each call.

    def __call__(self, x, rngs):
        x = self.norm(self.hidden(self.input_dropout(x, rngs=rngs)))
        return self.head(self.dropout(jnp.tanh(x)))


def nnx_loss(model, batch, rngs):
    out = model(batch[0], rngs)
    return jnp.mean((out - batch[1]) ** 2), out


def nnx_helper_step(model, optimizer, batch, rngs):
    cflat_jax.nnx.train_step(model, optimizer, nnx_loss, batch, rngs, has_aux=True, task=0)


def nnx_plain_step(model, optimizer, batch, rngs):
    grad_fn = nnx.grad(nnx_loss, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=True)
    optimizer.update(model, grad_fn(model, batch, rngs)[0])


def train_nnx(step, tx, data=DATA, wrt=nnx.Param, wrap=nnx.jit):
    model, rngs, step = NnxModel(), nnx.Rngs(dropout=1), wrap(step)
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)
    for batch in data:
        step(model, optimizer, batch, rngs)
    params, stats, counts = nnx.state((model, rngs), nnx.Param, nnx.BatchStat, nnx.RngCount)
    values = {"params": params, "stats": stats, "step": [counts, optimizer.step[...]]}
    return nnx.as_pure(values), nnx.as_pure(optimizer.opt_state)


both_apis = pytest.mark.parametrize(
    ("train", "helper", "plain"),
    [
        (train_linen, linen_helper_step, linen_plain_step),
        (train_nnx, nnx_helper_step, nnx_plain_step),
    ],
    ids=["linen", "nnx"],
)


@both_apis
def test_all_passes_share_the_dropout_mask_of_the_plain_loop(train, helper, plain):
    result, state = train(helper, NO_CORRECTION)
    assert grad_evals(state) == 4 * len(DATA)
    chex.assert_trees_all_close(result, train(plain, SGD)[0], atol=1e-6)


@both_apis
@pytest.mark.parametrize("name", ["turbo", "cflat", "looksam"])
def test_statistics_move_once_from_the_unperturbed_pass(train, helper, plain, name):
    result, _ = train(helper, optax.chain(OPTIMIZERS[name](rho=0.5), SGD), DATA[:1])
    expected, _ = train(plain, SGD, DATA[:1])
    chex.assert_trees_all_close(result["stats"], expected["stats"], atol=1e-7)
    chex.assert_trees_all_equal(result["step"], expected["step"])
    assert optax.tree.norm(optax.tree.sub(result["params"], expected["params"])) > 1e-2


@both_apis
@pytest.mark.parametrize(
    "tx", [SGD, optax.scale(-0.1)], ids=["with extra arguments", "without extra arguments"]
)
def test_any_optax_optimizer_works(train, helper, plain, tx):
    chex.assert_trees_all_close(train(helper, tx)[0], train(plain, tx)[0], atol=1e-6)


@both_apis
def test_loss_reaches_the_chain_as_value(train, helper, plain):
    tx = optax.chain(cflat_jax.sam(), SGD, optax.contrib.reduce_on_plateau())
    assert 0 < optax.tree.get(train(helper, tx)[1], "best_value") < 100


@pytest.mark.parametrize("wrap", [nnx.jit, lambda step: step], ids=["jit", "eager"])
def test_nnx_filter_equals_mask(wrap):
    def in_head(params):
        return jax.tree.map_with_path(lambda path, _: "head" in jax.tree_util.keystr(path), params)

    def outside_head(params):
        return jax.tree.map(lambda flag: not flag, in_head(params))

    wrt = nnx.All(nnx.Param, nnx.PathContains("head"))
    by_filter = optax.chain(cflat_jax.cflat_turbo(), SGD)
    filtered, state = train_nnx(nnx_helper_step, by_filter, wrt=wrt, wrap=wrap)
    by_mask = optax.chain(cflat_jax.cflat_turbo(mask=in_head), SGD, optax.freeze(outside_head))
    masked, masked_state = train_nnx(nnx_helper_step, by_mask, wrap=wrap)
    chex.assert_trees_all_close(filtered, masked, atol=1e-5)
    for cache in (state[0].flatness_cache, masked_state[0].flatness_cache):
        assert optax.tree.size(cache.cached_component) == 8 * 4 + 4


def test_nnx_grad_as_grad_fn_is_explained():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, cflat_jax.sam(), wrt=nnx.Param)
    grads = nnx.grad(lambda model: model(DATA[0][0]).sum())(model)
    with pytest.raises(ValueError, match=r"rather than `nnx\.grad`"):
        optimizer.update(model, grads, grad_fn=lambda _: grads)


def test_linen_apply_gradients_points_to_the_helper():
    with pytest.raises(ValueError, match=r"cflat_jax\.linen\.train_step"):
        train_linen(linen_plain_step, NO_CORRECTION)
