"""Takes a step with every optimizer, where only JAX and Optax are installed. .ci/run calls it."""

import importlib.util

import jax
import jax.numpy as jnp
import optax

import cflat_jax
from cflat_jax import diagnostics

assert not importlib.util.find_spec("flax") and not importlib.util.find_spec("pydantic")
# Making an optimizer starts no device, or else their number could no longer be set.
cflat_jax.cflat_turbo(trigger=0.9), cflat_jax.steady("auto")
jax.config.update("jax_num_cpu_devices", 2)
params, grad_fn = jnp.ones(2), jax.grad(lambda w: jnp.sum(w**4))
for name in set(filter(str.islower, cflat_jax.__all__)) - {"value_and_grad", "compare_optimizers"}:
    tx = getattr(cflat_jax, name)(**{"key": jax.random.key(0)} if name == "ss_sam" else {})
    step = jax.jit(lambda p, tx=tx: tx.update(grad_fn(p), tx.init(p), p, grad_fn=grad_fn)[0])
    assert (step(params) >= 4).all(), name
flat = cflat_jax.sam()
loss_and_grad = cflat_jax.value_and_grad(flat, lambda w, x: jnp.mean((x @ w) ** 2), share=0.25)
assert (jax.jit(loss_and_grad)(flat.init(params), params, jnp.ones((4, 2)))[1] > 4).all()
assert diagnostics.check_precision(lambda w: jnp.sum(w**4), params).is_sound
batches = [jnp.ones(2), jnp.zeros(2), -jnp.ones(2)]
problem = lambda w, x: jnp.sum((w - x) ** 2), params, batches, jnp.sum, optax.sgd(0.1)
assert "cflat_turbo()" in str(cflat_jax.compare_optimizers(*problem, higher_is_better=True))
