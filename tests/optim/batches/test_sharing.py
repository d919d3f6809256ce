"""A share of the batch: it never changes the loss, and it costs what it counts."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import cflat_jax
import cflat_jax.linen
import cflat_jax.nnx
from tests.optim.problems import OPTIMIZERS, batches, grad_evals
from tests.optim.reference import Reference
from tests.optim.test_reference import SAM
from tests.optim.test_relatives import PP, Rule, cflat_pp, gam, gsam
from tests.optim.test_value_and_grad import first_step, train_with

ROWS = np.random.default_rng(0).normal(size=(32, 4)).astype("f")
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4)).astype("f")


def pairs(w, x):
    rewards = jnp.tanh(x @ w).sum(1)
    return -jax.nn.log_sigmoid(rewards[0::2] - rewards[1::2]).mean()


def groups_of_eight(w, x):
    return -jax.nn.log_softmax(jnp.tanh(x @ w).sum(1).reshape(-1, 8))[:, 0].mean()


def in_batch_negatives(w, x):
    return -jnp.diag(jax.nn.log_softmax(x @ w @ x.T)).mean()


def batch_norm(w, x):
    return jnp.mean(jnp.tanh(jax.nn.standardize(x @ w, axis=0) + x) ** 2)


def masked_mean(w, x):
    """The first share has no row that counts."""
    counts = (x[:, :1] != ROWS[:8, 0]).all(1)
    return jnp.sum(counts * jnp.tanh(x @ w).sum(1)) / counts.sum()


COUPLED = [pairs, groups_of_eight, in_batch_negatives, batch_norm, masked_mean]


@pytest.mark.parametrize("loss", COUPLED)
@pytest.mark.parametrize("name", ["sam", "cflat", "steady"])
def test_radius_of_zero_gives_the_plain_gradient_of_any_loss(name, loss):
    optimizer = getattr(cflat_jax, name)(rho=0.0)
    found = first_step(loss, ROWS, optimizer=optimizer, params=WEIGHTS, share=0.25)
    chex.assert_trees_all_close(found, jax.value_and_grad(loss)(WEIGHTS, ROWS), atol=1e-6)


@pytest.mark.parametrize("name", ["sam", "cflat"])
def test_share_without_a_gradient_gives_a_plain_step(name):
    optimizer = OPTIMIZERS[name](rho=0.5)
    found = first_step(masked_mean, ROWS, optimizer=optimizer, params=WEIGHTS, share=0.25)
    chex.assert_trees_all_close(found, jax.value_and_grad(masked_mean)(WEIGHTS, ROWS), atol=1e-6)


def shares_seen(size, steps, **options):
    """Returns for each step the rows along whose gradient SAM climbed."""
    sam, origin = cflat_jax.sam(1.0), jnp.zeros(size)

    def loss(w, one_hot):
        return jnp.mean(one_hot @ w), w

    step = cflat_jax.value_and_grad(sam, loss, has_aux=True, share=0.25, **options)

    def climbed(state, _):
        (_, point), _, state = step(state, origin, jnp.eye(size))
        return state, point > 0

    return np.asarray(jax.lax.scan(climbed, sam.init(origin), length=steps)[1])


@pytest.mark.parametrize(("size", "length"), [(42, 10), (31, 8), (33, 8), (127, 32)])
def test_every_row_has_its_turn_beside_its_neighbours(size, length):
    blocks = -(-size // length)
    seen = shares_seen(size, 3 * blocks)
    assert seen.reshape(3, blocks, size).any(1).all()
    for rows in map(np.flatnonzero, seen):
        assert (len(rows), rows[-1] - rows[0]) == (length, length - 1)


@pytest.mark.parametrize("period", [2, 3, 4, 5, 8, 16])
def test_refreshes_or_epochs_of_any_period_meet_every_row(period):
    assert shares_seen(16, 400)[::period].any(0).all()


@pytest.mark.parametrize("accumulate", [8, 16])
def test_share_is_taken_of_the_whole_batch_however_small_the_parts(accumulate):
    np.testing.assert_array_equal(shares_seen(16, 4, accumulate=accumulate), shares_seen(16, 4))


def test_share_that_cannot_be_had_is_named():
    with pytest.warns(UserWarning, match="A share of 0.25 becomes 0.5"):
        assert shares_seen(8, 1, shards=4).sum() == 4


def sines(theta, batch):
    a, b = batch
    return jnp.mean(jnp.sin(a @ theta - b))


def quarters(steps):
    """Gives for each step a batch of eight, and NumPy's gradients on it and on its share."""
    rng = np.random.default_rng(0)
    for is_shared in np.tile(shares_seen(8, 40), (2, 1))[:steps]:
        a, b = rng.normal(0, 0.4, (8, 9)), rng.normal(size=8)

        def on(rows, a=a, b=b):
            return lambda point: np.cos(a[rows] @ point - b[rows]) @ a[rows] / len(b[rows])

        yield (a, b), on(slice(None)), on(is_shared)


