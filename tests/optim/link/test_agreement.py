"""A link in a chain notices when the gradient that reaches it is not `grad_fn`'s."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import cflat_jax
import cflat_jax.linen
from tests.optim.problems import (
    OF_THE_CHECK,
    batches,
    early_turbo,
    flat,
    grad_evals,
    initial_params,
    loss,
    update,
)

BATCH, OTHER_BATCH = zip(*batches(2), strict=True)


def grad_with(batch=BATCH, seed=0, scale=1.0):
    def with_dropout(params):
        kept = jax.random.bernoulli(jax.random.key(seed), 0.9, batch[0].shape)
        return scale * loss(params, (kept * batch[0], batch[1]))

    return jax.grad(with_dropout)


BEFORE_US = {
    "clipping": optax.clip_by_global_norm(0.1),
    "sgd": optax.sgd(0.1),
    "freezing": optax.freeze({"w1": True, "b1": False, "w2": False}),
    "weight decay": optax.add_decayed_weights(0.1),
}
MISTAKES = {name: (before, grad_with()) for name, before in BEFORE_US.items()} | {
    "another batch": (optax.identity(), grad_with(OTHER_BATCH)),
    "another key": (optax.identity(), grad_with(seed=1)),
    "another scale": (optax.identity(), grad_with(scale=1024.0)),
}


@pytest.mark.parametrize(("before", "grad_fn"), MISTAKES.values(), ids=MISTAKES)
def test_mistake_raises_or_under_jit_gives_nan(before, grad_fn):
    tx, params = optax.chain(before, cflat_jax.sam()), initial_params()

    def step(state, **options):
        return tx.update(grad_with()(params), state, params, grad_fn=grad_fn, **options)

    with pytest.raises(ValueError, match=r"not `grad_fn\(params\)`.*value_and_grad"):
        step(tx.init(params))
    state, compiled = tx.init(params), jax.jit(step)
    for _ in range(2):
        updates, state = compiled(state)
        assert np.isnan(flat(updates)).all() and grad_evals(state) == -1
    assert np.isfinite(flat(step(tx.init(params), check_gradient=False)[0])).all()


def test_multisteps_around_us():
    tx, params = optax.MultiSteps(cflat_jax.sam(), 2), initial_params()
    step = jax.jit(lambda state, batch: update(tx, lambda p: loss(p, batch), params, state))
    _, state = step(tx.init(params), BATCH)
    updates, state = step(state, OTHER_BATCH)
    assert np.isnan(flat(updates)).all() and grad_evals(state) == -1


@pytest.mark.parametrize("before", [*BEFORE_US.values(), optax.clip_by_global_norm(1e9)])
def test_helper_raises_while_tracing_even_for_an_idle_clip(before):
    tx = optax.chain(before, cflat_jax.sam(), optax.sgd(0.1))
    state = TrainState.create(apply_fn=None, params=initial_params(), tx=tx)
    with pytest.raises(ValueError, match="has changed the gradient"):
        jax.jit(lambda state: cflat_jax.linen.train_step(state, loss, BATCH)).lower(state)


def test_checked_update_can_be_exported():
    tx, params = early_turbo(), initial_params()

    @jax.jit
    def step(grads, state):
        return tx.update(grads, state, params, grad_fn=grad_with())[0]

    exported = jax.export.export(step, platforms=("cpu", "cuda", "tpu"))(params, tx.init(params))
    assert np.isfinite(flat(exported.call(grad_with()(params), tx.init(params)))).all()
    assert np.isnan(flat(exported.call(grad_with(seed=1)(params), tx.init(params)))).all()


class Deep(nn.Module):
    """Many normalised layers in bfloat16, which make much of every rounding."""

    @nn.compact
    def __call__(self, x):
        for _ in range(12):
            x = nn.Dense(32, dtype=jnp.bfloat16)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=False, dtype=jnp.bfloat16)(x))
        return nn.Dense(4, dtype=jnp.bfloat16)(x).astype(jnp.float32)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["labels", "its own outputs"])
def test_no_false_alarm_in_bfloat16(target):
    """The caller's gradient comes op by op, so it is rounded unlike the compiled one."""
    model, tx = Deep(), cflat_jax.sam()

    def outputs(params, x):
        return model.apply({"params": params}, x, mutable="batch_stats")[0]

    grad_fn = jax.grad(lambda params, x, y: jnp.mean((outputs(params, x) - y) ** 2))

    @jax.jit
    def count_after(grads, params, x, y):
        return tx.update(grads, tx.init(params), params, grad_fn=lambda p: grad_fn(p, x, y))[1][0]

    for seed, (x, y) in enumerate(zip(*batches(5), strict=True)):
        params = model.init(jax.random.key(seed), x)["params"]
        y = y if target == "labels" else outputs(params, x)
        assert count_after(grad_fn(params, x, y), params, x, y) == 2 + OF_THE_CHECK
