"""The diagnostics against exact Hessians, closed forms and the NumPy version of Turbo."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cflat_jax
from cflat_jax import diagnostics
from cflat_jax.diagnostics import ReuseSummary, TermSummary
from tests.optim.reference import Reference

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 3)).astype("f"), RNG.normal(size=20).astype("f")
WEIGHTS = RNG.normal(size=16).astype("f")


def network(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["out"] - y) ** 2)


def as_tree(vector):
    return {"hidden": vector[:12].reshape(3, 4), "out": vector[12:]}


def bowl(w, curvatures):
    return jnp.sum(curvatures * w**2) / 2


def test_eigenvalue_and_trace_of_a_small_network():
    hessian = np.array(jax.jit(jax.hessian(lambda w: network(as_tree(w), X, Y)))(WEIGHTS))
    problem = network, as_tree(WEIGHTS), X, Y
    assert diagnostics.top_eigenvalue(*problem) == pytest.approx(
        np.linalg.eigvalsh(hessian)[-1], 1e-4
    )
    trace, error = diagnostics.hessian_trace(*problem, samples=400)
    true_error = np.sqrt(2 * (np.sum(hessian**2) - np.sum(np.diag(hessian) ** 2)) / 400)
    assert (
        error == pytest.approx(true_error, 0.2) and abs(trace - np.trace(hessian)) < 3 * true_error
    )


@pytest.mark.parametrize(("curvatures", "top"), [([-9, 2, 1], 2), ([4, 4, 4], 4), ([0, 0, 0], 0)])
def test_top_eigenvalue_is_the_largest_not_the_longest(curvatures, top):
    found = diagnostics.top_eigenvalue(bowl, jnp.ones(3), jnp.float32(curvatures))
    assert found == pytest.approx(top, abs=1e-4)


def test_sharpness_and_flatness_at_a_minimum():
    """They are λρ²/2 and λρ², for the top eigenvalue λ."""
    problem = bowl, jnp.zeros(3), jnp.float32([1, 8, 2])
    assert diagnostics.sharpness(*problem, rho=0.5) == pytest.approx(1, 1e-4)
    assert diagnostics.flatness(*problem, rho=0.5) == pytest.approx(2, 1e-4)


def test_sharpness_and_flatness_on_a_slope_match_a_search_of_the_circle():
    curvatures, origin, angles = (
        np.float32([1, 8, 0]),
        np.float32([1, 0.05, 0]),
        np.arange(0, 7, 1e-3),
    )
    circle = origin + 0.5 * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    rise = (circle**2 @ curvatures - origin**2 @ curvatures).max() / 2
    steepest = np.linalg.norm(circle * curvatures, axis=1).max()
    assert diagnostics.sharpness(bowl, origin, curvatures, rho=0.5) == pytest.approx(rise, 1e-3)
    assert diagnostics.flatness(bowl, origin, curvatures, rho=0.5) == pytest.approx(
        steepest / 2, 1e-3
    )


def test_landscape():
    axes, curvatures = list(np.eye(3, dtype="f")[:2]), jnp.float32([2, 4, 0])
    plane = diagnostics.landscape(bowl, jnp.zeros(3), curvatures, offsets=[0, 2], directions=axes)
    assert plane.tolist() == [[0, 8], [4, 12]]

    def moved(params):  # The second column's squared distance, and the bias's.
        return jnp.sum((params["w"][:, 1] - 3) ** 2) + jnp.sum((params["b"] - 1) ** 2)

    params = {"w": jnp.ones((4, 2)) * jnp.array([1, 3]), "b": jnp.ones(2)}
    np.testing.assert_allclose(diagnostics.landscape(moved, params, offsets=[0, 0.5]), [0, 9], 1e-5)


def test_summary_matches_the_numpy_version():
    options = {"rho": 0.3, "k": 3, "trigger": 0.0, "beta": "auto"}
    tx, reference = (
        optax.chain(cflat_jax.cflat_turbo(**options), optax.sgd(0.05)),
        Reference(**options),
    )
    batches = np.random.default_rng(1).normal(size=(60, 6, 4)).astype("f")

    def step(carry, a):
        grad_fn, (w, state) = jax.grad(lambda w: jnp.sum(jnp.sin(a @ w))), carry
        updates, state = tx.update(grad_fn(w), state, w, grad_fn=grad_fn)
        return (w + updates, state), diagnostics.step_record(state)

    summary = diagnostics.summarise(
        [jax.lax.scan(step, (WEIGHTS[:4], tx.init(WEIGHTS[:4])), batches)[1]]
    )
    w, paths, fits = WEIGHTS[:4].astype(float), [], {"s": [], "f": []}
    for a in batches:
        w = w - 0.05 * reference.step(w, lambda p, a=a: a.T @ np.cos(a @ p), 0)
        paths.append(reference.path)
        for term, path in zip("sf", reference.path, strict=True):
            fits[term] += [reference.fits[term]] if path == "refresh" else []
    terms = summary.sharpness, summary.flatness
    for term, path, fit in zip(terms, np.array(paths).T, fits.values(), strict=True):
        cosines, sizes = np.array(fit).T
        rates = np.mean(path != "off"), np.mean(path == "refresh"), np.mean(path == "reuse")
        assert (term.trigger_rate, term.refresh_rate, term.reuse_rate) == pytest.approx(rates)
        assert term.comparisons == len(fit) - 1 > 5
        expected = cosines[1:].mean(), sizes.mean()
        assert (term.cosine, term.relative_size) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="holds 0"):
        diagnostics.step_record(optax.adam(0.1).init(w))


@pytest.mark.parametrize(
    ("cosine", "reused", "beta", "warns"),
    [
        (0.05, 0.1, 0.8, True),
        (-0.5, 0.1, 0.1, True),
        # The true component is 0.2·(0.6, 0.8). It is as far from (0.24, 0) as from zero.
        (0.6, 0.1, 0.23, False),
        (0.6, 0.1, 0.25, True),
        (0.05, 0, 0.8, False),
        (0.05, 0.1, "auto", False),
    ],
)
def test_warning(cosine, reused, beta, warns):
    term = TermSummary(0.2, 0.2 - reused, reused, 20, cosine, 0.2)
    assert ("Set beta to auto" in (ReuseSummary(100, term, term).warning(beta) or "")) == warns


def test_exact_terms_and_their_history():
    """On this bowl g = (3, 4), so g_s − g = ρ·H·unit(g) = (0.6, 3.2)."""
    terms = diagnostics.cflat_terms(lambda w: jnp.float32([1, 4]) * w, jnp.float32([3, 1]), rho=1)
    np.testing.assert_allclose(terms["g_s"], [3.6, 7.2], 1e-6)
    np.testing.assert_allclose(terms["v_s"], [-1.152, 0.864], 1e-5)
    g_0 = np.array([3, 4]) + np.array([0.6, 12.8]) / np.hypot(0.6, 3.2)
    np.testing.assert_allclose(terms["g_f"], g_0 * [1, 4] / np.linalg.norm(g_0), 1e-5)
    assert abs(terms["v_f"] @ g_0) < 1e-5

    history = diagnostics.TermHistory(lag=2)
    rows = [history.add({k: factor * v for k, v in terms.items()}) for factor in (1, 7, -2)]
    assert [row["g_distance"] for row in rows] == [None, None, 15]
    assert rows[2]["v_s_cosine"] == pytest.approx(-1)
    # log 0.2 = −1.6 and log 0.8 = −0.2, in bins of 0.5 from −12.
    assert np.flatnonzero(rows[0]["sharpness_ratios"]).tolist() == [20, 23]


def test_model_with_dropout_is_measured_by_its_weights_alone():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graph, state = nnx.split(model)

    def bowl(state):
        """Its Hessian is twice the identity, for all nine weights."""
        merged = nnx.merge(graph, state, copy=True)
        weights = jax.tree.leaves(nnx.state(merged, nnx.Param))
        return sum(jnp.sum(w**2) for w in weights) + 0 * merged(jnp.ones(2)).sum()

    length = float(bowl(state)) ** 0.5
    rise = (length + 0.5) ** 2 - length**2
    assert diagnostics.sharpness(bowl, state, rho=0.5) == pytest.approx(rise, 1e-4)
    assert diagnostics.hessian_trace(bowl, state)[0] == pytest.approx(18, 1e-4)
    line = diagnostics.landscape(bowl, state, offsets=[0, 1], directions=[state])
    np.testing.assert_allclose(line, [length**2, 4 * length**2], 1e-5)
