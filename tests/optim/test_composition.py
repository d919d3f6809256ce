"""The optimizers among other Optax transformations."""

import functools

import chex
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from tests.optim.problems import (
    batches,
    drive,
    every_optimizer,
    flat,
    grad_evals,
    initial_params,
    loss,
    train,
    update,
    with_sgd,
)
from tests.optim.reference import Reference

FOLLOWERS = {
    "adamw": optax.adamw(0.01, weight_decay=0.1),
    "clipping": optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
    "decay": optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.05, momentum=0.9)),
    "partition": optax.partition(
        {"weights": optax.sgd(0.05), "biases": optax.adam(0.01)},
        {"w1": "weights", "w2": "weights", "b1": "biases"},
    ),
    "freeze": optax.chain(optax.sgd(0.05), optax.freeze({"w1": True, "b1": False, "w2": False})),
    "plateau": optax.chain(optax.sgd(0.05), optax.contrib.reduce_on_plateau(0.5, patience=3)),
    "schedule_free": optax.contrib.schedule_free_sgd(0.05),
    "zero_nans": optax.chain(optax.zero_nans(), optax.sgd(0.05)),
}


def train_by_hand(follower, steps=20):
    """Feeds the NumPy version's corrected gradient to `follower`."""
    params, reference = initial_params(), Reference(k=3)
    state, grad_fn = follower.init(params), jax.jit(jax.grad(loss))
    _, unravel = jax.flatten_util.ravel_pytree(params)
    follow = jax.jit(optax.with_extra_args_support(follower).update)
    for batch in zip(*batches(steps), strict=True):
        corrected = reference.step(
            flat(params), lambda p, batch=batch: flat(grad_fn(unravel(p.astype("f")), batch)), 0
        )
        updates, state = follow(unravel(corrected.astype("f")), state, params, value=1.0)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.slow
@pytest.mark.parametrize("follower", FOLLOWERS.values(), ids=FOLLOWERS)
def test_chain_hands_on_the_corrected_gradient(follower):
    params, _ = train(optax.chain(cflat_jax.cflat_turbo(k=3), follower), value=1.0)
    chex.assert_trees_all_close(params, train_by_hand(follower), atol=1e-4)


def test_named_chain():
    turbo, adam = cflat_jax.cflat_turbo(k=3), optax.adam(0.01)
    params, state = train(optax.named_chain(("flat", turbo), ("adam", adam)))
    chex.assert_trees_all_close(params, train_by_hand(adam), atol=1e-4)
    assert isinstance(state["flat"], cflat_jax.TurboState)


def test_inside_schedule_free():
    turbo = cflat_jax.cflat_turbo(k=3)
    params, _ = train(optax.contrib.schedule_free(optax.chain(turbo, optax.sgd(0.05)), 0.05))
    expected = train_by_hand(optax.contrib.schedule_free(optax.sgd(0.05), 0.05))
    chex.assert_trees_all_close(params, expected, atol=1e-4)


