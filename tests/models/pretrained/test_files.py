"""Where a checkpoint's files may be, and which ResNets are accepted."""

import json
from unittest import mock

import chex
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import GatedRepoError

from cflat_jax.errors import ExperimentError
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.models.backbones import open_backbone
from cflat_jax.progress import Progress
from tests.models.checkpoints import save, timm_vit

COMMIT = "a" * 40


def timm_resnet(depths):
    def layer(conv, norm, *shape):
        parts = ("weight", "bias", "running_mean", "running_var")
        return {f"{conv}.weight": shape} | {f"{norm}.{part}": shape[:1] for part in parts}

    shapes, inputs = layer("conv1", "bn1", 2, 3, 7, 7) | {"fc.weight": (5, 16)}, 2
    for stage, depth in enumerate(depths):
        for at in (f"layer{stage + 1}.{index}." for index in range(depth)):
            width = 2 << stage
            shapes |= layer(f"{at}conv1", f"{at}bn1", width, inputs, 3, 3)
            shapes |= layer(f"{at}conv2", f"{at}bn2", width, width, 3, 3)
            if width != inputs:
                shapes |= layer(f"{at}downsample.0", f"{at}downsample.1", width, inputs, 1, 1)
            inputs = width
    return {name: np.ones(shape, "f") for name, shape in shapes.items()}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_resnet_loads_under_a_wrappers_names(tmp_path, prefix):
    tensors = {prefix + name: tensor for name, tensor in timm_resnet((2, 2, 2, 2)).items()}
    source = open_backbone(save(tmp_path, tensors, architecture="resnet18", pretrained_cfg={}))
    assert source.module.depths == (2, 2, 2, 2) and source.pretrained.doubt is None


@pytest.mark.parametrize(
    ("depths", "config", "message"),
    [
        ((2, 2, 1, 2), {"architecture": "resnet18"}, r"tensors show \(2, 2, 1, 2\)"),
        ((2, 2, 2), {"architecture": "resnet18"}, r"tensors show \(2, 2, 2\)"),
        ((2, 2, 2), {}, "a stage is lacking"),
        ((2, 2, 2, 2), {"architecture": "resnet26"}, "layer_type = bottleneck"),
        ((2, 2, 2, 2), {"architecture": "resnetblur18"}, "none of the plain"),
        ((3, 4, 6, 3), {"architecture": "resnetaa34"}, "none of the plain"),
        ((2, 2, 2, 2), {"model_args": {"output_stride": 16}}, "output_stride"),
        ((2, 2, 2, 2), {"global_pool": "max"}, "global_pool = max"),
    ],
)
def test_other_resnets_are_refused(tmp_path, depths, config, message):
    with pytest.raises(ExperimentError, match=message):
        open_backbone(save(tmp_path, timm_resnet(depths), **config))


def test_without_a_config_it_says_what_it_assumed(tmp_path):
    source = open_backbone(save(tmp_path, timm_resnet((2, 1, 2, 2))))
    assert "stages of (2, 1, 2, 2) blocks" in source.pretrained.doubt


def shard(folder, tensors):
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(places.values()):
        own = {name: tensors[name] for name in tensors if places[name] == file}
        safetensors.numpy.save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_shards(tmp_path):
    whole = open_backbone(save(tmp_path, tensors := timm_vit())).pretrained
    shard(tmp_path, tensors)
    chex.assert_trees_all_equal(open_backbone(str(tmp_path)).pretrained.variables, whole.variables)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(ExperimentError, match=r"names model-1\.safetensors"):
        open_backbone(str(tmp_path))


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where `snapshot_download` leaves someone/vit, with the hub out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / "models--someone--vit/snapshots" / COMMIT).mkdir(parents=True)
    return folder


def test_hub_out_of_reach_and_a_pinned_revision(snapshot):
    save(snapshot, timm_vit())
    with pytest.raises(ExperimentError, match=r"hf download someone/vit .* from scratch"):
        open_backbone("someone/vit")
    assert open_backbone(f"someone/vit@{COMMIT}").module.depth == 3


