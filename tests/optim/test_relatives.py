"""GSAM, GAM, C-Flat++, Momentum-SAM and adaptive radii, against float64 NumPy versions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from tests.optim.problems import update
from tests.optim.reference import Reference, orth, unit
from tests.optim.test_reference import follow

pytestmark = pytest.mark.usefixtures("x64")


class Rule:
    """Counts gradients and restarts with each task, around `rule(self, theta, grad)`."""

    task, grad_evals = None, 0

    def __init__(self, rule):
        self.rule = rule

    def step(self, theta, gradient, task):
        def grad(point):
            self.grad_evals += 1
            return gradient(point)

        if task != self.task:
            self.task, self.n, self.level, self.v = task, 0, 0.8, 0 * theta
        self.n += 1
        return self.rule(self, theta, grad)


def gsam(_, theta, grad):
    g_s = grad(theta + 0.3 * unit(g := grad(theta)))
    return g_s - 0.4 * orth(g, g_s)


def gam(_, theta, grad):
    g_s = grad(theta + 0.1 * unit(g := grad(theta)))
    g_0 = grad(proxy := theta + 0.3 * unit(g_s - g))
    h = 0.7 * g_s + 0.3 * grad(proxy + 0.1 * unit(g_0))
    return h - 0.2 * orth(g + 0.6 * g_0, h)


def cflat_pp(self, theta, grad):
    error = self.level / (1 + np.exp(-0.05 * (self.n - 10))) - np.linalg.norm(g := grad(theta))
    self.level -= 0.1 * error
    if error > 0:
        return g
    g_s = grad(theta + 0.2 * unit(g))
    g_0 = grad(proxy := theta + 0.2 * unit(g_s - g))
    return g_s + 0.2 * (grad(proxy + 0.05 * unit(g_0)) - g_0)


def msam(self, theta, grad):
    self.v = 0.8 * self.v + (g := grad(theta - 0.3 * unit(self.v)))
    return g


ALWAYS = {"trigger": None, "k": 1, "adaptive": True, "rho": 0.5}
STEADY = {"beta": "auto", "trigger": None, "k": 9, "compensate": True, "num_tasks": 4}
PP = {"level": 0.8, "steepness": 0.05, "midpoint": 10, "rate": 0.1, "rho_probe": 0.05}
CASES = {
    "gsam": (lambda: cflat_jax.gsam(0.3, 0.4), lambda: Rule(gsam)),
    "gam": (lambda: cflat_jax.gam(0.3, 0.7, 0.4, 0.2, rho_probe=0.1), lambda: Rule(gam)),
    "cflat_pp": (lambda: cflat_jax.cflat_pp(**PP), lambda: Rule(cflat_pp)),
    "msam": (lambda: cflat_jax.msam(0.3, 0.8), lambda: Rule(msam)),
    "asam": (
        lambda: cflat_jax.sam(0.5, adaptive=True),
        lambda: Reference(flatness=False, **ALWAYS),
    ),
    "adaptive cflat": (lambda: cflat_jax.cflat(0.5, adaptive=True), lambda: Reference(**ALWAYS)),
    "adaptive turbo": (
        lambda: cflat_jax.cflat_turbo(0.5, beta=0.8, trigger=0.2, adaptive=True),
        lambda: Reference(0.5, trigger=0.2, adaptive=True),
    ),
    "steady": (lambda: cflat_jax.cflat_turbo(**STEADY), lambda: Reference(**STEADY)),
}


@pytest.mark.parametrize(("ours", "theirs"), CASES.values(), ids=CASES)
def test_every_step(ours, theirs):
    states = list(follow(ours(), theirs()))
    if hasattr(states[0], "last_fired"):
        assert 0.2 < np.mean([state.last_fired for state in states]) < 0.8


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (cflat_jax.gsam(), [1.010332, 6.296904]),
        (cflat_jax.gam(), [1.007098, 6.298948]),
        (cflat_jax.cflat_pp(), [1.038938, 6.710452]),
        (cflat_jax.sam(0.5, adaptive=True), [1.041523, 8.989637]),
        (cflat_jax.cflat(0.5, adaptive=True), [1.045263, 9.889005]),
    ],
)
def test_first_step_on_a_quadratic(tx, expected):
    params = jnp.array([1.0, 2.0])
    found, _ = update(tx, lambda w: (w[0] ** 2 + 3 * w[1] ** 2) / 2, params, tx.init(params))
    np.testing.assert_allclose(found, expected, atol=5e-7)


def test_a_tiny_gradient_does_not_inflate_the_compensated_beta():
    """At θ ≈ 0 on a quadratic, the term is 10⁴ times the gradient, and the same at each refresh."""
    tx, params = (
        cflat_jax.cflat_turbo(beta="auto", trigger=None, k=1, compensate=True),
        jnp.full(2, 1e-7),
    )
    state = tx.init(params)
    for _ in range(3):
        _, state = update(tx, lambda w: w[0] ** 2 + 3 * w[1] ** 2, params, state)
    assert state.sharpness_cache.fit.fitted_beta == pytest.approx(0.8 * 0.2 + 0.2)


def test_msam_costs_one_gradient_under_jit():
    params, x = [jnp.eye(64)] * 6, jnp.ones((256, 64))

    def loss(params):
        return jnp.sum(jax.tree.reduce(lambda x, w: jnp.tanh(x @ w), params, x))

    def flops(tx):
        step = jax.jit(lambda params, state: update(tx, loss, params, state))
        return step.lower(params, tx.init(params)).compile().cost_analysis()["flops"]

    assert flops(cflat_jax.msam()) < 1.05 * flops(optax.with_extra_args_support(optax.identity()))
