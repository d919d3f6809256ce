"""`rho="auto"`, mostly on a bowl whose rise is known in closed form."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cflat_jax
from tests.optim.problems import OPTIMIZERS, batches, initial_params, loss
from tests.optim.test_value_and_grad import train_with

STEERED = {name: getattr(cflat_jax, name) for name in ("sam", "cflat", "cflat_turbo", "steady")}
every_steered = pytest.mark.parametrize("make", STEERED.values(), ids=STEERED)
POINT = jnp.array([3.0, 4.0])


def held_still(flat, tasks, steepness=1.0, offset=0.0, point=POINT, **parts):
    """Returns the corrected gradient and the state after each step, with the weights fixed.

    The bowl's centre is at 100 along a third axis. So ‖θ‖ is large, and ‖g‖ is 5·steepness.
    """
    centre = jnp.array([0.0, 0.0, 100.0])
    params = centre.at[:2].set(point)

    def bowl(params, steepness):
        return jnp.mean(steepness) * jnp.sum((params - centre) ** 2) / 2 + offset

    loss_and_grad = cflat_jax.value_and_grad(flat, bowl, **parts)

    def step(state, task):
        _, grads, state = loss_and_grad(state, params, jnp.full(8, steepness), task=task)
        return state, (grads, state)

    return jax.lax.scan(step, flat.init(params), jnp.array(tasks))[1]


@every_steered
@pytest.mark.parametrize(("strength", "radius"), [(None, 0.625), (0.1, 0.25)])
def test_radius_settles_where_the_loss_rises_by_the_strength(make, strength, radius):
    """The loss is 12.5, and it rises by 5 for each unit of radius."""
    _, states = held_still(make("auto", rho_strength=strength), [0] * 1500)
    assert states.steered_radius[-1] == pytest.approx(radius, rel=0.01)


@pytest.mark.parametrize("parts", [{"shards": 2}, {"share": 0.25, "shards": 2}], ids=str)
def test_radius_in_parts(parts):
    """All rows agree here, so a quarter's gradient understates the batch's by half."""
    _, states = held_still(cflat_jax.sam("auto"), [0] * 1500, **parts)
    share = parts.get("share", 1)
    assert states.steered_radius[-1] == pytest.approx(0.625 / share**0.5, rel=0.01)
    assert states.grad_evals[-1] == 1500 * (1 + share)


@pytest.mark.parametrize("offset", [1000.0, -1000.0])
def test_constant_in_the_loss_at_most_doubles_the_gradient(offset):
    grads, _ = held_still(
        cflat_jax.sam("auto"), [0] * 2000, steepness=2, offset=offset, point=0.1 * POINT
    )
    assert jnp.linalg.norm(grads[-1]) == pytest.approx(2, rel=0.01)


@every_steered
def test_radius_stays_within_a_twentieth_of_the_weights(make):
    """Nothing else would stop it on a plane that lies far from 0."""
    flat = make("auto")
    loss_and_grad = cflat_jax.value_and_grad(flat, lambda w: w.sum() + 1e6)
    state = jax.lax.fori_loop(0, 1000, lambda _, s: loss_and_grad(s, POINT)[2], flat.init(POINT))
    assert state.steered_radius == pytest.approx(0.25)


@every_steered
@pytest.mark.parametrize("parts", [{}, {"share": 0.25}], ids=str)
def test_scale_of_the_loss_changes_nothing(make, parts):
    def trained(scale):
        def scaled(params, batch):
            return scale * loss(params, batch)

        tx = optax.sgd(0.02 / scale)
        params, (state, _) = train_with(make("auto"), tx, batches(700), scaled, **parts)
        return params, state.steered_radius

    expected = trained(1.0)
    assert 0.01 < expected[1] < 0.9 * 0.05 * optax.tree.norm(expected[0])
    for scale in (2.0**15, 2.0**-7):
        chex.assert_trees_all_close(trained(scale), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("parts", [{"share": 0.25}, {"accumulate": 2}], ids=str)
def test_summed_loss_has_the_radius_of_the_mean(parts):
    def radius(loss_fn, **options):
        flat = cflat_jax.sam("auto")
        _, states = train_with(flat, optax.sgd(0.0), batches(700), loss_fn, **parts, **options)
        return float(states[0].steered_radius)

    summed = radius(lambda params, batch: len(batch[0]) * loss(params, batch), reduction="sum")
    assert summed == pytest.approx(radius(loss), rel=1e-3)


def test_radius_grows_slowly_and_starts_anew_with_each_task():
    grads, states = held_still(cflat_jax.sam("auto"), [0] * 100 + [1] * 2)
    used = 1e-3 * np.exp(0.01 * np.array([*range(100), 0, 1]))
    np.testing.assert_allclose(states.steered_radius, used * np.exp(0.01), rtol=1e-4)
    np.testing.assert_allclose(grads[:, :2], np.outer(1 + used / 5, POINT), rtol=1e-6)


@every_steered
@pytest.mark.parametrize(("steepness", "point"), [(1.0, 0 * POINT), (jnp.nan, POINT)])
def test_gradient_that_is_zero_or_not_finite_leaves_the_radius(make, steepness, point):
    _, states = held_still(make("auto"), [0] * 3, steepness, point=point)
    np.testing.assert_allclose(states.steered_radius, 1e-3)


def test_radius_does_not_underflow_at_a_loss_of_zero():
    _, states = held_still(cflat_jax.sam("auto"), [0] * 12_000, offset=-12.5)
    assert states.steered_radius[-1] == pytest.approx(1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "share"), [(cflat_jax.sam, 0.25), (cflat_jax.steady, 1)])
def test_rare_class_keeps_its_recall(make, share):
    from benchmarks.radius.development import rare_digit

    problem = rare_digit(8, kept=0.45)  # That leaves 5% of the rows.
    trial = cflat_jax.compare_optimizers(
        problem.loss,
        problem.init,
        lambda seed: problem.batches(seed, 3000),
        lambda params: problem.score(params, problem.data.validation),
        optax.adam(1e-3),
        higher_is_better=True,
        optimizers={"ours": make("auto")},
        share=share,
    )
    assert np.mean(trial["base"].scores) > 70 and trial["ours"].gain > -3


@every_steered
def test_link_needs_the_loss(make):
    flat, params, batch = make("auto"), initial_params(), [part[0] for part in batches(1)]
    grad_fn = jax.grad(lambda p: loss(p, batch))
    arguments = grad_fn(params), flat.init(params), params
    with pytest.raises(ValueError, match="`value=loss`"):
        flat.update(*arguments, grad_fn=grad_fn)
    _, state = flat.update(*arguments, grad_fn=grad_fn, value=loss(params, batch))
    assert state.steered_radius == pytest.approx(1e-3 * np.exp(0.01))


@every_steered
def test_strength_is_checked(make):
    with pytest.raises(ValueError, match="`rho_strength` belongs to"):
        make(0.05, rho_strength=0.5)
    with pytest.raises(ValueError, match="`rho_strength` must be"):
        make("auto", rho_strength=0)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"sam", "cflat", "turbo"}))
def test_others_say_that_they_need_a_number(name):
    with pytest.raises(ValueError, match="Give this radius a number"):
        OPTIMIZERS[name](rho="auto")
