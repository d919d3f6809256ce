"""Generated checkpoints, and a NumPy ViT that reads timm's tensors directly."""

import json
import re

import numpy as np
import safetensors.numpy
from scipy.special import erf, softmax

WIDTH, HEADS, DEPTH, PATCH = 12, 3, 3, 4


def timm_vit(layer_scale=False):
    shapes = {"cls_token": (1, 1, WIDTH), "pos_embed": (1, 5, WIDTH)}
    layers = {"patch_embed.proj": (WIDTH, 3, PATCH, PATCH), "norm": (WIDTH,), "head": (7, WIDTH)}
    for i in range(DEPTH):
        layers |= {
            f"blocks.{i}.norm1": (WIDTH,),
            f"blocks.{i}.attn.qkv": (3 * WIDTH, WIDTH),
            f"blocks.{i}.attn.proj": (WIDTH, WIDTH),
            f"blocks.{i}.norm2": (WIDTH,),
            f"blocks.{i}.mlp.fc1": (20, WIDTH),
            f"blocks.{i}.mlp.fc2": (WIDTH, 20),
        }
        shapes |= {f"blocks.{i}.ls{n}.gamma": (WIDTH,) for n in (1, 2) if layer_scale}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.4, shape).astype("f") for name, shape in shapes.items()}


def in_transformers_naming(tensors):
    is_dinov2 = "blocks.0.ls1.gamma" in tensors
    renames = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "^norm": "layernorm",
        "^blocks": "encoder.layer",
        r"ls(\d).gamma": r"layer_scale\1.lambda1",
    }
    if not is_dinov2:
        renames |= {"norm1": "layernorm_before", "norm2": "layernorm_after"}
        renames |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    converted = {}
    for name, tensor in tensors.items():
        for old, new in (renames | {"attn.proj": "attention.output.dense"}).items():
            name = re.sub(old, new, name)
        name = (
            name.replace("head", "classifier")
            if "head" in name
            else "vit." * (not is_dinov2) + name
        )
        if "attn.qkv" not in name:
            converted[name] = tensor
            continue
        for part, third in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
            converted[name.replace("attn.qkv", f"attention.attention.{part}")] = third
    return converted


def save(folder, tensors, **config):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"num_attention_heads": HEADS} | config))
    return str(folder)


def numpy_vit(w, image, epsilon=1e-6, tanh=False, prompts=None, prefixes=None, adapters=None):
    """All output tokens for one 8 × 8 image."""

    def linear(x, name):
        return x @ w[f"{name}.weight"].reshape(len(w[f"{name}.bias"]), -1).T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def gelu(x):
        return (
            x
            / 2
            * (
                1
                + (np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)) if tanh else erf(x / 2**0.5))
            )
        )

    channels_first = np.float64(image).transpose(2, 0, 1)
    patches = [channels_first[:, y : y + 4, x : x + 4].ravel() for y in (0, 4) for x in (0, 4)]
    x = (
        np.vstack([w["cls_token"][0], linear(np.array(patches), "patch_embed.proj")])
        + w["pos_embed"][0]
    )
    if prompts is not None:
        x = np.vstack([x[:1], prompts + w["pos_embed"][0, 0], x[1:]])
    for i in range(DEPTH):
        block, mixed = f"blocks.{i}.", []
        query, key, value = np.split(linear(norm(x, block + "norm1"), block + "attn.qkv"), 3, 1)
        for head, columns in enumerate(np.split(np.arange(WIDTH), HEADS)):
            k, v = key[:, columns], value[:, columns]
            if prefixes and i in prefixes:
                k, v = (
                    np.vstack([prefixes[i][0, :, head], k]),
                    np.vstack([prefixes[i][1, :, head], v]),
                )
            mixed.append(softmax(query[:, columns] @ k.T / len(columns) ** 0.5, axis=1) @ v)
        x = x + w.get(block + "ls1.gamma", 1) * linear(np.hstack(mixed), block + "attn.proj")
        mlp = linear(gelu(linear(norm(x, block + "norm2"), block + "mlp.fc1")), block + "mlp.fc2")
        if adapters is not None:
            down, down_bias, up, up_bias = (array[i] for array in adapters)
            x = x + 0.1 * (np.maximum(x @ down + down_bias, 0) @ up + up_bias)
        x = x + w.get(block + "ls2.gamma", 1) * mlp
    return norm(x, "norm")


def write_vit(folder):
    """Returns the name of a small checkpoint, for runs that need pretrained weights."""
    (folder / "weights").mkdir()
    return save(folder / "weights", timm_vit())