def test_sam_agrees_with_optax_contrib():
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    theirs = optax.contrib.sam(optax.sgd(0.05, momentum=0.9), ascent, opaque_mode=True)

    @jax.jit
    def step(params, state, batch):
        def grad_fn(params, _=0):
            return jax.grad(loss)(params, batch)

        updates, state = theirs.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    expected, _ = drive(step, initial_params(), theirs.init(initial_params()), batches(20))
    chex.assert_trees_all_close(train(with_sgd(cflat_jax.sam(0.1)))[0], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (cflat_jax.cflat_turbo, {"num_tasks": 3, "k": 2, "cache_decay": 0.5, "rho_probe": 0.02}),
        (cflat_jax.cflat_turbo, {"trigger": None, "refresh": "age"}),
        (cflat_jax.cflat, {"mask": {"w1": True, "b1": False, "w2": True}}),
        (cflat_jax.sam, {"rho": optax.linear_schedule(0.2, 0.0, 20)}),
        (cflat_jax.looksam, {}),
        (cflat_jax.ae_sam, {}),
        (cflat_jax.ss_sam, {"key": jax.random.key(0)}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_inject_hyperparams_changes_nothing(factory, options):
    injected = train(with_sgd(optax.inject_hyperparams(factory)(**options)), task=1)
    plain = train(with_sgd(factory(**options)), task=1)
    chex.assert_trees_all_close(injected[0], plain[0], atol=1e-4)
    assert grad_evals(injected[1]) == grad_evals(plain[1])


def test_injected_hyperparameter_can_be_set():
    factory = optax.inject_hyperparams(cflat_jax.sam, static_args="mask")
    tx, params = factory(rho=0.5, mask=lambda _: True), jnp.array(1.0)
    state = optax.tree.set(tx.init(params), rho=jnp.array(2.0))
    assert jax.jit(lambda s: update(tx, jnp.square, params, s)[0])(state) == 6


@pytest.mark.filterwarnings("ignore:Some trained parameters are in half precision")
def test_injection_with_bfloat16_needs_a_float32_dtype():
    params = initial_params(jnp.bfloat16)
    with pytest.raises(ValueError, match=r"trigger_decay.*hyperparam_dtype"):
        optax.inject_hyperparams(cflat_jax.cflat_turbo)(trigger_decay=0.999).init(params)
    factory = optax.inject_hyperparams(cflat_jax.cflat_turbo, hyperparam_dtype=jnp.float32)
    state = factory(trigger_decay=0.999).init(params)
    assert state.hyperparams["trigger_decay"] == np.float32(0.999)


@every_optimizer
def test_tree_utilities_beside_adam(make):
    tx = optax.chain(make(mask={"w1": True, "b1": False, "w2": True}), optax.adam(0.01))
    _, state = train(tx, steps=3)
    assert optax.tree.get(state, "count") == optax.tree.get(state, "task_step") == 3
    assert optax.tree.get(state, "mu").keys() == {"w1", "b1", "w2"}
    assert grad_evals(optax.tree.set(state, grad_evals=0)) == 0
    mapped = optax.tree.map_params(tx, lambda _: "like a parameter", state)
    for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(mapped), strict=True):
        assert isinstance(after, str) == (before.ndim > 0)


def test_update_itself_can_be_jitted():
    tx, params = cflat_jax.sam(0.5), jnp.array(1.0)
    grad_fn = jax.tree_util.Partial(jax.grad(lambda factor, w: factor * w**2, argnums=1), 2.0)
    assert jax.jit(tx.update)(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)[0] == 6


def test_microbatches_equal_the_full_batch():
    tx, params = with_sgd(cflat_jax.cflat_turbo(k=3)), initial_params()
    mean = optax.microbatching.AccumulationType.MEAN
    accumulated = optax.microbatch(jax.grad(loss), argnums=1, microbatch_size=2, accumulator=mean)

    @jax.jit
    def step(params, state, batch):
        def grad_fn(params):
            return accumulated(params, batch)

        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    result, expected = drive(step, params, tx.init(params), batches(20)), train(tx)
    chex.assert_trees_all_close(result[0], expected[0], atol=1e-4)
    assert grad_evals(result[1]) == grad_evals(expected[1])


def test_lookahead_with_bound_arguments():
    inner, params = optax.chain(cflat_jax.sam(1.0), optax.sgd(0.1)), jnp.array(4.0)
    grad_fn = jax.grad(lambda w: w**2 / 2)
    bound = optax.GradientTransformation(
        inner.init, functools.partial(inner.update, grad_fn=grad_fn)
    )
    tx = optax.lookahead(bound, sync_period=2, slow_step_size=0.5)
    both = optax.LookaheadParams.init_synced(params)
    updates, _ = tx.update(grad_fn(both.fast), tx.init(both), both)
    assert updates.fast == -0.5


def test_line_search_with_a_value_fn_that_names_our_keywords():
    tx = optax.chain(
        cflat_jax.sam(0.01), optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)
    )
    params = jnp.array([1.0, 2.0])

    def value_fn(w, grad_fn=None, task=None):
        return jnp.sum(w**4)

    value, grad = jax.value_and_grad(value_fn)(params)
    updates, _ = update(
        tx, value_fn, params, tx.init(params), value=value, grad=grad, value_fn=value_fn, task=0
    )
    assert value_fn(params + updates) < value
