"""Real checkpoints from Hugging Face against PyTorch. They skip only if there is no
connection to the hub and no copy in its cache.

pytorch_features.json comes from benchmarks/pytorch_features.py.
"""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from cflat_jax.errors import ExperimentError
from cflat_jax.models.backbones import features_of, open_backbone

REFERENCES = json.loads(Path(__file__).with_name("pytorch_features.json").read_text())


def opened(name):
    try:
        return open_backbone(name)
    except ExperimentError:
        if not (huggingface_hub.try_to_load_from_cache(name, "model.safetensors") or hub_answers()):
            pytest.skip("Hugging Face is out of reach.")
        raise


def hub_answers():
    """With anything at all: a refusal or a server's error is an answer."""
    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)
    except Exception:  # Offline mode, or whatever its HTTP client raises without a connection.
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("reference", REFERENCES, ids=lambda r: f"{r['name']}-{r['size']}")
def test_features_match_pytorch(reference, monkeypatch):
    source = opened(reference["name"])
    size = reference["size"]
    image = np.random.RandomState(0).uniform(-1, 1, (1, size, size, 3)).astype("f")
    features = features_of(source.module, source.first_variables(None, (size, size, 3)), image)[0]
    np.testing.assert_allclose(features[::32], reference["every_32nd"], rtol=0, atol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(features), reference["norm"], rtol=0, atol=1e-3)
    assert source.pretrained.preprocessing.scaling["mean"][0] == (
        0.5 if "vit" in reference["name"] else 0.485
    )

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_backbone(reference["name"]).pretrained.sha256 == source.pretrained.sha256
