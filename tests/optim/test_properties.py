"""Properties that hold for any parameter tree, with and without `jit`."""

import chex
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cflat_jax
from tests.optim.problems import Calls, early_turbo, flat, update
from tests.optim.reference import orth, unit

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 12
variants = chex.variants(with_jit=True, without_jit=True)
# Each drawn tree compiles anew, so the identities between optimizers are left uncompiled.
eagerly = chex.variants(without_jit=True)
seeds = st.integers(0, 2**16)
radii = st.floats(0.01, 0.5)


@st.composite
def layouts(draw):
    """A function that cuts a vector into a nested tree of scalars, vectors and matrices."""
    cuts = sorted(draw(st.sets(st.integers(1, SIZE - 1), max_size=3)))
    nest = draw(st.sampled_from([list, lambda xs: {"a": xs[0], "b": (None, xs[1:])}]))

    def shaped(piece):
        return piece[0] if len(piece) == 1 else piece if len(piece) % 2 else piece.reshape(2, -1)

    return lambda vector: nest([shaped(piece) for piece in np.split(vector, cuts)])


class Problem:
    """A random quadratic θᵀHθ/2, plus `ripple`·Σ cos θ."""

    def __init__(self, seed, layout, ripple=1.0):
        rng = np.random.default_rng(seed)
        root = rng.normal(size=(SIZE, SIZE))
        self.hessian = root @ root.T / SIZE + 0.5 * np.eye(SIZE)
        self.theta, self.ripple = rng.normal(size=SIZE), ripple
        self.params, self.weights = layout(self.theta), rng.lognormal(0, 0.5, 12)

    def loss(self, params):
        theta, _ = jax.flatten_util.ravel_pytree(params)
        return theta @ self.hessian @ theta / 2 + self.ripple * jnp.sum(jnp.cos(theta))

    def gradient(self, theta):
        return self.hessian @ theta - self.ripple * np.sin(theta)


