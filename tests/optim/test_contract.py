"""What all the optimizers promise alike."""

import functools
import subprocess
import sys

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from tests.optim.problems import (
    OF_THE_CHECK,
    Calls,
    batches,
    drive,
    early_turbo,
    every_kind,
    every_optimizer,
    flat,
    grad_evals,
    initial_params,
    loss,
    make_step,
    train,
    turbo_in_all_cases,
    update,
    with_sgd,
)


def test_import_loads_only_jax_and_optax():
    code = (
        "import sys, jax, optax; before = set(sys.modules); from cflat_jax import *;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(*sorted(new - sys.stdlib_module_names - {'jax'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["cflat_jax"]


@every_optimizer
def test_learns_with_one_compilation_and_donated_buffers(make):
    tx, params, traces = with_sgd(make()), initial_params(), []
    assert isinstance(make(), optax.GradientTransformationExtraArgs)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch, task):
        traces.append(None)
        return make_step(tx)(params, state, batch, task=task, meant_for_another_link=1.0)

    x = batches(1)[0][0]
    before, state = loss(params, (x, np.sin(x))), tx.init(params)
    for index in range(150):
        params, state = step(params, state, (x, np.sin(x)), index // 50)
    assert loss(params, (x, np.sin(x))) < before / 20
    assert len(traces) == 1
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))


