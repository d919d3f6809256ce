"""Convolutions inside the optimizers' branches get the CPU's fast layout, and the same values."""

import functools
import re
from unittest import mock

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import cflat_jax
from cflat_jax.optim.xla_cpu import convolutions as cpu_convolutions
from cflat_jax.optim.xla_cpu.convolutions import with_fast_convolutions
from tests.optim.problems import OF_THE_CHECK, early_turbo, update

FAST_LAYOUTS = {"b0f_0io->b0f", "b01f_01io->b01f", "b012f_012io->b012f"}


def noise(shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


def flax_layer(layer, *spatial):
    x = noise((2, *spatial, 4))
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    return jax.tree.map(lambda leaf: 0.2 * noise(leaf.shape), shapes), lambda p: jnp.sum(
        jnp.tanh(layer.apply(p, x))
    )


def convolve(x, kernel):
    """In PyTorch's layout, so that the forward pass needs the cure too."""
    return jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1), "SAME"))


def nested(wrapped):
    x = noise((2, 4, 6, 5))
    kernel = 0.2 * noise((4, 4, 3, 3))
    return kernel, lambda k: jnp.sum(wrapped(wrapped(x, k), k))


with_jvp = jax.custom_jvp(convolve)
with_jvp.defjvp(lambda primals, tangents: jax.jvp(convolve, primals, tangents))
with_vjp = jax.custom_vjp(convolve)
with_vjp.defvjp(
    lambda *args: (convolve(*args), args), lambda args, g: jax.vjp(convolve, *args)[1](g)
)


def with_while(x, kernel):
    """A `while` has no reverse derivative, so its result only scales the output."""
    fixed_x, fixed_kernel = lax.stop_gradient((x, kernel))
    rounds = 2 + (fixed_kernel.sum() > 1e6)
    factor = lax.fori_loop(0, rounds, lambda _, y: convolve(y, fixed_kernel), fixed_x)
    return factor * convolve(x, kernel)


MODELS = {
    "plain": lambda: flax_layer(nn.Sequential([nn.Conv(4, (3, 3)), nn.Conv(6, (3, 2))]), 7, 6),
    "strided": lambda: flax_layer(
        nn.Sequential([nn.Conv(4, (1, 1)), nn.Conv(6, (3, 3), (2, 3))]), 7, 8
    ),
    "dilated": lambda: flax_layer(nn.Conv(6, (3, 3), kernel_dilation=(2, 1)), 7, 6),
    "grouped": lambda: flax_layer(
        nn.Sequential([nn.Conv(4, (1, 1)), nn.Conv(6, (3, 3), 2, feature_group_count=2)]), 7, 6
    ),
    "depthwise": lambda: flax_layer(nn.Conv(8, (3, 3), feature_group_count=4), 7, 6),
    "transposed": lambda: flax_layer(
        nn.Sequential([nn.Conv(4, (1, 1)), nn.ConvTranspose(6, (3, 3), (2, 2))]), 4, 5
    ),
    "1-d": lambda: flax_layer(nn.Sequential([nn.Conv(4, (3,)), nn.Conv(6, (3,), 2)]), 11),
    "tiny maps": lambda: flax_layer(
        nn.Sequential([nn.Conv(4, (3, 3)), nn.Conv(6, (3, 5), 2)]), 2, 3
    ),
    "3-d": lambda: flax_layer(nn.Conv(6, (2, 3, 2)), 4, 5, 3),
    "jit": lambda: nested(jax.jit(convolve)),
    "remat": lambda: nested(jax.checkpoint(convolve)),
    "scan": lambda: nested(
        lambda x, k: lax.scan(lambda c, _: (convolve(c, k), None), x, length=2)[0]
    ),
    "cond": lambda: nested(lambda x, k: lax.cond(k.sum() < 1e6, convolve, lambda x, _: x, x, k)),
    "while": lambda: nested(with_while),
    "custom_jvp": lambda: nested(jax.jit(with_jvp)),
    "custom_vjp": lambda: nested(jax.checkpoint(with_vjp)),
}


