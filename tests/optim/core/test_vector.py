"""Which leaves are joined into one piece, and that joining changes no result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import cflat_jax
from cflat_jax.optim.core.vector import dot, norm
from cflat_jax.optim.link.masks import trained_leaves
from tests.optim.problems import flat

SHAPES = {"kernel": (3, 2, 4, 5), "large": (2**8 + 4, 2**8), "matrix": (4, 3), "scalar": ()}


def random_tree(seed):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=shape), "f") for name, shape in SHAPES.items()}


def shapes_of_pieces(params):
    return [piece.shape for piece in trained_leaves(params, None).take(params, "").pieces]


def test_small_leaves_are_joined_and_come_back():
    params = random_tree(0)
    trained = trained_leaves(params, None)
    assert shapes_of_pieces(params) == [SHAPES["large"], (120 + 12 + 1,)]
    chex.assert_trees_all_equal(trained.put(trained.take(params, ""), random_tree(1)), params)


def test_arithmetic_is_numpys():
    trees = random_tree(0), random_tree(1)
    trained = trained_leaves(trees[0], None)
    a, b = (trained.take(tree, "") for tree in trees)
    x, y = map(flat, trees)
    found = trained.put(np.float32(2) * a - abs(b) * a + b * jnp.float32(3), trees[0])
    np.testing.assert_allclose(flat(found), 2 * x - abs(y) * x + 3 * y, atol=1e-5)
    np.testing.assert_allclose([norm(a), dot(a, b)], [np.linalg.norm(x), x @ y], rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(AxisType.Explicit, [(8,), (5,)]), (AxisType.Auto, [(8,), (2,), (3,)])],
)
def test_leaves_that_may_be_sharded_are_not_joined(kind, expected):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,), devices=jax.devices("cpu"))
    found = []
    with jax.set_mesh(mesh):
        split = jax.device_put(np.ones(8, "f"), jax.P("devices"))
        whole = jax.device_put([np.ones(2, "f"), np.ones(3, "f")], jax.P())
        jax.jit(lambda params: found.extend(shapes_of_pieces(params)))([split, *whole])
    assert found == expected


def test_joining_changes_no_update(monkeypatch):
    def loss(params):
        return sum(jnp.sum(jnp.sin(3 * leaf)) for leaf in jax.tree.leaves(params))

    def descend():
        turbo = cflat_jax.cflat_turbo(rho=5.0, beta=0.8, k=3, trigger=None)

        def step(carry, _):
            point, state = carry
            _, direction, state = cflat_jax.value_and_grad(turbo, loss)(state, point)
            return (optax.tree.add_scale(point, -0.01, direction), state), None

        return jax.lax.scan(step, (random_tree(0), turbo.init(random_tree(0))), length=7)[0]

    point, state = descend()
    monkeypatch.setattr("cflat_jax.optim.core.joining._MOST_ENTRIES", 0)
    assert len(shapes_of_pieces(point)) == len(SHAPES)
    expected_point, expected_state = descend()
    assert state.grad_evals == 1 + 1 + 4 + 2 + 2 + 4 + 2
    chex.assert_trees_all_close(
        (point, state.sharpness_cache), (expected_point, expected_state.sharpness_cache), atol=1e-5
    )


def test_idle_step_does_no_arithmetic_for_each_leaf():
    """On a GPU, each such operation outside the conditional would be a kernel of every step."""

    def operations(leaves):
        tx, params = cflat_jax.cflat_turbo(), [jnp.ones(3)] * leaves

        def step(grads, state):
            return tx.update(grads, state, params, grad_fn=lambda p: p, check_gradient=False)

        lowered = jax.jit(step).trace(params, tx.init(params)).lower(lowering_platforms=("cuda",))
        main = lowered.compiler_ir().body.operations[0].regions[0].blocks[0]
        names = [operation.operation.name.removeprefix("stablehlo.") for operation in main]
        return [name for name in names if name not in ("dynamic_slice", "concatenate", "constant")]

    assert operations(30) == operations(3)
