"""Four simulated devices against one, and `vmap`."""

import contextlib
import functools
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import cflat_jax
from tests.optim.problems import (
    OPTIMIZERS,
    Calls,
    batches,
    drive,
    early_turbo,
    every_kind,
    grad_evals,
    initial_params,
    loss,
    make_step,
    turbo_in_all_cases,
    update,
    with_sgd,
)

WHOLE, SPLIT = PartitionSpec(), PartitionSpec("devices")
TURBO = with_sgd(OPTIMIZERS["turbo"]())


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("devices",), axis_types=(kind,), devices=jax.devices("cpu"))


def uneven_batches(steps=25):
    """Each device's two rows have their own scale, so that alone they would fire differently."""
    x, y = batches(steps)
    scales = np.random.default_rng(1).choice([0.01, 0.3, 3.0], (steps, 4)).astype("f")
    return x, y * np.repeat(scales, 2, axis=1)[..., None]


@functools.cache
def on_one_device(make):
    tx, start = with_sgd(make()), initial_params()
    return drive(jax.jit(make_step(tx)), start, tx.init(start), uneven_batches())


def assert_matches_one_device(make, params, state):
    expected = on_one_device(make)
    chex.assert_trees_all_close(jax.device_get(params), expected[0], atol=1e-4)
    assert grad_evals(state) == grad_evals(expected[1])


LAYOUTS = {
    "auto-replicated": (AxisType.Auto, False),
    "auto-sharded": (AxisType.Auto, True),
    "explicit-replicated": (AxisType.Explicit, False),
    "explicit-sharded": (AxisType.Explicit, True),
}


@turbo_in_all_cases("layout", LAYOUTS, "explicit-sharded")
def test_sharded_jit(make, layout):
    kind, sharded = layout
    tx, mesh, explicit = with_sgd(make()), mesh_of(kind), kind == AxisType.Explicit

    def gathering_loss(params, batch):
        return loss(jax.sharding.reshard(params, WHOLE) if explicit else params, batch)

    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        sharding = NamedSharding(mesh, SPLIT if sharded else WHOLE)
        params = jax.device_put(initial_params(), sharding)
        step = jax.jit(make_step(tx, gathering_loss))
        first = state = tx.init(params)
        for batch in zip(*uneven_batches(), strict=True):
            batch = jax.device_put(batch, NamedSharding(mesh, SPLIT))
            params, state = jax.block_until_ready(step(params, state, batch))
    assert_matches_one_device(make, params, state)
    for leaf in jax.tree.leaves((first[0], state[0])):
        assert leaf.ndim == 0 or leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        (AxisType.Auto, {"shards": 4, "share": 0.5}),
        (AxisType.Explicit, {"shards": 4, "share": 0.5}),
        (AxisType.Explicit, {"share": 0.5}),
    ],
    ids=str,
)
def test_parts_of_a_sharded_batch(kind, parts):
    tx, batch = OPTIMIZERS["turbo"](rho=0.5), tuple(part[0] for part in uneven_batches())
    step = jax.jit(cflat_jax.value_and_grad(tx, loss, **parts))
    # The share is the first row of each device. One device without shards takes the first four.
    order = np.arange(8) if "shards" in parts else np.array([0, 2, 4, 6, 1, 3, 5, 7])
    expected = step(tx.init(initial_params()), initial_params(), tuple(x[order] for x in batch))
    with jax.set_mesh(mesh_of(kind)):
        params = jax.device_put(initial_params(), WHOLE)
        found = step(tx.init(params), params, jax.device_put(batch, SPLIT))
    chex.assert_trees_all_close(jax.device_get(found), jax.device_get(expected), atol=1e-5)


@pytest.mark.parametrize("make", [cflat_jax.sam, cflat_jax.cflat])
def test_share_moves_no_rows_between_devices(make):
    tx, mesh = make(), mesh_of()
    params = jax.device_put(initial_params(), NamedSharding(mesh, WHOLE))
    batch = jax.device_put((np.ones((32, 4), "f"),) * 2, NamedSharding(mesh, SPLIT))
    step = jax.jit(cflat_jax.value_and_grad(tx, loss, share=0.25))
    program = step.lower(tx.init(params), params, batch).compile().as_text()
    assert "all-reduce" in program
    assert not re.search("all-gather|all-to-all|collective-permute", program)