@pytest.mark.usefixtures("x64")
def test_sam_climbs_on_the_share_and_descends_on_the_batch():
    sam, theta = cflat_jax.sam(0.1), np.linspace(-1, 1, 9)
    step, state = jax.jit(cflat_jax.value_and_grad(sam, sines, share=0.25)), sam.init(theta)
    for (a, b), of_batch, of_share in quarters(8):
        top = theta + 0.2 * of_share(theta) / np.linalg.norm(of_share(theta))
        value, grads, state = step(state, theta, (a, b))
        np.testing.assert_allclose(value, np.mean(np.sin(a @ top - b)), rtol=0, atol=1e-12)
        np.testing.assert_allclose(grads, of_batch(top), rtol=0, atol=1e-12)
    assert state.grad_evals == 10


OTHERS = {
    "cflat": (cflat_jax.cflat(0.2), lambda: Reference(0.2, trigger=None, k=1)),
    "turbo": (cflat_jax.cflat_turbo(0.2), lambda: Reference(0.2)),
    "steady": (
        cflat_jax.steady(0.2),
        lambda: Reference(0.2, beta="auto", k=9, trigger=None, compensate=True, refresh="age"),
    ),
    "looksam": (cflat_jax.looksam(0.2, 0.7), lambda: Reference(0.2, **SAM | {"beta": 0.7, "k": 5})),
    "ae_sam": (cflat_jax.ae_sam(0.2), lambda: Reference(0.2, **SAM | {"trigger": 0.0})),
    "ss_sam": (cflat_jax.ss_sam(0.2, 1.0, key=jax.random.key(0)), lambda: Reference(0.2, **SAM)),
    "gsam": (cflat_jax.gsam(0.3, 0.4), lambda: Rule(gsam)),
    "gam": (cflat_jax.gam(0.3, 0.7, 0.4, 0.2, rho_probe=0.1), lambda: Rule(gam)),
    "cflat_pp": (cflat_jax.cflat_pp(0.2, **PP), lambda: Rule(cflat_pp)),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("ours", "make_theirs"), OTHERS.values(), ids=OTHERS)
