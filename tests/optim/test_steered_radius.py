"""`sam(rho="auto")`, on a bowl whose rise is known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cflat_jax
from tests.optim.problems import OPTIMIZERS

POINT = jnp.array([3.0, 4.0])


def bowl(params, steepness):
    return jnp.mean(steepness) * jnp.sum(params**2) / 2


def held_still(steepness, tasks, point=POINT, **parts):
    """Returns the corrected gradient and the state after each step, with the weights fixed."""
    flat = cflat_jax.sam(rho="auto")
    loss_and_grad = cflat_jax.value_and_grad(flat, bowl, **parts)

    def step(state, task):
        _, grads, state = loss_and_grad(state, point, jnp.full(8, steepness), task=task)
        return state, (grads, state)

    return jax.lax.scan(step, flat.init(point), jnp.array(tasks))[1]


@pytest.mark.parametrize("parts", [{}, {"share": 0.25}, {"share": 0.25, "shards": 2}], ids=str)
@pytest.mark.parametrize("steepness", [1e-3, 1.0, 1e3])
def test_radius_settles_where_the_loss_rises_by_the_set_amount(steepness, parts):
    _, states = held_still(steepness, [0] * 2400, **parts)
    share = parts.get("share", 1)
    distance = float(states.steered_radius[-1]) / np.sqrt(share)
    rise = share * steepness * ((5 + distance) ** 2 - 5**2) / 2
    assert rise == pytest.approx(0.35, rel=0.01)
    assert states.grad_evals[-1] == 2400 * (1 + share)


def test_radius_grows_slowly_and_starts_anew_with_each_task():
    grads, states = held_still(1.0, [0] * 100 + [1] * 2)
    used = 1e-3 * np.exp(0.01 * np.array([*range(100), 0, 1]))
    np.testing.assert_allclose(states.steered_radius, used * np.exp(0.01), rtol=1e-4)
    np.testing.assert_allclose(grads, np.outer(1 + used / 5, POINT), rtol=1e-6)


@pytest.mark.parametrize(("steepness", "point"), [(1.0, 0 * POINT), (jnp.nan, POINT)])
def test_gradient_that_is_zero_or_not_finite_leaves_the_radius(steepness, point):
    _, states = held_still(steepness, [0] * 3, point)
    np.testing.assert_allclose(states.steered_radius, 1e-3)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"sam"}))
def test_others_say_that_they_need_a_number(name):
    with pytest.raises(ValueError, match="Only `sam` takes"):
        OPTIMIZERS[name](rho="auto")
