"""The call that owns the loss: parts of a batch, and what can follow it."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
import cflat_jax.linen
from tests.optim.problems import (
    OF_THE_CHECK,
    batches,
    drive,
    early_turbo,
    every_kind,
    flat,
    grad_evals,
    initial_params,
    loss,
    train,
    with_sgd,
)

X, Y = (part[0] for part in batches(1))


def first_step(loss_fn, *args, optimizer=None, params=None, **options):
    optimizer = optimizer or cflat_jax.cflat(0.3)
    params = initial_params() if params is None else params
    loss_and_grad = cflat_jax.value_and_grad(optimizer, loss_fn, **options)
    return jax.jit(loss_and_grad)(optimizer.init(params), params, *args)[:2]


def train_with(optimizer, tx, data, loss_fn=loss, **options):
    loss_and_grad = cflat_jax.value_and_grad(optimizer, loss_fn, **options)

    @jax.jit
    def step(params, states, batch):
        _, grads, flat_state = loss_and_grad(states[0], params, batch)
        updates, opt_state = tx.update(grads, states[1], params)
        return optax.apply_updates(params, updates), (flat_state, opt_state)

    params = initial_params()
    return drive(step, params, (optimizer.init(params), tx.init(params)), data)


@every_kind
def test_equals_the_link_in_a_chain(make):
    found, states = train_with(make(), optax.sgd(0.05, momentum=0.9), batches(20))
    expected, state = train(with_sgd(make()))
    chex.assert_trees_all_close(found, expected, atol=1e-4)
    of_the_check = 0 if make is cflat_jax.msam else OF_THE_CHECK
    assert grad_evals(states) + of_the_check == grad_evals(state)


PARTS = [{"accumulate": 4}, {"share": 0.25}, {"shards": 2, "accumulate": 2, "share": 0.5}]
MASK = np.arange(4) < np.array([4, 1, 3, 0, 1, 2, 4, 0])[:, None]


def squared_errors(params, x, y):
    return (jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] - y) ** 2


def masked_loss(params, batch):
    x, y, mask = batch
    return (squared_errors(params, x, y) * mask).sum() / mask.sum()


@pytest.mark.parametrize("parts", PARTS, ids=str)
def test_masked_loss_in_parts_equals_the_whole_batch(parts):
    """With four turns, rows 3 and 7 make a part that is all padding."""
    optimizer = cflat_jax.cflat(0.3 if parts.keys() == {"accumulate"} else 0.0)
    expected = first_step(masked_loss, (X, Y, MASK), optimizer=optimizer)
    found = first_step(
        masked_loss, (X, Y, MASK), optimizer=optimizer, weight=lambda b: b[2].sum(), **parts
    )
    chex.assert_trees_all_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("parts", PARTS, ids=str)
def test_summed_loss_and_auxiliary_values_in_parts(parts):
    def summed(params, batch):
        errors = squared_errors(params, *batch)
        aux = {"float": jnp.float32(errors.size), "mean": errors.mean(), "rows": errors}
        return errors.sum(), aux | {"integer": jnp.int32(len(errors))}

    how = {"float": "sum", "mean": "mean", "rows": None, "integer": None}
    options = {"optimizer": cflat_jax.sam(0.0), "has_aux": True}
    found = first_step(summed, (X, Y), reduction="sum", aux_reduction=how, **options, **parts)
    chex.assert_trees_all_close(found, first_step(summed, (X, Y), **options), rtol=1e-5, atol=1e-5)
    assert (found[0][1]["float"], found[0][1]["integer"]) == (32, 8)


@pytest.mark.parametrize("parts", [{}, *PARTS], ids=str)
def test_keywords_go_to_the_loss_and_to_weight(parts):
    def scaled(params, batch, *, factor, key):
        return factor * loss(params, batch) + 0 * jax.random.normal(key)

    def weight(batch, *, factor, key):
        return len(batch[0])

    optimizer, params = cflat_jax.sam(0.0), initial_params()
    step = cflat_jax.value_and_grad(optimizer, scaled, weight=weight, **parts)
    found = step(optimizer.init(params), params, (X, Y), factor=3.0, key=jax.random.key(0), task=1)
    expected = optax.tree.scale(3, jax.value_and_grad(loss)(params, (X, Y)))
    chex.assert_trees_all_close(found[:2], expected, atol=1e-5)


def test_only_the_batch_is_split():
    def weighted(params, batch, unit_weights):
        return loss(params | {"b1": unit_weights * params["b1"]}, batch)

    as_long_as_the_batch = jnp.arange(8.0)
    found = first_step(weighted, (X, Y), as_long_as_the_batch, accumulate=4)
    expected = first_step(weighted, (X, Y), as_long_as_the_batch)
    chex.assert_trees_all_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_part_has_its_own_key_for_all_its_passes(make_key):
    def noisy(params, batch, keys):
        noise = jax.random.normal(keys["dropout"], batch.shape)
        return jnp.mean(noise * params), noise

    (_, noise), grads = first_step(
        noisy,
        jnp.zeros(8),
        {"dropout": make_key(0)},
        params=jnp.ones(()),
        has_aux=True,
        **PARTS[-1],
    )
    assert len(np.unique(noise)) == 8
    # The loss is linear, so only another key could make a further gradient differ.
    np.testing.assert_allclose(grads, noise.mean(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{}, PARTS[-1]], ids=str)
def test_equinox_model(parts):
    model, optimizer = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0)), early_turbo()
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def squares(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    step = eqx.filter_jit(cflat_jax.value_and_grad(optimizer, squares, **parts))
    found = step(optimizer.init(model), model, X)[:2]
    expected = first_step(
        lambda p, x: squares(eqx.combine(p, rest), x),
        X,
        optimizer=optimizer,
        params=arrays,
        **parts,
    )
    np.testing.assert_allclose(flat(found), flat(expected), atol=1e-5)


class TestWhatFollows:
    """On L = w²/2 at w = 4, SAM's gradient at a radius of 1 is 5."""

    def updates(self, tx, *loss_fns):
        params, sam = jnp.array(4.0), cflat_jax.sam(1.0)
        flat_state, state = sam.init(params), tx.init(params)
        for loss_fn in loss_fns:
            _, grads, flat_state = cflat_jax.value_and_grad(sam, loss_fn)(flat_state, params)
            updates, state = tx.update(grads, state, params)
        return updates

    def test_clipping(self):
        assert self.updates(optax.clip(4.5), lambda w: w**2 / 2) == 4.5

    def test_multisteps(self):
        tx = optax.MultiSteps(optax.identity(), 2)
        assert self.updates(tx, lambda w: w**2 / 2, lambda w: w**2) == (5 + 10) / 2

    def test_apply_if_finite(self):
        tx = optax.apply_if_finite(optax.identity(), 3)
        assert self.updates(tx, lambda w: -jnp.sqrt(4.5 - w)) == 0

    def test_loss_scaling(self):
        assert self.updates(optax.scale(1 / 1024), lambda w: 1024 * w**2 / 2) == 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"acumulate": 4}, TypeError, "acumulate"),
        ({"share": 0}, ValueError, "`share` must be"),
        ({"share": 25}, ValueError, "`share` must be"),
        ({"accumulate": 3}, ValueError, "8 rows cannot be split into 3 parts"),
        ({"reduction": "none"}, ValueError, "`reduction` must be"),
        ({"weight": 3.0}, ValueError, "`weight` must be a function"),
        ({"has_aux": True}, TypeError, "must return a pair"),
        ({"optimizer": cflat_jax.msam(), "share": 0.5}, ValueError, "has no `share`"),
        ({"optimizer": with_sgd(cflat_jax.sam())}, TypeError, "not a chain"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        first_step(loss, (X, Y), **options)


def test_labels_outside_the_batch_are_explained():
    with pytest.raises(TypeError, match="Only the batch is split"):
        first_step(lambda params, x, y: loss(params, (x, y)), X, Y, accumulate=2)


def test_misspelt_keyword_of_a_helper():
    with pytest.raises(TypeError, match="acumulate"):
        cflat_jax.linen.train_step(None, loss, (X, Y), acumulate=4)