def compile_update(params, loss):
    """Only `update`, so that every convolution in the program is inside a branch."""
    tx, grad_fn = early_turbo(rho=0.2), jax.grad(loss)
    arguments = (jax.jit(grad_fn)(params), tx.init(params), params)
    program = jax.jit(lambda *args: tx.update(*args, grad_fn=grad_fn)).lower(*arguments).compile()
    return program(*arguments), set(re.findall(r"dim_labels=([\w>-]+)", program.as_text()))


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_compiled_layouts_are_fast_and_values_equal(model):
    params, loss = model()
    (updates, state), layouts = compile_update(params, loss)
    with mock.patch(
        "cflat_jax.optim.link.stepping.with_fast_convolutions", lambda function: function
    ):
        (expected, _), uncured_layouts = compile_update(params, loss)
    assert layouts and layouts <= FAST_LAYOUTS
    assert uncured_layouts - FAST_LAYOUTS, "XLA no longer needs the cure for this model."
    assert state.grad_evals == 4 + OF_THE_CHECK
    largest = max(jnp.abs(leaf).max() for leaf in jax.tree.leaves(expected))
    chex.assert_trees_all_close(updates, expected, rtol=0, atol=1e-5 * largest)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.integers(0, 2**16))
def test_any_geometry_gives_equal_values(seed):
    rng = np.random.default_rng(seed)
    rank, (feature_groups, batch_groups) = (
        rng.integers(1, 3),
        [(1, 1), (1, 1), (2, 1), (1, 2)][seed % 4],
    )
    strides, lhs_dilation, rhs_dilation = rng.integers(1, 4, (3, rank)).tolist()
    # Small integers, so that any order of summation is exact.
    lhs = rng.integers(-3, 4, (4, 2 * feature_groups, *rng.integers(1, 6, rank))).astype("f")
    rhs = rng.integers(-3, 4, (6, 2, *rng.integers(1, 6, rank))).astype("f")
    convolution = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=rng.integers(0, 9, (rank, 2)).tolist(),
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    cured = jax.jit(with_fast_convolutions(convolution))(lhs, rhs)
    np.testing.assert_array_equal(cured, convolution(lhs, rhs), strict=True)


@pytest.mark.parametrize("name", ["grouped", "remat"])
def test_cure_survives_vmap_and_differentiation(name):
    params, loss = MODELS[name]()
    grad_fn = jax.grad(loss)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, -0.5 * leaf]), params)

    def transformed(function):
        second_order = jax.grad(lambda p: sum(jnp.sum(g**2) for g in jax.tree.leaves(function(p))))
        return jax.jit(jax.vmap(function))(stacked), jax.jit(second_order)(params)

    cured = transformed(with_fast_convolutions(grad_fn))
    chex.assert_trees_all_close(cured, transformed(grad_fn), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_training_step_lowers_for_accelerators_untouched(platform):
    params, loss = MODELS["grouped"]()
    tx = cflat_jax.cflat_turbo(num_tasks=3)

    def export(platform):
        step = jax.jit(lambda p, s, task: update(tx, loss, p, s, task=task))
        exported = jax.export.export(step, platforms=[platform])(params, tx.init(params), 0)
        # Source locations aside.
        return re.sub(r" ?loc\(.*\)|#loc.*\n", "", exported.mlir_module())

    def operations(module):
        return re.findall(r"stablehlo\.\w+|dim_numbers = [^{]*|batch_group_count = \d+", module)

    module, for_cpu = export(platform), export("cpu")
    with mock.patch(
        "cflat_jax.optim.link.stepping.with_fast_convolutions", lambda function: function
    ):
        uncured = export(platform)
    assert sorted(operations(module)) == sorted(operations(uncured)) != sorted(operations(for_cpu))
    assert "stablehlo.case" in module
    assert "custom_call" not in module and "callback" not in module


@pytest.mark.parametrize("part", ["try_out", "evaluate_changed"])
def test_shifted_internals_cost_only_speed(part, monkeypatch):
    params, loss = MODELS["plain"]()
    monkeypatch.setattr(f"cflat_jax.optim.xla_cpu.layout.{part}", lambda *_: jax.gone)
    monkeypatch.setattr(cpu_convolutions, "_cure", cpu_convolutions._cure.__wrapped__)
    with pytest.warns(UserWarning, match="cannot rearrange convolutions.*gone"):
        found = jax.jit(with_fast_convolutions(jax.grad(loss)))(params)
    chex.assert_trees_all_equal(found, jax.jit(jax.grad(loss))(params))


def test_nothing_is_rewritten_without_a_cpu():
    params, loss = MODELS["plain"]()

    def traced():
        return str(jax.make_jaxpr(with_fast_convolutions(loss))(params))

    assert "layout_safe_convolution" in traced()
    with mock.patch.object(jax, "devices", side_effect=RuntimeError("Unknown backend cpu")):
        assert "layout_safe_convolution" not in traced()
