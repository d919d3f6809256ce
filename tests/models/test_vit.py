"""The ViT and its loading, on generated weights, against the NumPy version."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cflat_jax.errors import ExperimentError
from cflat_jax.methods.core.adapter_tuning import adapted_features
from cflat_jax.models.adapters import Adapters
from cflat_jax.models.backbones import features_of, open_backbone
from cflat_jax.models.vit import VITS
from tests.models.checkpoints import in_transformers_naming, numpy_vit, save, timm_vit

IMAGES = np.random.default_rng(1).normal(size=(2, 8, 8, 3)).astype("f")


def load(name):
    source = open_backbone(name)
    return source.module, source.first_variables(None, (8, 8, 3))


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("vit-tiny", 5_524_416),
        ("vit-small", 21_665_664),
        ("vit-base", 85_798_656),
        ("vit-large", 303_301_632),
    ],
)
def test_published_parameter_counts(name, parameters):
    shapes = jax.eval_shape(VITS[name].init, jax.random.key(0), jnp.ones((1, 224, 224, 3)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == parameters


def test_adapters_of_vit_base_have_the_papers_size():
    assert sum(leaf.size for leaf in Adapters.draw(jax.random.key(0), 12, 768, 64)) == 1_189_632


@pytest.mark.parametrize("layer_scale", [False, True])
@pytest.mark.parametrize("rename", [dict, in_transformers_naming], ids=["timm", "transformers"])
def test_features_in_either_naming(tmp_path, rename, layer_scale):
    weights = timm_vit(layer_scale)
    vit, variables = load(save(tmp_path, rename(weights)) + "/model.safetensors")
    expected = [numpy_vit(weights, image)[0] for image in IMAGES]
    np.testing.assert_allclose(features_of(vit, variables, IMAGES), expected, atol=1e-5)
    assert vit.epsilon == (1e-6 if rename is dict or layer_scale else 1e-12)


def test_settings_follow_the_checkpoint(tmp_path):
    weights = {name: tensor.astype(jnp.bfloat16) for name, tensor in timm_vit().items()}
    name = save(tmp_path, weights, layer_norm_eps=0.3, hidden_act="gelu_pytorch_tanh")
    preprocessing = {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    exact = {name: np.float64(tensor) for name, tensor in weights.items()}
    expected = [numpy_vit(exact, image, epsilon=0.3, tanh=True)[0] for image in IMAGES]
    np.testing.assert_allclose(features_of(*load(name), IMAGES), expected, atol=2e-6)
    assert open_backbone(name).pretrained.preprocessing.scaling["std"] == (1, 2, 3)


def test_prompts_prefixes_adapters_and_cuts(tmp_path):
    weights = timm_vit()
    vit, variables = load(save(tmp_path, weights))
    prompts, prefixes = noise(2, 3, 12), {0: noise(2, 2, 4, 3, 4), 2: noise(2, 2, 1, 3, 4)}
    adapters = Adapters(noise(3, 12, 5), noise(3, 5), noise(3, 5, 12), noise(3, 12))

    @jax.jit
    def in_two_pieces(images):
        bound, extras = vit.bind(variables), {"prefixes": prefixes, "adapters": adapters}
        return bound.encode(
            bound.encode(bound.embed(images), 0, 1, prompts=prompts, **extras), 1, **extras
        )

    for i, tokens in enumerate(in_two_pieces(IMAGES)):
        own = {"prompts": prompts[i], "prefixes": {block: p[i] for block, p in prefixes.items()}}
        np.testing.assert_allclose(
            tokens, numpy_vit(weights, IMAGES[i], adapters=adapters, **own), atol=1e-5
        )
    expected = [numpy_vit(weights, image, adapters=adapters)[0] for image in IMAGES]
    np.testing.assert_allclose(
        adapted_features(vit, variables, adapters, IMAGES), expected, atol=1e-5
    )
    halves = jax.jit(
        lambda x: vit.apply(variables, vit.apply(variables, x, part="trunk"), part="branch")
    )
    np.testing.assert_allclose(halves(IMAGES), features_of(vit, variables, IMAGES), atol=1e-6)


def test_adapter_dropout_keeps_nine_tenths_and_the_mean():
    adapters = Adapters(
        jnp.ones((1, 1, 1)), jnp.zeros((1, 1)), jnp.ones((1, 1, 1)), jnp.zeros((1, 1))
    )
    out = adapters.output(0, jnp.ones((20_000, 1)), jax.random.key(0))
    assert abs((out == 0).mean() - 0.1) < 0.01 and abs(out.mean() - 0.1) < 0.001


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"blocks.1.attn.proj.bias": None}, {}, "blocks.1.attn.proj.bias is missing"),
        ({"cls_token": None}, {}, "cls_token is missing"),
        ({"norm_pre.weight": noise(12)}, {}, "norm_pre.weight has no place"),
        (
            {"blocks.2.mlp.fc2.weight": noise(20, 12)},
            {},
            r"fc2.weight has shape \(20, 12\) instead",
        ),
        ({"pos_embed": noise(1, 6, 12)}, {}, r"pos_embed has shape \(1, 6, 12\)"),
        ({"norm.bias": np.full(12, np.nan, "f")}, {}, "norm.bias is not finite"),
        ({}, {"num_hidden_layers": 4}, "num_hidden_layers = 4, but its tensors show 3"),
        ({}, {"num_attention_heads": None}, "num_attention_heads"),
        ({}, {"hidden_act": "relu"}, "hidden_act = relu, but it has to be 'gelu'"),
        ({}, {"global_pool": "avg"}, "global_pool = avg"),
        ({}, {"model_args": {"pre_norm": True}}, "model_args set pre_norm"),
        ({}, {"architecture": "vit_base_patch16_224"}, "hidden_size = 768"),
        ({}, {"architecture": "vit_base_patch16_rpn_224"}, "none of the plain"),
        ({}, {"model_type": "beit"}, "model_type = beit"),
        ({}, {"model_type": "dinov2"}, "ls1.gamma is missing"),
        ({}, {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({}, {"layer_norm_eps": "small"}, "layer_norm_eps = small"),
        ({"norm.bias": np.zeros(12, np.int8)}, {}, "quantised to int8"),
        ({"module.norm.bias": noise(12)}, {}, "two tensors norm.bias"),
    ],
)
def test_loading_is_strict(tmp_path, changes, config, message):
    tensors = {
        name: tensor for name, tensor in (timm_vit() | changes).items() if tensor is not None
    }
    with pytest.raises(ExperimentError, match=message):
        open_backbone(save(tmp_path, tensors, **config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-8], "truncated within tensor pos_embed"),
        (lambda data: b"<html>" * 9, "not a safetensors"),
    ],
)
def test_damaged_file(tmp_path, damage, message):
    name, file = save(tmp_path, timm_vit()), tmp_path / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ExperimentError, match=message):
        open_backbone(name)


def test_other_files_are_refused(tmp_path):
    with pytest.raises(ExperimentError, match="no ViT, DINOv2 or ResNet"):
        open_backbone(save(tmp_path, {"wte.weight": noise(3)}))
    with pytest.raises(ExperimentError, match="pickle"):
        open_backbone(str(tmp_path / "pytorch_model.bin"))
    with pytest.raises(ExperimentError, match="does not exist"):
        open_backbone("weights/missing.safetensors")
