"""Compares our features of published checkpoints with PyTorch's, and saves some for the tests.

pip install torch timm transformers
python benchmarks/pytorch_features.py tests/models/pytorch_features.json
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import timm
import torch
import transformers

from cflat_jax.models.backbones import features_of, open_backbone

CHECKPOINTS = [
    ("google/vit-base-patch16-224", 224),
    ("timm/vit_base_patch16_224.augreg_in21k_ft_in1k", 224),
    ("timm/resnet18.a1_in1k", 224),
    ("microsoft/resnet-50", 224),
    ("facebook/dinov2-small", 112),
]


def pytorch_features(name: str, image: np.ndarray) -> np.ndarray:
    x = torch.from_numpy(image).permute(0, 3, 1, 2)
    with torch.no_grad():
        if name.startswith("timm/"):
            return timm.create_model(f"hf_hub:{name}", True, num_classes=0).eval()(x)[0].numpy()
        hidden = transformers.AutoModel.from_pretrained(name).eval()(x).last_hidden_state[0]
        return (hidden.mean((1, 2)) if hidden.ndim == 3 else hidden[0]).numpy()


def main() -> None:
    lines = []
    for name, size in CHECKPOINTS:
        image = np.random.RandomState(0).uniform(-1, 1, (1, size, size, 3)).astype(np.float32)
        theirs = pytorch_features(name, image)
        source = open_backbone(name)
        ours = features_of(
            source.module, source.first_variables(jax.random.key(0), (size, size, 3)), image
        )[0]
        print(f"{name} at {size} px: largest difference {np.abs(ours - theirs).max():.1e}")
        sample = [round(float(value), 5) for value in theirs[::32]]
        norm = round(float(np.linalg.norm(theirs)), 5)
        lines.append(json.dumps({"name": name, "size": size, "norm": norm, "every_32nd": sample}))
    Path(sys.argv[1]).write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
