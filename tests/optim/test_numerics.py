"""Extreme gradients, low precision, and NaN."""

import contextlib
import warnings

import chex
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from tests.optim.problems import (
    batches,
    early_turbo,
    every_optimizer,
    flat,
    initial_params,
    loss,
    make_step,
    turbo_in_all_cases,
    update,
    with_sgd,
)


def scan_updates(tx, loss_fn, params, inputs):
    """Updates and states for each input, at fixed parameters. `scan` refuses changing dtypes."""

    def step(state, value):
        updates, state = update(tx, lambda p: loss_fn(p, value), params, state)
        return state, (updates, state)

    return jax.lax.scan(step, tx.init(params), inputs)[1]


def quartic(params, factor):
    return factor * jnp.sum(jnp.array([0.05, 0.1, 0.2]) * params**4)


@every_optimizer
def test_gradients_from_zero_to_huge(make):
    factors = jnp.repeat(jnp.array([0, 1e-38, 1e-30, 1e-20, 1, 1e18, 1e30, 0, 1]), 4)
    updates, states = scan_updates(make(), quartic, jnp.ones(3), factors)
    chex.assert_tree_all_finite((updates, states))
    np.testing.assert_array_equal(updates[factors == 0], 0)
    np.testing.assert_array_equal(states.task_step, 1 + np.arange(len(factors)))


def test_trigger_decides_alike_at_a_norm_of_1e18():
    factors = np.random.default_rng(0).lognormal(-1, 0.4, 80).astype("f")
    tx = cflat_jax.cflat_turbo()
    (updates, states), (huge_updates, huge_states) = (
        scan_updates(tx, quartic, jnp.ones(3), factors * scale) for scale in (1, 2.0**61)
    )
    assert huge_states.last_step.gradient_norm.max() > 1e18
    assert 5 < states.last_step.sharpness_fired[10:].sum() < 35
    chex.assert_trees_all_equal(states.last_step[:4], huge_states.last_step[:4])
    np.testing.assert_allclose(huge_updates / 2.0**61, updates, rtol=1e-5)


def test_tiny_gradients_are_still_normalised():
    tx = early_turbo(beta=0.8, trigger=None)
    ordinary, tiny = (
        scan_updates(tx, quartic, jnp.ones(3), jnp.full(3, s))[0] for s in (1.0, 2.0**-90)
    )
    np.testing.assert_allclose(np.float64(tiny) * 2.0**90, ordinary, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some trained parameters are in half precision")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("problem", ["linear", "one-dimensional", "spherical"])
def test_rounding_noise_is_not_reused(problem, dtype):
    """In these problems all gradients are parallel, so there is no orthogonal part."""
    size = 1 if problem == "one-dimensional" else 5000
    params, slope = jnp.asarray(np.random.default_rng(0).normal(size=(2, size)), dtype)

    def loss_fn(p, _):
        return jnp.sum(slope * p) if problem == "linear" else 0.35 * jnp.sum(p**2)

    tx = early_turbo(rho=2.0, lam=0.25, beta=0.8, trigger=None)
    updates, states = scan_updates(tx, loss_fn, params, jnp.zeros(2))
    np.testing.assert_array_equal(states.sharpness_cache.cached_component, 0)
    np.testing.assert_array_equal(states.flatness_cache.cached_component, 0)
    # Reuse then gives g_s = g and g_f = g_0 = g.
    expected = 1.25 * flat(jax.grad(loss_fn)(params, None))
    np.testing.assert_allclose(
        flat(updates[1]), expected, rtol=2 * float(jnp.finfo(dtype).eps), atol=1e-7
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some trained parameters are in half precision")
@turbo_in_all_cases(
    "types",
    {
        "float16": (["float16"] * 3, False),
        "bfloat16": (["bfloat16"] * 3, False),
        "mixed": (["bfloat16", "float32", "float16"], False),
        "float32-x64": (["float32"] * 3, True),
        "mixed-x64": (["float64", "float16", "bfloat16"], True),
    },
    "mixed-x64",
)
def test_dtypes_never_change(make, types):
    dtypes, enable_x64 = types
    with jax.enable_x64(enable_x64):
        items = zip(initial_params().items(), dtypes, strict=True)
        params = {name: leaf.astype(dtype) for (name, leaf), dtype in items}
        tx = make(rho=optax.linear_schedule(0.5, 0.1, 10))
        state, batch = tx.init(params), tuple(part[0] for part in batches(1))
        after = jax.eval_shape(
            lambda s: update(tx, lambda p: loss(p, batch), params, s, task=1), state
        )
        chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))
        assert not any(leaf.weak_type for leaf in jax.tree.leaves((after[1], state)))
        # Gradients above 256 overflow float16 when they are squared.
        updates, states = scan_updates(tx, lambda p, b: 500 * loss(p, b), params, batches(6))
        assert np.isfinite(flat((updates, states))).all()
        assert np.abs(flat(updates)).max() > 256


