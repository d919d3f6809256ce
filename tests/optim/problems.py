"""Small problems and helpers that the optimizer tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax

OF_THE_CHECK = 2
"""The gradients with which a link compares the caller's, at its first step. MSAM takes none."""
# By default Turbo does nothing until its k-th step, so tests of the first few take this one.
early_turbo = functools.partial(cflat_jax.cflat_turbo, refresh="age")
OPTIMIZERS = {
    "turbo": functools.partial(early_turbo, k=3),
    "cflat": cflat_jax.cflat,
    "sam": cflat_jax.sam,
    "looksam": functools.partial(cflat_jax.looksam, beta=0.7, k=3),
    "ae_sam": cflat_jax.ae_sam,
    "ss_sam": lambda **options: cflat_jax.ss_sam(key=jax.random.key(1), **options),
    "gsam": cflat_jax.gsam,
    "gam": cflat_jax.gam,
    "cflat_pp": functools.partial(cflat_jax.cflat_pp, level=2.0),
    "msam": cflat_jax.msam,
}
_EVERY = OPTIMIZERS | {
    "printed turbo": functools.partial(cflat_jax.cflat_turbo, k=3),
    "steady": cflat_jax.steady,
}
every_optimizer = pytest.mark.parametrize("make", _EVERY.values(), ids=_EVERY)
# The optimizers share their handling of trees and devices. One of each kind suffices to test it:
# with branches and caches, with neither, with a random key, and with a state of its own.
_KINDS = ("turbo", "gam", "ss_sam", "msam")
every_kind = pytest.mark.parametrize("make", [OPTIMIZERS[name] for name in _KINDS], ids=_KINDS)


def turbo_in_all_cases(argument, cases, for_the_others):
    """Takes Turbo through all the named cases, and every other optimizer through one."""
    pairs = [("turbo", case) for case in cases]
    pairs += [(name, for_the_others) for name in OPTIMIZERS if name != "turbo"]
    values = [pytest.param(OPTIMIZERS[name], cases[c], id=f"{name}-{c}") for name, c in pairs]
    return pytest.mark.parametrize(("make", argument), values)


def initial_params(dtype=jnp.float32):
    rng = np.random.default_rng(0)
    shapes = {"w1": (4, 8), "b1": (8,), "w2": (8, 4)}
    return {name: jnp.asarray(rng.normal(0, 0.5, shape), dtype) for name, shape in shapes.items()}


def batches(steps, seed=0):
    """(steps, 8, 4) inputs and targets, whose scale varies so that triggers fire now and then."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(steps, 8, 4))
    y = np.sin(x) * rng.lognormal(0, 0.8, (steps, 1, 1))
    return x.astype(np.float32), y.astype(np.float32)


def loss(params, batch):
    x, y = batch
    return jnp.mean((jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] - y) ** 2)


def update(tx, loss_fn, params, state, **extra):
    grad_fn = jax.grad(loss_fn)
    return tx.update(grad_fn(params), state, params, grad_fn=grad_fn, **extra)


def make_step(tx, loss_fn=loss):
    def step(params, state, batch, **extra):
        updates, state = update(tx, lambda p: loss_fn(p, batch), params, state, **extra)
        return optax.apply_updates(params, updates), state

    return step


def drive(step, params, state, data, **extra):
    for batch in zip(*data, strict=True):
        params, state = step(params, state, batch, **extra)
    return params, state


def train(tx, params=None, steps=20, loss_fn=loss, **extra):
    params = initial_params() if params is None else params
    return drive(jax.jit(make_step(tx, loss_fn)), params, tx.init(params), batches(steps), **extra)


def with_sgd(tx):
    return optax.chain(tx, optax.sgd(0.05, momentum=0.9))


def grad_evals(state):
    return np.asarray(optax.tree.get(state, "grad_evals")).tolist()


def flat(tree):
    return np.concatenate([np.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)])


class Calls:
    """Wraps a `grad_fn` so that each evaluation that really runs records its argument."""

    def __init__(self):
        self._points = []

    def watch(self, grad_fn):
        def watched(params):
            jax.debug.callback(lambda p: self._points.append(flat(p)), params)
            return grad_fn(params)

        return watched

    @property
    def points(self):
        jax.effects_barrier()
        return self._points
