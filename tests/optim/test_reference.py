"""Every step against the NumPy version, and C-Flat against its authors' optimizer."""

import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from tests.optim import problems
from tests.optim.problems import OF_THE_CHECK, flat, update
from tests.optim.reference import Reference

pytestmark = pytest.mark.usefixtures("x64")
TASKS = [0] * 150 + [1] * 150 + [3] * 150 + [1] * 20
SAM = {"flatness": False, "trigger": None, "k": 1, "refresh": "age"}


def follow(tx, reference, frozen=0):
    """Trains with both on Σ w·sin(Aθ − b). Yields our state after each matching update."""

    def as_tree(theta):
        return {"a": theta[:2], "b": {"c": theta[2:8].reshape(2, 3), "d": theta[8]}}

    @jax.jit
    def ours(theta, state, a, b, weight, task):
        def loss(params):
            vector = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])
            return weight * jnp.sum(jnp.sin(a @ vector - b))

        return update(tx, loss, as_tree(theta), state, task=task)

    rng = np.random.default_rng(0)
    theta = rng.normal(0, 0.3, 9)
    state = tx.init(as_tree(theta))
    for task in TASKS:
        a, b, weight = rng.normal(size=(6, 9)), rng.normal(size=6), rng.lognormal(-1.5, 0.15)

        def gradient(point, a=a, b=b, weight=weight):
            return weight * a.T @ np.cos(a @ point - b)

        def restricted(tail, head=theta[:frozen], gradient=gradient):
            return gradient(np.concatenate([head, tail]))[frozen:]

        expected = np.zeros_like(theta)
        expected[frozen:] = reference.step(theta[frozen:], restricted, task)
        updates, state = ours(theta, state, a, b, weight, task)
        np.testing.assert_allclose(flat(updates), expected, rtol=0, atol=1e-11)
        is_msam = hasattr(state, "velocity")
        assert state.grad_evals == reference.grad_evals + (0 if is_msam else OF_THE_CHECK)
        yield state
        theta = theta - 0.05 * expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_tasks": 4},
        {"num_tasks": 4, "k": 2, "k_growth": 3, "trigger": 0.2, "rho": 0.3},
        {"refresh": "age"},
        {"refresh": "age", "num_tasks": 4, "k": 3, "trigger": 0.2},
        {"refresh": "age", "beta": "auto", "trigger": 0.2, "num_tasks": 4},
        {"beta": 0.0},
        {"spread": "variance", "trigger": 2.0},
        {"trigger": None, "num_tasks": 4},
        {"trigger": None, "refresh": "age", "k": 4, "cache_decay": 0.6},
        {"cache_decay": 0.5, "trigger_decay": 0.7, "trigger": 0.5},
        {"beta": "auto", "trigger": None, "k": 2, "cache_decay": 0.3},
        {"beta": "auto", "trigger": 0.2, "num_tasks": 4},
        {"rho_probe": 0.01, "lam": 0.7, "beta": 0.3},
        {
            "rho": lambda j: 0.2 / (1 + j) ** 0.5,
            "rho_probe": lambda j: 0.01 + 0.001 * j,
            "trigger": lambda j: 1.0 - 0.0078125 * j,
        },
    ],
    ids=lambda options: ",".join(options) or "defaults",
)
def test_turbo(options):
    reference = Reference(**options)
    if "trigger" in options:  # Only the paper's trigger has the paper's β by default.
        options = {"beta": 0.8} | options
    # The step count is int32, whose arithmetic with floats is float32 even under x64.
    options = {
        name: (lambda j, f=value: f(j.astype(float))) if callable(value) else value
        for name, value in options.items()
    }
    for state in follow(cflat_jax.cflat_turbo(**options), reference):
        record = state.last_step
        path = [
            "refresh" if refreshed else "reuse" if fired else "off"
            for fired, refreshed in (record[:2], record[2:4])
        ]
        assert tuple(path) == reference.path
        assert record.reuse_interval == reference.k_t
        np.testing.assert_allclose(record[5:], reference.norms, rtol=1e-11)
        for term, moments in zip(
            "sf", (state.sharpness_moments, state.flatness_moments), strict=True
        ):
            np.testing.assert_allclose(moments, (reference.mu[term], reference.s[term] ** 0.5))


def test_all_nine_paths_through_a_step_agree():
    # At this radius ‖g_0‖ has little to do with ‖g‖, so the two triggers often disagree.
    options = {"rho": 2.0, "beta": 0.8, "k": 4, "trigger": 0.3, "refresh": "age"}
    reference = Reference(**options)
    paths = {reference.path for _ in follow(cflat_jax.cflat_turbo(**options), reference)}
    assert paths == set(itertools.product(["off", "refresh", "reuse"], repeat=2))


