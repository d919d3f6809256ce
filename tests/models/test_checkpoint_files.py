"""Where a checkpoint's files may be, and which ResNets are accepted."""

import json

import chex
import numpy as np
import pytest
import safetensors.numpy

from cflat_jax.errors import ExperimentError
from cflat_jax.models.backbones import open_backbone
from tests.models.checkpoints import save, timm_vit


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
    source = open_backbone(save(tmp_path, tensors, architecture="resnet18"))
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


def test_shards(tmp_path):
    whole = open_backbone(save(tmp_path, tensors := timm_vit())).pretrained
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(places.values()):
        own = {name: tensors[name] for name in tensors if places[name] == shard}
        safetensors.numpy.save_file(own, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    chex.assert_trees_all_equal(open_backbone(str(tmp_path)).pretrained.variables, whole.variables)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(ExperimentError, match=r"names model-1\.safetensors"):
        open_backbone(str(tmp_path))


def test_hub_out_of_reach_and_a_pinned_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, name = tmp_path / "models--someone--vit", f"someone/vit@{(commit := 'a' * 40)}"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    save(snapshot, timm_vit())
    for wanted, lacking in (("someone/vit", "model.safetensors"), (name, "preprocessor_config")):
        with pytest.raises(ExperimentError, match=f"could not be reached, and its {lacking}"):
            open_backbone(wanted)
    (absent := repository / ".no_exist" / commit).mkdir(parents=True)
    (absent / "preprocessor_config.json").touch()
    assert open_backbone(name).module.depth == 3
