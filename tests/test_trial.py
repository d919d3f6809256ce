"""`cflat_jax.compare_optimizers`, on a bowl whose steps can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import cflat_jax


def bowl(w, _):
    return w**2 / 2


def compared(params, score=lambda w: w, batches=([0.0] * 4), **options):
    """A plain step halves w. One of SAM at a radius of 0.2 takes off 0.1 more."""
    options = {"higher_is_better": False, "optimizers": {"sam": cflat_jax.sam(0.2)}} | options
    return cflat_jax.compare_optimizers(bowl, params, batches, score, optax.sgd(0.5), **options)


def first(key):
    return 8 + jax.random.uniform(key)


@pytest.mark.parametrize("scale", [1e-12, 1.0])
@pytest.mark.parametrize(("is_higher", "verdict"), [(False, "better"), (True, "worse")])
def test_gain_and_interval_are_those_of_paired_seeds(is_higher, verdict, scale):
    trial = compared(first, lambda w: scale * w**2, higher_is_better=is_higher)
    plain = np.array([first(jax.random.key(seed)) for seed in range(5)]) / 16
    ours = plain - 0.1 * (1 + 1 / 2 + 1 / 4 + 1 / 8)
    np.testing.assert_allclose(trial["base"].scores, scale * plain**2, rtol=1e-5)
    low, high = stats.ttest_rel(plain**2, ours**2).confidence_interval()
    row = trial["sam"]
    assert row.gain == pytest.approx(scale * (-1) ** is_higher * (low + high) / 2, 1e-4, abs=0)
    assert row.margin == pytest.approx(scale * (high - low) / 2, 1e-3, abs=0)
    assert (row.verdict, row.gradients_per_step, trial["base"].gradients_per_step) == (
        verdict,
        2,
        1,
    )
    assert verdict in str(trial).splitlines()[2]


def test_difference_that_the_seeds_disagree_on_is_noise():
    assert compared(first, lambda w: jnp.sin(1000 * w))["sam"].verdict == "within noise"


def test_seeds_that_change_nothing_prove_nothing():
    assert compared(jnp.array(8.0))["sam"].verdict == "needs more seeds"


def test_run_that_diverges_is_named():
    assert compared(first, lambda w: jnp.log(w - 0.45))["sam"].verdict == "not finite"


def test_each_seed_shuffles_a_list_alike_for_all_optimizers():
    trial = cflat_jax.compare_optimizers(
        lambda w, x: (w - x) ** 2 / 2,
        jnp.zeros(()),
        [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        lambda w: w,
        optax.sgd(0.5),
        higher_is_better=True,
        optimizers={"off": cflat_jax.sam(0.0)},
    )
    assert trial["off"].scores == trial["base"].scores and len(set(trial["base"].scores)) == 5


def test_default_optimizers_with_a_share():
    trial = cflat_jax.compare_optimizers(
        lambda w, x: jnp.mean((w - x) ** 2),
        jnp.zeros(()),
        lambda seed: np.random.default_rng(seed).normal(size=(8, 4)),
        abs,
        optax.adam(0.1),
        higher_is_better=False,
        seeds=2,
        share=0.25,
    )
    assert list(trial) == ["base", "cflat_turbo()", 'steady(rho="auto")', 'sam(rho="auto")']
    assert trial['sam(rho="auto")'].gradients_per_step == 1.25


def test_batches_that_run_out_are_refused():
    once = iter([0.0] * 4)
    with pytest.raises(TypeError, match="needs the batches anew"):
        compared(first, batches=once)
    with pytest.raises(ValueError, match="anew for every run"):
        compared(first, batches=lambda seed: once)