@pytest.mark.parametrize(
    ("make", "as_turbo", "evals_per_step"),
    [
        (cflat_jax.cflat_turbo, {}, None),
        (cflat_jax.cflat, {"trigger": None, "k": 1}, 4),
        (
            lambda **kw: cflat_jax.cflat(0.2, 0.5, rho_probe=0.03, **kw),
            {"trigger": None, "k": 1, "rho": 0.2, "lam": 0.5, "rho_probe": 0.03},
            4,
        ),
        (cflat_jax.sam, SAM, 2),
        (lambda **kw: cflat_jax.looksam(beta=0.7, **kw), SAM | {"k": 5, "beta": 0.7}, 1.2),
        (cflat_jax.ae_sam, SAM | {"trigger": 0.0}, None),
        (lambda **kw: cflat_jax.ss_sam(0.05, 1.0, key=jax.random.key(0), **kw), SAM, 2),
    ],
    ids=["turbo", "cflat", "cflat-probe", "sam", "looksam", "ae_sam", "ss_sam"],
)
@pytest.mark.parametrize("frozen", [0, 2], ids=["whole", "masked"])
def test_family(make, as_turbo, evals_per_step, frozen):
    tx = make(mask={"a": False, "b": True} if frozen else None)
    *_, state = follow(tx, Reference(**as_turbo), frozen)
    if evals_per_step:
        assert state.grad_evals == round(evals_per_step * len(TASKS)) + OF_THE_CHECK


@pytest.mark.parametrize(
    ("tx", "stated"),
    [
        (cflat_jax.looksam(), SAM | {"k": 5, "beta": "auto"}),
        (cflat_jax.cflat_turbo(trigger=None), {"trigger": None, "beta": "auto"}),
        (cflat_jax.cflat_turbo(trigger=0.0), {"trigger": 0.0, "beta": "auto"}),
        (cflat_jax.cflat_turbo(trigger=1.5), {"trigger": 1.5, "beta": 0.8}),
        (
            cflat_jax.steady(),
            {"trigger": None, "beta": "auto", "k": 9, "compensate": True, "refresh": "age"},
        ),
        (
            cflat_jax.cflat_turbo(trigger=lambda _: 0.0),
            {"trigger": 0.0, "beta": "auto"},
        ),
    ],
    ids=["looksam", "no trigger", "narrow margin", "wide margin", "steady", "scheduled margin"],
)
def test_beta_is_fitted_by_default_where_reuse_is_frequent(tx, stated):
    *_, state = follow(tx, Reference(**stated))
    assert state.task_step == 20


@pytest.mark.parametrize(
    ("name", "value"),
    [("trigger", 1.0), ("trigger", 0.5), ("trigger_decay", 0.9), ("trigger_decay", 0.85)],
)
def test_unset_beta_makes_no_jump_between_neighbouring_triggers(name, value):
    def trained(shift):
        tx = cflat_jax.cflat_turbo(0.2, k=3, refresh="age", **{name: value + shift})
        return problems.flat(problems.train(problems.with_sgd(tx))[0])

    np.testing.assert_allclose(trained(-1e-5), trained(1e-5), atol=2e-3)


def test_printed_rule_by_hand():
    """The trigger fires on the first seven steps of a steady gradient, and k is 3."""
    tx, params = cflat_jax.cflat_turbo(k=3), jnp.array([1.0, 2.0])
    state, gradients, is_plain = tx.init(params), [], []
    for _ in range(10):
        before = state.grad_evals
        updates, state = update(tx, lambda w: 100 * (w[0] ** 2 + 3 * w[1] ** 2), params, state)
        gradients.append(state.grad_evals - before)
        is_plain.append(updates.tolist() == [200, 1200])
    # Empty caches add nothing, steps 3 and 6 refresh them, and reuse takes only g_0.
    assert gradients == [1 + OF_THE_CHECK, 1, 4, 2, 2, 4, 2, 1, 1, 1]
    assert is_plain == [True] * 2 + [False] * 5 + [True] * 3


def test_interval_stops_growing_at_the_last_task():
    tx, params = cflat_jax.cflat_turbo(num_tasks=10), jnp.ones(2)
    states = (update(tx, jnp.sum, params, tx.init(params), task=task)[1] for task in (8, 9, 500))
    assert [state.last_step.reuse_interval for state in states] == [13, 14, 14]


@pytest.mark.parametrize(
    "make",
    [cflat_jax.cflat, lambda rho, lam: cflat_jax.cflat_turbo(rho, lam, k=1, trigger=None)],
    ids=["cflat", "turbo"],
)
def test_trajectory_of_the_authors_optimizer(make):
    """The figures are from WanNaa/C-Flat (8e626a3) on PyTorch 2.13, in float64."""
    saved = json.loads(Path(__file__).with_name("cflat_trajectory.json").read_text())
    x, y = jnp.array(saved["x"]), jnp.array(saved["y"])

    def loss(p):
        logits = jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    tx = optax.chain(
        make(saved["rho"], saved["lam"]),
        optax.add_decayed_weights(saved["weight_decay"]),
        optax.sgd(saved["learning_rate"], momentum=0.9),
    )
    params = {name: jnp.array(value) for name, value in saved["initial"].items()}
    state, step = tx.init(params), jax.jit(lambda p, s: update(tx, loss, p, s))
    for expected in saved["loss_before_each_step"]:
        assert abs(loss(params) - expected) < 1e-9
        updates, state = step(params, state)
        params = optax.apply_updates(params, updates)
    for name, expected in saved["final"].items():
        np.testing.assert_allclose(params[name], expected, rtol=0, atol=1e-9)
