"""Each method's own step, against small answers worked out separately."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from cflat_jax.data.stream import Task
from cflat_jax.methods import coda_prompt, dualprompt, duct, ease, ranpac, slca
from cflat_jax.methods.core import prompting
from cflat_jax.models.heads import CosineHead, LinearHead


def test_weight_alignment():
    head = LinearHead(jnp.array([[3.0, 4], [0, 1], [6, 8], [0, 2], [0, 0]]), jnp.arange(5.0))
    aligned = head.aligned(2, 4)  # Old norms average 3, and new ones 6.
    assert aligned.weight.tolist() == [[3, 4], [0, 1], [3, 4], [0, 1], [0, 0]]
    assert aligned.bias.tolist() == [0, 1, 2, 3, 4]


def test_widened_head_keeps_only_its_old_block():
    weight = LinearHead(jnp.full((4, 2), 7.0), jnp.ones(4)).grow(jax.random.key(0), 2, 3, 2).weight
    assert (weight == 7).tolist() == [[1, 1, 0, 0]] * 2 + [[0] * 4] * 2
    assert weight[:3].all() and not weight[3].any()


def test_cosine_head():
    head = CosineHead(jnp.array([[3.0, 4], [-2, 0], [0, 0]]), jnp.array(2.0))
    np.testing.assert_allclose(head.logits(jnp.array([[5.0, 0]])), [[1.2, -2, 0]], rtol=1e-6)
    assert np.isfinite(jax.grad(lambda h: h.logits(jnp.ones((1, 2))).sum())(head).weight).all()
    assert head.grow(jax.random.key(0), 2, 3).scale == 1


SIMILARITY = jnp.array([[0, 1, 9, 8], [0, 9, 1, 8], [9, 8, 0, 1], [9, 8, 0, 1]], float)
VALID = jnp.array([True, True, False, False])


def test_prompt_choice():
    assert prompting.choose(SIMILARITY, 2, None).tolist() == [[2, 3], [1, 3], [0, 1], [0, 1]]
    # Prompt 3 has two votes; 1 and 2 tie with one each. The padding would have elected 0 and 1.
    assert prompting.choose(SIMILARITY, 2, VALID).tolist() == [[3, 1]] * 4


def test_dualprompt_forces_the_tasks_expert_while_the_pool_lasts():
    method = dualprompt.DualPrompt(None, (), prompting.PromptOptions(pool_size=4))
    assert method.pick(SIMILARITY, VALID, Task(3, 0, 0)).ravel().tolist() == [3] * 4
    assert method.pick(SIMILARITY, VALID, Task(4, 0, 0)).ravel().tolist() == [1] * 4
    assert method.pick(SIMILARITY, None, None).ravel().tolist() == [2, 1, 0, 0]


@pytest.mark.parametrize(("rows", "columns"), [(20, 50), (60, 30)], ids=["dual", "primal"])
def test_ridge_against_scikit_learn(rows, columns):
    rng = np.random.default_rng(0)
    targets = np.eye(3)[rng.integers(0, 3, rows)]
    hidden = np.maximum(
        targets @ rng.normal(size=(3, columns)) + rng.normal(0, 2, (rows, columns)), 0
    )
    cut = int(0.8 * rows)

    def error(ridge):
        fitted = Ridge(ridge, fit_intercept=False, solver="svd").fit(hidden[:cut], targets[:cut])
        return np.mean((fitted.predict(hidden[cut:]) - targets[cut:]) ** 2)

    best = min((10.0**exponent for exponent in range(-8, 9)), key=error)
    assert 1e-8 < best < 1e8 and ranpac.choose_ridge(hidden, targets) == pytest.approx(best)
    expected = Ridge(best, fit_intercept=False).fit(hidden, targets).coef_.T
    np.testing.assert_allclose(
        ranpac.solve_ridge(hidden.T @ hidden, hidden.T @ targets, best), expected
    )


def test_tiny_ridge_on_a_singular_gram_matrix_interpolates():
    hidden, targets = 1e4 * np.random.default_rng(0).random((5, 200)), np.eye(5)
    weights = ranpac.solve_ridge(hidden.T @ hidden, hidden.T @ targets, 1e-8)
    np.testing.assert_allclose(hidden @ weights, targets, atol=1e-6)


def test_prototype_synthesis():
    prototypes = np.zeros((3, 3, 2))  # Subspace, class, feature. Class c is task c.
    prototypes[0] = [[2, 0], [5, 0], [0, 3]]  # Class 0 is parallel to 1 and orthogonal to 2.
    prototypes[1, 1:] = [[1, 0], [0, 1]]
    prototypes[2, 2] = [4, 6]
    measured = prototypes.copy()
    ease.synthesise(prototypes, [Task(c, c, c + 1) for c in range(3)])
    np.testing.assert_allclose(prototypes[1, 0], np.array([np.e, 1]) / (np.e + 1))
    np.testing.assert_allclose(prototypes[2, :2], [[4, 6], [4, 6]])
    np.testing.assert_array_equal(prototypes[measured != 0], measured[measured != 0])


def test_ease_scores(monkeypatch):
    tasks = tuple(Task(c, c, c + 1) for c in range(3))
    features, prototypes = (
        jnp.array([[[1.0, 0]], [[0, 1]], [[1, 0]]]),
        jnp.array([[[3.0, 4]] * 3] * 3),
    )
    monkeypatch.setattr(ease.Ease, "_features", lambda *_: features)  # Cosines 0.6, 0.8 and 0.6.
    scores = ease.Ease(None, tasks, ease.EaseOptions()).predict(
        ease.State(None, (), prototypes), None, tasks[2]
    )
    np.testing.assert_allclose(
        scores.classifier, [[0.6 + 0.05 * 1.4, 0.8 + 0.05 * 1.2, 0.67]], rtol=1e-6
    )


def test_transport_plan_in_closed_form():
    # For cost [[0, c], [c, 0]], the diagonal is to the rest as exp(c / 0.01) is to 1.
    plan = duct.transport_plan(np.array([[0, 0.01], [0.01, 0]]))
    np.testing.assert_allclose(plan, np.array([[np.e, 1], [1, np.e]]) / (2 * np.e + 2))


def test_transport_plan_finds_the_best_matching_where_exponentials_underflow():
    cost = 30 + 10 * np.random.default_rng(0).random((4, 4))
    best = min(itertools.permutations(range(4)), key=lambda p: cost[range(4), p].sum())
    assert tuple(duct.transport_plan(cost).argmax(1)) == best
    np.testing.assert_allclose(duct.transport_plan(cost[:, :3]).sum(1), 1 / 4)


@pytest.mark.parametrize(("rescale", "share"), [(False, 0.125), (True, 0.25)])
def test_old_weights_move_to_those_of_matching_new_classes(rescale, share):
    tasks, means = (Task(0, 0, 2), Task(1, 2, 4)), jnp.array([[0.0], [9], [9], [0]])
    method = duct.Duct(None, tasks, duct.DuctOptions(rescale_transport=rescale))
    moved = method.transport(CosineHead(jnp.array([[4.0], [8], [16], [32]]), 1.0), means, tasks[1])
    np.testing.assert_allclose(moved.weight.ravel(), [3 + 32 * share, 6 + 16 * share, 16, 32])


def test_components_are_orthonormal_while_there_is_room():
    found = coda_prompt.orthonormal(np.array([[2.0, 0]]), np.array([[1.0, -1], [3, 4]]))
    np.testing.assert_allclose(found, [[0, -1], [0.6, 0.8]], atol=1e-12)


def test_drawn_features_have_their_classes_means_and_covariances():
    features = np.random.default_rng(0).normal(size=(50, 2)) @ [[2.0, 1], [0, 1]]
    means, factors = zip(slca.gaussian(features), slca.gaussian(np.full((1, 2), 9.0)), strict=True)
    np.testing.assert_allclose(factors[1], 0.01 * np.eye(2))  # One image leaves the ridge alone.
    drawn, labels = map(
        np.array, slca.drawn_epoch(*map(jnp.array, (means, factors)), jax.random.key(0))
    )
    np.testing.assert_allclose(drawn[labels == 1].mean(0), 9, atol=0.01)
    np.testing.assert_allclose(np.cov(drawn[labels == 0].T), np.cov(features.T), rtol=0.3)
    assert np.bincount(labels.ravel()).tolist() == [256, 256] and labels[0].std() > 0