@turbo_in_all_cases("loop", {loop: loop for loop in ("eager", "jit", "scan")}, "jit")
def test_grad_evals_counts_the_gradients_that_ran(make, loop):
    tx, params, calls, data = with_sgd(make()), initial_params(), Calls(), batches(30)
    is_msam = make is cflat_jax.msam

    def step(params, state, batch):
        grad_fn = calls.watch(jax.grad(lambda p: loss(p, batch)))
        # MSAM counts on the caller's gradient being dropped, which watching it would prevent.
        grads = jax.grad(loss)(params, batch) if is_msam else grad_fn(params)
        updates, state = tx.update(grads, state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    if loop == "scan":
        result, _ = jax.lax.scan(lambda c, b: (step(*c, b), None), (params, tx.init(params)), data)
    else:
        result = drive(jax.jit(step) if loop == "jit" else step, params, tx.init(params), data)
    assert grad_evals(result[1]) == len(calls.points)
    assert (grad_evals(result[1]) > 30 + OF_THE_CHECK) != is_msam
    chex.assert_trees_all_close(result[0], train(tx, steps=30)[0], atol=1e-4)


@every_optimizer
def test_loss_is_traced_once_for_all_branches(make):
    tx, params, traces = make(), initial_params(), []

    def grad_fn(params):
        traces.append(None)
        return jax.tree.map(jnp.sin, params)

    jax.jit(lambda p, s: tx.update(p, s, p, grad_fn=grad_fn)).lower(params, tx.init(params))
    assert len(traces) == 1


@every_optimizer
def test_new_task_restarts_all_but_the_count(make):
    tx = optax.chain(make(rho=lambda step: 0.2 / (1 + step)), optax.sgd(0.05))
    step = jax.jit(make_step(tx))
    params, used = drive(step, initial_params(), tx.init(initial_params()), batches(7), task=0)
    continued = drive(step, params, used, batches(9, seed=1), task=1)
    fresh = drive(step, params, tx.init(params), batches(9, seed=1), task=1)
    chex.assert_trees_all_equal(continued[0], fresh[0])
    checked_again = 0 if make is cflat_jax.msam else OF_THE_CHECK
    assert grad_evals(continued[1]) == grad_evals(used) + grad_evals(fresh[1]) - checked_again


@every_optimizer
def test_omitted_task_continues_the_current_one(make):
    tx, params = make(), initial_params()
    step = make_step(with_sgd(tx))
    params, state = drive(step, params, with_sgd(tx).init(params), batches(2), task=4)
    _, (state, _) = drive(step, params, state, batches(1))
    assert (state.last_task, state.task_step) == (4, 3)


@turbo_in_all_cases(
    "mask",
    {
        "tree": {"w1": False, "b1": True, "w2": True},
        "function": lambda p: {n: n != "w1" for n in p},
    },
    "tree",
)
def test_mask_equals_training_the_subtree(make, mask):
    params = initial_params()
    frozen = {"w1": params["w1"]}
    masked, state = train(optax.chain(make(mask=mask), optax.sgd(0.05)))
    subtree, subtree_state = train(
        optax.chain(make(), optax.sgd(0.05)),
        {"b1": params["b1"], "w2": params["w2"]},
        loss_fn=lambda p, batch: loss(p | frozen, batch),
    )
    np.testing.assert_array_equal(masked["w1"], params["w1"])
    chex.assert_trees_all_close(masked, subtree | frozen, atol=1e-5)
    # Equal sizes and values: the frozen leaf has no cache and has entered no norm.
    np.testing.assert_allclose(flat(state[0]), flat(subtree_state[0]), rtol=1e-3, atol=1e-5)


def test_on_trained_keeps_weight_decay_from_frozen_leaves():
    flat_tx, params = cflat_jax.sam(mask={"w1": False, "b1": True, "w2": True}), initial_params()
    adamw, frozen = optax.adamw(0.01, weight_decay=0.5), {"w1": params["w1"]}
    found, state = train(optax.chain(flat_tx, flat_tx.on_trained(adamw)))
    expected, _ = train(
        optax.chain(cflat_jax.sam(), adamw),
        {"b1": params["b1"], "w2": params["w2"]},
        loss_fn=lambda p, batch: loss(p | frozen, batch),
    )
    np.testing.assert_array_equal(found["w1"], params["w1"])
    chex.assert_trees_all_close(found, expected | frozen, atol=1e-5)
    assert optax.tree.size(optax.tree.get(state, "mu")) == 8 + 8 * 4


@every_optimizer
def test_saved_state_continues_bit_for_bit(make):
    tx, params = with_sgd(make()), initial_params()
    step = jax.jit(make_step(tx))
    # With k = 3, two steps leave the caches between refreshes.
    halfway = drive(step, params, tx.init(params), batches(2))
    saved = flax.serialization.to_bytes(halfway)
    restored = flax.serialization.from_bytes((params, tx.init(params)), saved)
    rest = batches(15, seed=1)
    chex.assert_trees_all_equal(drive(step, *restored, rest), drive(step, *halfway, rest))


@every_kind
@pytest.mark.parametrize(
    "params",
    [{}, {"a": None, "b": np.ones(2, "f")}, {"a": np.ones((0, 3), "f"), "b": 1.5}],
    ids=["empty", "none", "zero-size and scalar"],
)
def test_unusual_trees(make, params):
    tx = make()

    def squares(params):
        return sum((jnp.sum(leaf**2) for leaf in jax.tree.leaves(params)), 0.0)

    updates, state = jax.jit(lambda p, s: update(tx, squares, p, s))(params, tx.init(params))
    assert jax.tree.structure(updates) == jax.tree.structure(params)
    chex.assert_tree_all_finite((updates, state))


@pytest.mark.parametrize("mask", [None, {"power": False, "w": True}])
def test_integer_leaves_pass_through(mask):
    tx = early_turbo(rho=0.5, lam=0, mask=mask)
    params = {"power": jnp.array(2), "w": jnp.array(1.0)}
    grad_fn = jax.grad(lambda p: p["w"] ** p["power"], allow_int=True)
    step = jax.jit(lambda p, s: tx.update(grad_fn(p), s, p, grad_fn=grad_fn)[0]["w"])
    assert step(params, tx.init(params)) == 3.0


def test_ss_sam_draws_at_its_rate_from_its_key():
    def draws(key, task):
        tx, params = cflat_jax.ss_sam(probability=0.3, key=key), jnp.ones(2)

        def step(state, _):
            _, new = update(tx, jnp.sum, params, state, task=task)
            return new, new.grad_evals - state.grad_evals - 1

        return jax.lax.scan(step, tx.init(params), length=2000)[1]

    first = draws(jax.random.key(0), 0)
    assert abs(first.mean() - 0.3) < 3 * (0.3 * 0.7 / 2000) ** 0.5
    np.testing.assert_array_equal(draws(jax.random.PRNGKey(0), 0), first)
    assert (draws(jax.random.key(1), 0) != first).any()
    assert (draws(jax.random.key(0), 1) != first).any()
