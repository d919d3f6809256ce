import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cflat_jax.backends import Layers
from cflat_jax.models.backbones import initial_variables
from cflat_jax.models.heads import LinearHead
from cflat_jax.models.resnet import RESNETS, Block, Pass


@pytest.mark.parametrize(
    ("name", "stem", "parameters", "features"),
    [
        ("resnet8", "cifar", 464 + 4_672 + 13_952 + 55_552, 64),
        ("resnet20", "cifar", 269_072, 64),
        ("resnet32", "cifar", 463_504, 64),
        ("resnet18", "cifar", 11_168_832, 512),
        ("resnet18-narrow", "cifar", 1_093_140, 160),
        ("resnet34", "cifar", 21_276_992, 512),
        ("resnet18", "imagenet", 11_176_512, 512),
        ("resnet34", "imagenet", 21_284_672, 512),
    ],
)
def test_published_parameter_counts(name, stem, parameters, features):
    model = RESNETS[name].clone(stem=stem)
    out, variables = jax.eval_shape(
        model.init_with_output, jax.random.key(0), jnp.ones((2, 33, 33, 3))
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameters
    assert out.shape == (2, features) == (2, model.feature_size)


@pytest.fixture(scope="module")
def variables():
    return initial_variables(RESNETS["resnet8"], jax.random.key(0), (8, 8, 3))


def test_kernels_start_from_an_untruncated_normal_by_fan_out(variables):
    kernel = variables["params"]["block2_0"]["conv1"]["kernel"] / (2 / (9 * 64)) ** 0.5
    assert abs(kernel.std() - 1) < 0.02
    assert jnp.abs(kernel).max() > 3


def test_narrow_kernels_start_as_those_of_a_bare_pytorch_layer():
    narrow = initial_variables(RESNETS["resnet18-narrow"], jax.random.key(0), (8, 8, 3))
    kernel = narrow["params"]["block3_0"]["conv1"]["kernel"] * (9 * 80) ** 0.5
    assert 0.999 < jnp.abs(kernel).max() <= 1
    assert abs(kernel.std() - 3**-0.5) < 0.01


def test_padding_changes_neither_features_nor_statistics(variables):
    images = np.random.default_rng(0).normal(size=(5, 8, 8, 3)).astype("f")

    @jax.jit
    def apply(images, valid):
        return RESNETS["resnet8"].apply(
            variables, images, train=True, valid=valid, mutable="batch_stats"
        )

    (padded, padded_stats), (exact, stats) = (
        apply(images, np.arange(5) < 3),
        apply(images[:3], None),
    )
    chex.assert_trees_all_close((padded[:3], padded_stats), (exact, stats), atol=1e-5)


def test_parameter_free_shortcut_subsamples_and_appends_zeros():
    block, x = Block(4, 2, projection=False), jnp.arange(32.0).reshape(1, 4, 4, 2)
    layers = Pass(Layers(), "float32", train=False, valid=None)
    zeros = optax.tree.zeros_like(jax.eval_shape(lambda: block.init(jax.random.key(0), x, layers)))
    expected = [[[0, 1, 0, 0], [4, 5, 0, 0]], [[16, 17, 0, 0], [20, 21, 0, 0]]]
    np.testing.assert_array_equal(block.apply(zeros, x, layers)[0], expected)


def test_growing_a_head_keeps_old_rows_and_draws_new_ones():
    head = LinearHead(jnp.full((5, 300), 7.0), jnp.ones(5)).grow(jax.random.key(0), 2, 4)
    np.testing.assert_array_equal(head.weight[:2], 7)
    assert 0.098 < jnp.abs(head.weight[2:4]).max() <= 0.1
    np.testing.assert_array_equal(head.weight[4], 0)
    assert head.bias.tolist() == [1, 1, 0, 0, 0]
