"""Equinox, NNX filters, FP8, float16, long runs, warm-ups, and batches in parts."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import cflat_jax.linen
import cflat_jax.nnx
from cflat_jax import diagnostics
from tests.optim.problems import (
    OPTIMIZERS,
    batches,
    early_turbo,
    flat,
    initial_params,
    loss,
    update,
    with_sgd,
)

X, Y = (part[0] for part in batches(1))


def test_equinox_model_equals_its_arrays():
    layers = [eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(inference=True)]
    model, tx = eqx.nn.Sequential(layers), early_turbo()
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def squares(model):
        return jnp.sum(jax.vmap(model)(X) ** 2)

    @eqx.filter_jit
    def corrected(model, state):
        grad_fn = eqx.filter_grad(squares)
        return tx.update(grad_fn(model), state, model, grad_fn=grad_fn)

    expected = update(tx, lambda p: squares(eqx.combine(p, rest)), arrays, tx.init(arrays))
    np.testing.assert_allclose(flat(corrected(model, tx.init(arrays))), flat(expected), atol=1e-4)


def test_equinox_mask_made_from_the_arrays_serves_the_whole_model():
    model = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0))
    arrays = eqx.filter(model, eqx.is_inexact_array)
    mask = jax.tree.map(lambda leaf: leaf.ndim == 1, arrays)
    tx = early_turbo(mask=mask)
    grad_fn = eqx.filter_grad(lambda model: jnp.sum(jax.vmap(model)(X) ** 2))
    updates, _ = tx.update(grad_fn(model), tx.init(arrays), model, grad_fn=grad_fn)
    moves = [bool(leaf.any()) for leaf in jax.tree.leaves(updates)]
    assert moves == jax.tree.leaves(mask) == [False, True, False, True]


class Two(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.body, self.head = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        self.norm(x)  # Its statistics move, but the parts of a batch stay independent.
        return self.head(self.dropout(jnp.tanh(self.body(x))))


def nnx_step(tx, model=None, wrt=nnx.Param, **options):
    def loss_fn(model, batch):
        x, y = batch
        return jnp.mean(((out := model(x)) - y) ** 2), out

    model = model or Two()
    step = nnx.jit(
        lambda m, o: cflat_jax.nnx.train_step(m, o, loss_fn, (X, Y), has_aux=True, **options)
    )
    return model, step(model, nnx.Optimizer(model, with_sgd(tx), wrt=wrt))


@pytest.mark.parametrize(
    "mask", [nnx.PathContains("head"), nnx.Not(nnx.Any(*map(nnx.PathContains, ("body", "norm"))))]
)
def test_nnx_filter_as_mask(mask):
    masked, _ = nnx_step(early_turbo(0.5, mask=mask))
    alone, _ = nnx_step(early_turbo(0.5), wrt=nnx.PathContains("head"))
    chex.assert_trees_all_close(nnx.state(masked.head), nnx.state(alone.head), atol=1e-6)


@pytest.mark.parametrize(
    ("mask", "message"), [(nnx.Param, "wrt="), (nnx.PathContains("haed"), "selects no parameter")]
)
def test_nnx_filter_that_cannot_work(mask, message):
    with pytest.raises(ValueError, match=message):
        nnx_step(cflat_jax.sam(mask=mask))


def test_nnx_accumulation_equals_the_whole_batch():
    (whole, expected), (parts, found) = (
        nnx_step(cflat_jax.cflat(0.5), accumulate=n) for n in (1, 4)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-6)
    chex.assert_trees_all_close(*(nnx.state(m, nnx.Param) for m in (parts, whole)), atol=1e-6)
    np.testing.assert_allclose(parts.norm.mean[...], 0.01 * X.mean(0), atol=1e-7)


def test_nnx_parts_have_their_own_dropout_and_advance_the_stream():
    model = Two(0.5)
    optimizer = nnx.Optimizer(model, optax.set_to_zero(), wrt=nnx.Param)
    outputs = [
        cflat_jax.nnx.train_step(
            model, optimizer, lambda m, x: (m(x).sum(), m(x)), X[[0, 0]], has_aux=True, accumulate=2
        )[1]
        for _ in range(2)
    ]
    assert len(np.unique(np.vstack(outputs), axis=0)) == 4


def linen_steps(tx, count=1, **options):
    state = TrainState.create(apply_fn=None, params=initial_params(), tx=with_sgd(tx))
    step = jax.jit(lambda state, batch: cflat_jax.linen.train_step(state, loss, batch, **options))
    for batch in zip(*batches(count), strict=True):
        state, _ = step(state, batch)
    return state


def test_linen_accumulation_equals_the_whole_batch():
    whole, parts = (linen_steps(OPTIMIZERS["turbo"](), 12, accumulate=n) for n in (1, 2))
    np.testing.assert_allclose(flat(parts), flat(whole), rtol=1e-3, atol=1e-5)
    with pytest.raises(ValueError, match="split into 3 parts"):
        linen_steps(cflat_jax.sam(), accumulate=3)


@pytest.mark.parametrize("name", ["cflat", "turbo"])
def test_each_shard_is_perturbed_along_its_own_gradient(name):
    tx, params = OPTIMIZERS[name](rho=0.5), initial_params()
    halves = [(X[rows], Y[rows]) for rows in (slice(4), slice(4, 8))]
    each = [update(tx, lambda p, b=b: loss(p, b), params, tx.init(params))[0] for b in halves]
    expected = flat(params) - 0.05 * (flat(each[0]) + flat(each[1])) / 2
    found = linen_steps(tx, shards=2, accumulate=2).params
    np.testing.assert_allclose(flat(found), expected, atol=1e-6)
    assert np.abs(flat(linen_steps(tx).params) - expected).max() > 1e-3


@pytest.mark.parametrize("name", ["turbo", "cflat_pp"])
def test_equal_shards_decide_as_one_batch(name):
    def trained(copies):
        state = TrainState.create(
            apply_fn=None, params=initial_params(), tx=with_sgd(OPTIMIZERS[name]())
        )
        step = jax.jit(lambda s, b: cflat_jax.linen.train_step(s, loss, b, shards=copies)[0])
        for batch in zip(*batches(20), strict=True):
            state = step(state, [np.tile(part, (copies, 1)) for part in batch])
        return flat(state)

    np.testing.assert_allclose(trained(2), trained(1), rtol=1e-3, atol=1e-5)


def test_shards_on_their_own_devices():
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    whole, split = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in ((), ("data",)))
    state = TrainState.create(apply_fn=None, params=initial_params(), tx=with_sgd(cflat_jax.sam()))
    step = jax.jit(lambda s, b: cflat_jax.linen.train_step(s, loss, b, shards=mesh.size)[0])
    spread = step(jax.device_put(state, whole), jax.device_put((X, Y), split))
    np.testing.assert_allclose(flat(spread), flat(step(state, (X, Y))), atol=1e-6)


def test_fp8_scales_are_taken_over_as_flax_does():
    model = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables = model.init(jax.random.key(0), X)

    def loss_fn(params):
        return jnp.mean((model.apply(params, X) - Y) ** 2)

    ours, flax = (
        TrainState.create(apply_fn=None, params=variables, tx=with_sgd(tx))
        for tx in (early_turbo(0.0), optax.identity())
    )
    found = jax.jit(lambda s: cflat_jax.linen.train_step(s, loss_fn)[0])(ours)
    expected = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(loss_fn)(s.params)))(flax)
    chex.assert_trees_all_close(found.params, expected.params, atol=1e-6)


def test_reuse_stays_within_float16():
    tx, params = early_turbo(beta=0.8, trigger=None), jnp.ones(2)

    def grad_fn(w):
        return (jnp.array([6e4, 3e4]) + jnp.array([0, 9e3]) * (w - 1)).astype(jnp.float16)

    _, state = tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)
    updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
    assert not state.last_step.sharpness_refreshed and updates.max() == 65504


def test_counters_do_not_wrap():
    tx, params = cflat_jax.looksam(beta=0.7, k=3), initial_params()
    near = jnp.int32(2**31 - 4)
    state, fills = tx.init(params)._replace(grad_evals=near, task_step=near), []
    for _ in range(10):
        _, state = update(tx, lambda p: loss(p, (X, Y)), params, state)
        fills.append(int(state.sharpness_cache.filled_at))
        assert state.task_step > 2**29
    assert state.grad_evals == 2**31 - 1 and len(set(fills)) == 4


@pytest.mark.parametrize("name", ["turbo", "looksam"])
def test_radius_of_zero_is_the_base_optimizer(name):
    """The radius is 0 at steps 0, 1 and 4. Step 2 reuses what step 0 has measured."""
    always = {"beta": 0.8, "trigger": None} if name == "turbo" else {}
    tx = OPTIMIZERS[name](rho=lambda step: jnp.array([0, 0, 0.1, 0.1, 0, 0.1])[step], **always)
    params, is_plain = initial_params(), []
    state, gradient = tx.init(params), flat(jax.grad(loss)(params, (X, Y)))
    for _ in range(6):
        updates, state = update(tx, lambda p: loss(p, (X, Y)), params, state)
        is_plain.append((flat(updates) == gradient).all())
    assert is_plain == [True, True, True, False, True, False]


def test_precision_check():
    params = initial_params()

    def rounded(params, batch):
        return loss(jax.tree.map(lambda w: w.astype(jnp.bfloat16), params), batch)

    assert diagnostics.check_precision(loss, params, (X, Y), rho=0.01).is_sound
    found = diagnostics.check_precision(rounded, params, (X, Y), rho=0.002, exact_fn=loss)
    assert 0 < found.flatness < 0.95 and "Rounding blurs" in str(found)
    with pytest.raises(ValueError, match="exact_fn"):
        diagnostics.check_precision(rounded, params, (X, Y))