def test_others_measure_on_the_share_how_the_gradient_changes(ours, make_theirs):
    step = jax.jit(cflat_jax.value_and_grad(ours, sines, share=0.25))
    theirs, theta = make_theirs(), np.linspace(-0.5, 0.5, 9)
    state, on_the_share = ours.init(theta), 0
    for index, ((a, b), of_batch, of_share) in enumerate(quarters(80)):
        offset, before = of_batch(theta) - of_share(theta), theirs.grad_evals
        expected = theirs.step(theta, lambda x, f=of_share, c=offset: f(x) + c, index // 40)
        further = theirs.grad_evals - before - 1
        on_the_share += further + (further > 0)
        value, grads, state = step(state, theta, (a, b), task=index // 40)
        np.testing.assert_allclose(value, np.mean(np.sin(a @ theta - b)), rtol=0, atol=1e-12)
        np.testing.assert_allclose(grads, expected, rtol=0, atol=1e-10)
        theta = theta - 0.05 * expected
    assert on_the_share > 0
    assert state.grad_evals == pytest.approx(80 + on_the_share / 4, abs=3)


@pytest.mark.parametrize(
    ("name", "share", "cost"), [("sam", 0.25, 1.25), ("cflat", 0.25, 2), ("sam", 0.75, 2)]
)
def test_share_costs_what_it_counts(name, share, cost):
    params, batch = [jnp.eye(64)] * 6, jnp.ones((1024, 64))

    def deep(params, batch):
        return jnp.mean(jax.tree.reduce(lambda x, w: jnp.tanh(x @ w), params, batch))

    def flops(function, *args):
        return jax.jit(function).lower(*args).compile().cost_analysis()["flops"]

    optimizer = OPTIMIZERS[name]()
    ours = cflat_jax.value_and_grad(optimizer, deep, share=share)
    plain = flops(jax.value_and_grad(deep), params, batch)
    assert flops(ours, optimizer.init(params), params, batch) / plain == pytest.approx(cost, 0.03)
    _, states = train_with(optimizer, optax.sgd(0.05), batches(20), share=share)
    assert grad_evals(states) == 20 * cost


def test_sam_takes_two_passes_without_jit_too():
    sam, sizes = cflat_jax.sam(), []

    def noting(w, x):
        sizes.append(len(x))
        return pairs(w, x)

    cflat_jax.value_and_grad(sam, noting, share=0.25)(sam.init(WEIGHTS), WEIGHTS, ROWS)
    assert sizes == [8, 32]


@pytest.mark.parametrize("name", ["sam", "gsam"])
def test_rho_has_one_strength_with_any_share(name):
    """Where examples' gradients are unrelated, the correction has one length along the gradient."""
    rows = np.random.default_rng(0).normal(size=(64, 16384)).astype("f")
    params = jnp.zeros(16384)

    def squares(params, rows):
        return jnp.mean((rows @ params - 1) ** 2) / 2

    plain = jax.grad(squares)(params, rows)
    optimizer = OPTIMIZERS[name](rho=0.001)
    results = (
        first_step(squares, rows, optimizer=optimizer, params=params, share=share)[1]
        for share in (1, 0.5, 0.125)
    )
    whole, half, eighth = (jnp.vdot(grads - plain, plain) for grads in results)
    assert half / whole == pytest.approx(1, abs=0.1) == eighth / whole


@pytest.mark.parametrize("is_guarded", [False, True])
def test_linen_returns_the_loss_of_the_pass_that_it_took(is_guarded):
    """No value can leave the conditional of `apply_if_finite`, so there it is the loss at θ."""
    tx = optax.chain(cflat_jax.sam(0.5), optax.sgd(1.0))
    tx = optax.apply_if_finite(tx, 3) if is_guarded else tx
    state = TrainState.create(apply_fn=nn.relu, params={"w": WEIGHTS}, tx=tx)
    after, value = jax.jit(
        lambda state: cflat_jax.linen.train_step(
            state, lambda p, x: batch_norm(p["w"], x), ROWS, share=0.25
        )
    )(state)
    climb = jax.grad(batch_norm)(WEIGHTS, ROWS[:8])
    top = WEIGHTS + climb / jnp.linalg.norm(climb)
    expected = WEIGHTS - jax.grad(batch_norm)(top, ROWS)
    np.testing.assert_allclose(after.params["w"], expected, atol=1e-5)
    np.testing.assert_allclose(value, batch_norm(WEIGHTS if is_guarded else top, ROWS), atol=1e-5)


@pytest.mark.parametrize("name", ["sam", "cflat"])
def test_nnx_model_with_batch_norm_and_dropout_steps_as_without_a_share(name):
    def after_a_step(share):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )
        tx = optax.chain(OPTIMIZERS[name](rho=0.0), optax.sgd(0.1))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        value = cflat_jax.nnx.train_step(
            model, optimizer, lambda m, x: jnp.mean((m(x) - x) ** 2), ROWS, share=share
        )
        return value, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))

    chex.assert_trees_all_close(after_a_step(0.25), after_a_step(1), atol=1e-6)


def test_loss_that_cannot_take_the_share_is_explained():
    with pytest.raises(TypeError, match="has to accept fewer rows"):
        first_step(groups_of_eight, ROWS[:16], params=WEIGHTS, share=0.25)