@pytest.mark.filterwarnings("ignore:A share of")
@pytest.mark.parametrize(("rows", "cost"), [(4, 2), (8, 1.5), (24, 4 / 3), (32, 1.25)])
def test_share_costs_each_device_what_it_counts(rows, cost):
    def deep(params, batch):
        return jnp.mean(jax.tree.reduce(lambda x, w: jnp.tanh(x @ w), params, batch))

    def flops(function, *args):
        return jax.jit(function).lower(*args).compile().cost_analysis()["flops"]

    tx, mesh = cflat_jax.sam(), mesh_of()
    params = jax.device_put([jnp.eye(16)] * 4, NamedSharding(mesh, WHOLE))
    batch = jax.device_put(jnp.ones((rows, 256, 16)), NamedSharding(mesh, SPLIT))
    step, state = cflat_jax.value_and_grad(tx, deep, share=0.25), tx.init(params)
    ratio = flops(step, state, params, batch) / flops(jax.value_and_grad(deep), params, batch)
    assert ratio == pytest.approx(cost, 0.03)
    step = jax.jit(step)
    for _ in range(12):
        state = jax.block_until_ready(step(state, params, batch))[2]
    assert state.grad_evals == round(12 * cost)


def test_caches_stay_sharded_with_shards():
    tx, sharding = early_turbo(), NamedSharding(mesh_of(), SPLIT)
    batch = tuple(part[0] for part in batches(1))
    params, batch = jax.device_put((initial_params(), batch), sharding)
    first = jax.jit(tx.init)(params)
    *_, state = jax.jit(cflat_jax.value_and_grad(tx, loss, shards=4))(first, params, batch)
    for leaf in jax.tree.leaves((first, state)):
        assert leaf.ndim == 0 or leaf.sharding.is_equivalent_to(sharding, leaf.ndim)


def mean_loss(params, batch):
    return jax.lax.pmean(loss(params, batch), "devices")


def data_parallel(step, **options):
    specs = {"in_specs": (WHOLE, WHOLE, SPLIT), "out_specs": WHOLE}
    mapped = jax.jit(jax.shard_map(step, mesh=mesh_of(), **specs, **options))
    return lambda *args: jax.block_until_ready(mapped(*args))


@every_kind
def test_shard_map(make):
    tx, params = with_sgd(make()), initial_params()
    step = data_parallel(make_step(tx, mean_loss))
    assert_matches_one_device(make, *drive(step, params, tx.init(params), uneven_batches()))


def test_shard_map_refuses_sharded_parameters():
    tx = cflat_jax.cflat_turbo()
    step = jax.shard_map(
        lambda p: update(tx, jnp.sum, p, tx.init(p))[0],
        mesh=mesh_of(),
        in_specs=SPLIT,
        out_specs=SPLIT,
    )
    with pytest.raises(ValueError, match=r"differ along.*'devices'.*jax\.jit"):
        jax.jit(step)(jnp.ones(8))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("specs", [SPLIT, {"split": SPLIT, "whole": WHOLE}], ids=["name", "specs"])
@pytest.mark.parametrize("make", [cflat_jax.sam, early_turbo])
def test_axis_name_gives_norms_over_all_devices(make, specs, check_vma):
    params = {"split": jnp.arange(8.0) / 4, "whole": jnp.array([1.0, -2.0, 3.0, 0.5])}
    tx = make(rho=0.5)

    def three_steps(params, **keywords):
        def grad_fn(point):
            return jax.tree.map(lambda leaf: leaf**3, point)

        state = tx.init(params)
        for _ in range(3):
            grads, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn, **keywords)
            params = optax.tree.add_scale(params, -0.01, grads)
        return grads

    mapped = jax.shard_map(
        lambda p: three_steps(p, axis_name="devices" if specs is SPLIT else specs),
        mesh=mesh_of(),
        in_specs=(specs,),
        out_specs=specs,
        check_vma=check_vma,
    )
    found = jax.device_get(jax.jit(mapped)(params))
    chex.assert_trees_all_close(found, three_steps(params), rtol=1e-5, atol=1e-5)


def test_shard_map_needs_the_mean_of_the_loss_not_of_the_gradient():
    """Why the guide averages the loss: the gradient of replicated weights is already a sum."""
    tx, params = early_turbo(), initial_params()
    batch = tuple(part[0] for part in batches(1))

    def corrected(grad_fn, params, state):
        return tx.update(grad_fn(params), state, params, grad_fn=grad_fn)[0]

    def both(params, state, batch):
        wrong = corrected(
            lambda p: jax.lax.pmean(jax.grad(loss)(p, batch), "devices"), params, state
        )
        return wrong, corrected(jax.grad(lambda p: mean_loss(p, batch)), params, state)

    expected = corrected(jax.grad(lambda p: loss(p, batch)), params, tx.init(params))
    found = jax.device_get(data_parallel(both)(params, tx.init(params), batch))
    chex.assert_trees_all_close(found, (optax.tree.scale(4, expected), expected), atol=1e-5)