def test_grad_fn_may_return_another_dtype():
    tx, params = early_turbo(rho=0.5, lam=0), jnp.ones(1)
    step = jax.jit(
        lambda s: tx.update(2 * params, s, params, grad_fn=lambda p: jnp.bfloat16(2 * p))
    )
    updates, _ = step(tx.init(params))
    assert updates.dtype == jnp.float32 and updates == 3


@pytest.mark.parametrize(
    ("dtype", "trained", "warns"),
    [
        ("bfloat16", True, True),
        ("float16", True, True),
        ("bfloat16", False, False),
        ("float32", True, False),
    ],
)
def test_warns_of_trained_half_precision_weights(dtype, trained, warns):
    tx = cflat_jax.cflat_turbo(mask=[True, trained])
    expectation = pytest.warns(UserWarning, match=f"{dtype}.*float32")
    with (
        warnings.catch_warnings(action="error"),
        expectation if warns else contextlib.nullcontext(),
    ):
        tx.init([jnp.ones(2), jnp.ones(2, dtype)])


class Sabotage:
    """A `grad_fn` whose n-th evaluation from now on has one bad entry."""

    def __init__(self):
        self.countdown, self.bad = -1, np.nan

    def _offset(self, _):
        self.countdown -= 1
        return np.array([0, self.bad if self.countdown == 0 else 0, 0], np.float32)

    def __call__(self, params):
        offset = jax.experimental.io_callback(self._offset, params, params, ordered=True)
        return jax.grad(quartic)(params, 1.0) + offset


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("tx", "passes"),
    [
        (cflat_jax.cflat_turbo(k=1, trigger=0.0), 4),
        (cflat_jax.cflat_turbo(k=1, trigger=None, lam=0), 4),
        (early_turbo(beta=0.8, k=5, trigger=0.0), 2),
        (cflat_jax.cflat(), 4),
        (cflat_jax.sam(), 2),
        (cflat_jax.looksam(k=1), 2),
        (cflat_jax.ae_sam(), 2),
        (cflat_jax.ss_sam(probability=1.0, key=jax.random.key(0)), 2),
    ],
    ids=["turbo", "turbo-no-trigger", "turbo-reuse", "cflat", "sam", "looksam", "ae_sam", "ss_sam"],
)
def test_bad_gradient_in_any_pass_shows_and_leaves_the_state(tx, passes, bad):
    grad_fn = Sabotage()
    grad_fn.bad = bad
    step = jax.jit(lambda p, s, task: tx.update(grad_fn(p), s, p, grad_fn=grad_fn, task=task))
    _, before = jax.block_until_ready(step(jnp.ones(3), tx.init(jnp.ones(3)), 0))
    for task in (0, 1):
        for failing in range(1, passes + 1):
            grad_fn.countdown = failing
            updates, after = jax.block_until_ready(step(jnp.array([1.2, 1.3, 1.1]), before, task))
            assert grad_fn.countdown <= 0
            assert not np.isfinite(updates).all()
            assert after.grad_evals == before.grad_evals + failing - grad_fn.countdown
            chex.assert_trees_all_equal(after._replace(grad_evals=0), before._replace(grad_evals=0))


def test_apply_if_finite_after_us_skips_the_bad_step():
    tx = optax.chain(early_turbo(), optax.apply_if_finite(optax.adam(0.1), 3))

    def only_finite_at(origin):
        def loss_fn(params, batch):
            moved = jnp.any(params["w1"] != origin["w1"])
            return loss(params, batch) * jnp.where(moved, jnp.nan, 1)

        return loss_fn

    params, batch = initial_params(), tuple(part[0] for part in batches(1))
    same, state = jax.jit(make_step(tx, only_finite_at(params)))(params, tx.init(params), batch)
    chex.assert_trees_all_equal(same, params)
    assert optax.tree.get(state, "total_notfinite") == 1
    step = jax.jit(make_step(tx))
    chex.assert_trees_all_equal(
        step(same, state, batch)[0], step(params, tx.init(params), batch)[0]
    )


@pytest.mark.slow
def test_update_can_be_differentiated():
    """Meta-learning differentiates through an optimizer. Here, with respect to rho."""
    params, batch = initial_params(), tuple(part[0] for part in batches(1))

    @jax.jit
    def loss_after_a_step(rho):
        tx = with_sgd(early_turbo(rho))
        return loss(make_step(tx)(params, tx.init(params), batch)[0], batch)

    slope = (loss_after_a_step(0.31) - loss_after_a_step(0.29)) / 0.02
    np.testing.assert_allclose(jax.grad(loss_after_a_step)(0.3), slope, rtol=1e-2)
