"""The same models in PyTorch, with SGD or Adam and with the authors' C-Flat from `infty`.

It runs in a process of its own, which may have another Python: for each line "OPTIMIZER FORM" that
it reads, it takes some steps and prints the seconds of one. For "features FORM SIZE", a step reads
all the images, SIZE at a time. Weights are random, which costs the same.
"""

import copy
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from infty.optim import C_Flat
from torch import nn
from torch.nn import functional

CLASSES = 10


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> list[Any]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, projection: bool) -> None:
        super().__init__()
        self.added, stride = outputs - inputs, outputs // inputs
        first, second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, 3, 1)
        self.body = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        projects = projection and self.added
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, 2)) if projects else None

    def forward(self, x: Any) -> Any:
        y = self.body(x)
        if self.shortcut is not None:
            x = self.shortcut(x)
        elif self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added))
        return functional.relu(x + y, inplace=True)


def resnet(model: dict[str, Any]) -> Any:
    if model["bottleneck"]:
        raise SystemExit("Only ResNets of basic blocks exist in PyTorch here.")
    widths, projection = np.repeat(model["widths"], model["depths"]).tolist(), model["projection"]
    blocks = [Residual(a, b, projection) for a, b in zip(widths[:1] + widths, widths, strict=False)]
    stem = *conv_norm(3, widths[0], 3, 1), nn.ReLU(inplace=True)
    if model["stem"] == "imagenet":
        stem = *conv_norm(3, widths[0], 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES)
    return nn.Sequential(*stem, *blocks, *head)


class Block(nn.Module):
    def __init__(self, model: dict[str, Any], adapted: bool) -> None:
        super().__init__()
        width, hidden, self.heads = model["width"], model["mlp_size"], model["heads"]
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        layers = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)
        self.requires_grad_(False)
        narrow = nn.Linear(width, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, width)
        self.adapter = nn.Sequential(*narrow) if adapted else None

    def forward(self, x: Any) -> Any:
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        y = x + self.mlp(x)
        return y if self.adapter is None else y + 0.1 * self.adapter(x)


class ViT(nn.Module):
    """Plain; with adapters for "ease"; or for "l2p" with five prompts that a first pass chooses."""

    def __init__(self, model: dict[str, Any], method: str) -> None:
        super().__init__()
        adapted = method == "ease"
        width, side = model["width"], model["patch_size"]
        self.patches = nn.Conv2d(3, width, side, side).requires_grad_(False)
        norm = nn.LayerNorm(width).requires_grad_(False)
        self.blocks = nn.Sequential(*(Block(model, adapted) for _ in range(model["depth"])), norm)
        self.head = nn.Linear(width, CLASSES)
        self.prompts = nn.Parameter(torch.rand(10, 5, width)) if method == "l2p" else None

    def forward(self, images: Any) -> Any:
        tokens = functional.pad(self.patches(images).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        if self.prompts is None:
            return self.head(self.blocks(tokens)[:, 0])
        with torch.no_grad():
            picked = (self.blocks(tokens)[:, 0] @ self.prompts[:, 0].T).topk(5).indices
        tokens = torch.cat([self.prompts[picked].flatten(1, 2), tokens], 1)
        return self.head(self.blocks(tokens)[:, :25].mean(1))


def main(settings: dict[str, Any], batch_file: str) -> None:
    device, precision = "cuda" if torch.cuda.is_available() else "cpu", settings["precision"]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    shape, batch = settings["model"], np.load(batch_file)
    original = ViT(shape, settings["method"]) if shape["kind"] == "vit" else resnet(shape)
    labels = torch.from_numpy(batch["labels"]).long().to(device)

    @functools.cache
    def stepper(optimizer: str, form: str, size: str = "") -> Callable[[], Any]:
        layout = torch.contiguous_format if form == "contiguous" else torch.channels_last
        model: Any = copy.deepcopy(original)
        model = model.to(device, memory_format=layout)
        images = torch.from_numpy(batch["images"]).permute(0, 3, 1, 2)
        images = images.to(device).contiguous(memory_format=layout)
        if optimizer == "features":
            read = torch.inference_mode()(model.eval())
            return lambda: [read(group) for group in images.split(int(size))]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        fused = device == "cuda" or None
        base: Any = torch.optim.SGD(trained, 0.01, momentum=0.9, weight_decay=5e-4, fused=fused)
        if settings["base_optimizer"] == "adam":
            base = torch.optim.Adam(trained, fused=fused)

        def forward(images: Any, labels: Any) -> Any:
            with torch.autocast(device, torch.bfloat16, precision == "bfloat16"):
                return (logits := model(images)), functional.cross_entropy(logits, labels)

        # This mode replays the forward and the backward pass as CUDA graphs.
        run = torch.compile(forward, mode="reduce-overhead") if form == "compiled" else forward

        def gradient() -> Any:
            if form == "compiled":
                torch.compiler.cudagraph_mark_step_begin()
            base.zero_grad()
            with torch.enable_grad():
                logits, loss = run(images, labels)
            loss.backward()
            return logits, [loss]

        stepping = base if optimizer == "vanilla" else C_Flat(trained, base, model, {"rho": 0.05})
        return functools.partial(stepping.step, gradient)

    for line in sys.stdin:
        step, began = stepper(*line.split()), time.perf_counter()
        for _ in range(settings["steps"]):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        print((time.perf_counter() - began) / settings["steps"], flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