class Properties(chex.TestCase):
    def updates_of(self, tx, problem, scale=1.0, steps=12):
        """The updates and states of steps at one point, on a loss whose weight varies."""

        @self.variant
        def step(params, state, weight):
            return update(tx, lambda p: weight * problem.loss(p), params, state)

        updates, states = [], [tx.init(problem.params)]
        for weight in problem.weights[:steps]:
            new_updates, state = step(problem.params, states[-1], np.float64(scale * weight))
            updates.append(flat(new_updates))
            states.append(state)
        return np.array(updates), states[1:]

    @variants
    @given(seeds, layouts(), radii)
    def test_stored_components_are_orthogonal_to_their_gradients(self, seed, layout, rho):
        problem = Problem(seed, layout)
        _, (state,) = self.updates_of(early_turbo(rho), problem, steps=1)
        g = problem.gradient(problem.theta)
        g_s = problem.gradient(problem.theta + rho * unit(g))
        g_0 = problem.gradient(problem.theta + rho * unit(g_s - g))
        for cache, gradient in ((state.sharpness_cache, g), (state.flatness_cache, g_0)):
            component = flat(cache.cached_component)
            assert np.linalg.norm(component) > 1e-3 * rho
            assert abs(unit(component) @ unit(gradient)) < 1e-10

    @variants
    @given(seeds, layouts(), radii, radii)
    def test_perturbations_have_their_radius(self, seed, layout, rho, rho_probe):
        problem, calls = Problem(seed, layout), Calls()
        tx, grad_fn = early_turbo(rho, rho_probe=rho_probe), jax.grad(problem.loss)
        step = self.variant(lambda p, s: tx.update(grad_fn(p), s, p, grad_fn=calls.watch(grad_fn)))
        _, state = jax.block_until_ready(step(problem.params, tx.init(problem.params)))
        jax.block_until_ready(step(problem.params, state))
        _, _, sharp, proxy, probe, reused_proxy = calls.points  # The first two are the check.
        offsets = [sharp - problem.theta, proxy - problem.theta, reused_proxy - problem.theta]
        np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), rho, rtol=1e-10)
        np.testing.assert_allclose(np.linalg.norm(probe - proxy), rho_probe, rtol=1e-10)

    @eagerly
    @given(seeds, layouts(), radii, st.floats(0, 1))
    def test_turbo_without_shortcuts_is_cflat(self, seed, layout, rho, lam):
        problem = Problem(seed, layout)
        turbo = cflat_jax.cflat_turbo(rho, lam, k=1, k_growth=0, trigger=None)
        expected, _ = self.updates_of(cflat_jax.cflat(rho, lam), problem, steps=3)
        np.testing.assert_allclose(
            self.updates_of(turbo, problem, steps=3)[0], expected, atol=1e-12
        )

    @eagerly
    @given(seeds, layouts(), radii)
    def test_cflat_without_flatness_is_sam(self, seed, layout, rho):
        problem = Problem(seed, layout)
        expected, _ = self.updates_of(cflat_jax.sam(rho), problem, steps=1)
        updates, _ = self.updates_of(cflat_jax.cflat(rho, lam=0), problem, steps=1)
        np.testing.assert_allclose(updates, expected, atol=1e-12)

    @eagerly
    @given(seeds, layouts(), radii)
    def test_relatives_reduce_to_sam_and_cflat(self, seed, layout, rho):
        problem, always = Problem(seed, layout), {"k": 1, "trigger": None, "compensate": True}
        for general, special in [
            (cflat_jax.gsam(rho, alpha=0), cflat_jax.sam(rho)),
            (cflat_jax.gam(alpha=1, gamma=0, rho_probe=rho), cflat_jax.sam(rho)),
            (cflat_jax.cflat_pp(rho, level=0), cflat_jax.cflat(rho)),
            (
                cflat_jax.cflat_turbo(rho, adaptive=True, **always),
                cflat_jax.cflat(rho, adaptive=True),
            ),
        ]:
            found, expected = (
                self.updates_of(tx, problem, steps=1)[0] for tx in (general, special)
            )
            np.testing.assert_allclose(found, expected, atol=1e-12)

    @eagerly
    @given(seeds, layouts(), radii)
    def test_msam_looks_ahead_by_its_radius(self, seed, layout, rho):
        problem = Problem(seed, layout)
        (first, second), _ = self.updates_of(cflat_jax.msam(rho), problem, steps=2)
        ahead = problem.gradient(problem.theta - rho * unit(first))
        np.testing.assert_allclose(second, problem.weights[1] * ahead, atol=1e-12)

    @eagerly
    @given(seeds, layouts())
    def test_leaves_do_not_matter(self, seed, layout):
        tx = cflat_jax.cflat_turbo(k=2, trigger=0.3)
        expected, _ = self.updates_of(tx, Problem(seed, lambda vector: vector))
        np.testing.assert_allclose(
            self.updates_of(tx, Problem(seed, layout))[0], expected, atol=1e-10
        )

    @eagerly
    @given(seeds, layouts(), st.floats(-1, 12))
    def test_scaling_the_loss_scales_the_update(self, seed, layout, exponent):
        tx, problem, scale = cflat_jax.cflat_turbo(k=2), Problem(seed, layout), 10**exponent
        expected, states = self.updates_of(tx, problem)
        updates, scaled_states = self.updates_of(tx, problem, scale)
        np.testing.assert_allclose(updates / scale, expected, atol=1e-10)
        chex.assert_trees_all_equal(
            *([s.last_step[:4] for s in run] for run in (states, scaled_states))
        )

    @variants
    @given(seeds, layouts(), radii)
    def test_closed_forms_on_a_quadratic(self, seed, layout, rho):
        problem, lam, beta = Problem(seed, layout, ripple=0.0), 0.3, 0.6
        problem.weights[:] = 1
        h, g = problem.hessian, problem.hessian @ problem.theta
        g_0 = g + rho * h @ unit(h @ g)
        exact = g + rho * h @ unit(g) + lam * rho * h @ unit(g_0)
        v_s, v_f = unit(orth(h @ g, g)), unit(orth(h @ g_0, g_0))
        reused_g_0 = g + rho * h @ v_s
        reused_g_f = reused_g_0 + beta * np.linalg.norm(reused_g_0) * v_f
        reused = g + beta * np.linalg.norm(g) * v_s + lam * reused_g_f
        tx = early_turbo(rho, lam, beta, k=2, trigger=None)
        updates, _ = self.updates_of(tx, problem, steps=3)
        np.testing.assert_allclose(updates, [exact, reused, exact], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("trigger", [1.0, None])
@given(seeds)
def test_converges_under_the_appendix_schedule(trigger, seed):
    """Appendix A.9 has the learning rate and rho fall as 1/√t, from a rate of at most 1/(4L)."""
    problem = Problem(seed, lambda vector: vector, ripple=0.0)
    rate = 1 / (4 * np.linalg.eigvalsh(problem.hessian).max())
    tx = optax.chain(
        cflat_jax.cflat_turbo(lambda t: 0.05 / jnp.sqrt(t + 1), trigger=trigger),
        optax.sgd(lambda t: rate / jnp.sqrt(t + 1)),
    )

    def step(carry, _):
        updates, state = update(tx, problem.loss, *carry)
        return (carry[0] + updates, state), jnp.sum((problem.hessian @ carry[0]) ** 2)

    _, squared_norms = jax.lax.scan(step, (problem.theta, tx.init(problem.theta)), length=20_000)
    # Theorem 1 bounds the running mean by a multiple of (1 + log T)/√T.
    t = np.arange(1, 20_001)
    ratio = np.cumsum(squared_norms) / t / ((1 + np.log(t)) / np.sqrt(t))
    assert ratio[-1] < ratio[999] < ratio[49]
    assert squared_norms[-100:].mean() < 1e-4 * squared_norms[0]