def test_sharded_snapshot_loads_offline(snapshot):
    whole = open_backbone(save(snapshot, tensors := timm_vit())).pretrained
    shard(snapshot, tensors)
    found = open_backbone(f"someone/vit@{COMMIT}").pretrained
    chex.assert_trees_all_equal(found.variables, whole.variables)


def test_missing_preprocessor_config_is_named(snapshot):
    save(snapshot, timm_vit())
    (snapshot / "config.json").write_text('{"model_type": "vit", "num_attention_heads": 3}')
    doubt = open_backbone(f"someone/vit@{COMMIT}").pretrained.doubt
    assert "No preprocessor_config.json" in doubt and "(0.5, 0.5, 0.5)" in doubt


@pytest.mark.parametrize(("kind", "expected"), [("vit", "bilinear"), ("dinov2", None)])
def test_unstated_resizing_is_that_of_the_models_processor(kind, expected, tmp_path):
    name = save(tmp_path, timm_vit(layer_scale=kind == "dinov2"))
    config = {"model_type": kind, "num_attention_heads": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"size": 224}')
    pretrained = open_backbone(name).pretrained
    assert pretrained.preprocessing.geometry.get("interpolation") == expected
    assert pretrained.doubt is None


def test_gated_model_asks_for_a_login(monkeypatch):
    class Gated(GatedRepoError):
        def __init__(self):
            pass

    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=Gated))
    with pytest.raises(ExperimentError, match=r"is gated.*hf auth login"):
        open_backbone("someone/vit")


@pytest.mark.parametrize("stated", [{"model_args": {"img_size": [4, 16]}}, {"image_size": [4, 16]}])
def test_positions_of_an_oblong_image_are_not_taken_for_a_square(stated, tmp_path):
    name = save(tmp_path, timm_vit())
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 3} | stated))
    with pytest.raises(ExperimentError, match="images of 4 by 16"):
        open_backbone(name)


def preprocessed(folder, processor, **options):
    """A run's config for a checkpoint with that preprocessor_config.json."""
    name = save(folder, timm_vit())
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    data = np.random.default_rng(0).random((4, 8, 8)), [0, 0, 1, 1]
    options = {"data": data, "method": "simplecil", "backbone": name} | options
    return Planner(None, Progress(False)).plan(options).config.pipeline


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({}, (51 / 255 - 0.25) / 2),
        ({"do_rescale": False}, (51 - 0.25) / 2),
        ({"rescale_factor": 0.1}, (5.1 - 0.25) / 2),
        ({"rescale_factor": 0.1, "rescale_offset": True}, (4.1 - 0.25) / 2),
        ({"do_rescale": False, "do_normalize": False}, 51),
    ],
)
def test_pixels_are_scaled_as_the_checkpoint_says(tmp_path, processor, expected):
    mean, std = preprocessed(tmp_path, {"image_mean": 0.25, "image_std": [2]} | processor).scaling
    np.testing.assert_allclose((51 - mean) / std, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ({"size": 16, "resample": 2}, (16, 16, True, "bilinear")),
        ({"size": {"height": 16, "width": 16}}, (16, 16, True, "bicubic")),
        ({"size": {"shortest_edge": 20}, "crop_size": 16}, (16, 20, False, "bicubic")),
        ({"size": 16, "crop_pct": 0.5}, (16, 32, False, "bicubic")),
    ],
)
def test_images_are_cut_as_the_checkpoint_says(tmp_path, processor, expected):
    found = preprocessed(tmp_path, processor)
    assert (found.image_size, found.shorter_side, found.stretch, found.interpolation) == expected
    published = preprocessed(tmp_path, processor, defaults="published")
    assert (published.image_size, published.shorter_side, published.stretch) == (224, 256, False)


@pytest.mark.parametrize("processor", [{"do_flip_channel_order": True}, {"resample": 1}])
def test_preprocessing_that_we_lack_is_refused(tmp_path, processor):
    with pytest.raises(ExperimentError, match=r"do_flip_channel_order = True|by lanczos"):
        preprocessed(tmp_path, processor)