def test_pmap():
    def step(params, state, batch):
        def grad_fn(params):
            return jax.lax.pmean(jax.grad(loss)(params, batch), "devices")

        updates, state = TURBO.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    mapped = jax.pmap(step, "devices", devices=jax.devices("cpu"))
    start = jax.tree.map(
        lambda x: np.stack([x] * 4), (initial_params(), TURBO.init(initial_params()))
    )
    data = [part.reshape(-1, 4, 2, 4) for part in uneven_batches()]
    replicas = jax.device_get(drive(lambda *a: jax.block_until_ready(mapped(*a)), *start, data))
    for leaf in jax.tree.leaves(replicas):
        assert (leaf == leaf[0]).all()
    assert_matches_one_device(OPTIMIZERS["turbo"], *jax.tree.map(lambda x: x[0], replicas))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_convolutions_on_sharded_batches(mode):
    model = nn.Sequential(
        [nn.Conv(4, (3, 3)), jnp.tanh, nn.Conv(4, (3, 3), 2, feature_group_count=2)]
    )
    images = np.random.default_rng(0).normal(size=(8, 5, 5, 3)).astype("f")
    params = jax.device_get(model.init(jax.random.key(0), images))

    def conv_loss(params, images):
        if mode == "explicit" and jax.typeof(images).sharding.spec[0]:
            return explicit_loss(params, images)
        return jnp.mean(model.apply(params, images) ** 2)

    def explicit_loss(params, images):
        automatic = jax.sharding.auto_axes(
            lambda p, x: jnp.mean(model.apply(p, x) ** 2), out_sharding=WHOLE
        )
        return automatic(params, images)

    expected, _ = jax.jit(make_step(TURBO, conv_loss))(params, TURBO.init(params), images)
    if mode == "shard_map":
        step = data_parallel(
            make_step(TURBO, lambda p, x: jax.lax.pmean(conv_loss(p, x), "devices"))
        )
        result, _ = step(params, TURBO.init(params), images)
    else:
        with jax.set_mesh(mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)):
            placed = jax.device_put(params, WHOLE)
            step = jax.jit(make_step(TURBO, conv_loss))
            result, _ = step(placed, TURBO.init(placed), jax.device_put(images, SPLIT))
    chex.assert_trees_all_close(jax.device_get(result), jax.device_get(expected), atol=1e-6)


@pytest.mark.slow
@every_kind
def test_vmap_equals_separate_runs(make):
    tx, params, data = with_sgd(make()), initial_params(), [batches(20, seed) for seed in range(4)]
    step = make_step(tx)
    separate = [
        drive(jax.jit(step), params, tx.init(params), own, task=i) for i, own in enumerate(data)
    ]

    def as_grid(trees):
        return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(2, 2, *xs[0].shape), *trees)

    together = drive(
        jax.jit(jax.vmap(jax.vmap(step))),
        *as_grid([(params, tx.init(params))] * 4),
        [jnp.moveaxis(part, 2, 0) for part in as_grid(data)],
        task=jnp.arange(4).reshape(2, 2),
    )
    chex.assert_trees_all_close(together[0], as_grid(separate)[0], atol=1e-4)
    assert grad_evals(together[1]) == grad_evals(as_grid(separate)[1])


def test_vmap_skips_what_no_member_needs():
    tx, calls = cflat_jax.cflat_turbo(k=3), Calls()

    @jax.jit
    @jax.vmap
    def step(state, batch):
        grad_fn, params = jax.grad(lambda p: loss(p, batch)), initial_params()
        watched = calls.watch(grad_fn)
        return tx.update(grad_fn(params), state, params, grad_fn=watched, check_gradient=False)[1]

    state = jax.vmap(lambda _: tx.init(initial_params()))(jnp.arange(2))
    data = [np.stack(parts, 1) for parts in zip(batches(40, 0), batches(40, 1), strict=True)]
    extra_passes = []
    for batch in zip(*data, strict=True):
        seen, state = len(calls.points), step(state, batch)
        record = state.last_step
        flags = (record.sharpness_refreshed, record.sharpness_fired, record.flatness_refreshed)
        extra_passes.append(sum(bool(flag.any()) for flag in flags))
        assert len(calls.points) - seen == 2 * extra_passes[-1]  # The callback runs per member.
    assert {0, 1, 3} <= set(extra_passes)
