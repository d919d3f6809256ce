"""The problems of the study, and the optimizers that are compared on each."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax

from benchmarks.study.images import Subset


class Perceptron(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images[..., 0].reshape(len(images), -1)  # They are grey.
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return x


class SmallConvolutions(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width, stride in ((24, 1), (48, 2), (64, 2)):
            x = nn.relu(nn.GroupNorm(8)(nn.Conv(width, (3, 3), stride, 1, use_bias=False)(x)))
        return x.reshape(len(x), 2, 2, 2, 2, -1).mean((2, 4)).reshape(len(x), -1)


VANILLA, SHORTER, MATCHED = "SGD", "SGD, fewer epochs", "SGD, Turbo's step length"
CFLAT, TURBO, STEADY = "C-Flat", "Turbo", "steady"
STEERED = "SAM on a quarter, ρ auto"
ARMS = {
    VANILLA: "vanilla",
    SHORTER: "vanilla",
    MATCHED: "vanilla",
    CFLAT: "cflat",
    STEERED: "sam:share=0.25:rho=auto",
    STEADY: "steady",
    TURBO: "turbo",
    "Turbo, auto": "turbo:beta=auto",
    "Turbo, auto, no trigger": "turbo:beta=auto:trigger=none",
    "SAM": "sam",
    "LookSAM": "looksam:beta=0.7",
    "AE-SAM": "ae-sam",
    "SS-SAM": "ss-sam",
    "GSAM": "gsam",
    "MSAM": "msam",
    "GAM": "gam",
    "C-Flat++": "cflat-pp",
}
_EVERY = tuple(arm for arm in ARMS if arm not in (SHORTER, MATCHED, "Turbo, auto, no trigger"))


@dataclasses.dataclass(frozen=True)
class Setting:
    images: Subset
    options: dict[str, Any]
    rates: tuple[float, ...]
    radii: tuple[float, ...]
    arms: tuple[str, ...] = (VANILLA, CFLAT, STEERED)
    seeds: int = 5
    tuning_seeds: int = 1
    shares_rate: bool = True
    """Whether C-Flat takes SGD's best rate. Otherwise it tries every rate with every radius."""
    fewer_epochs: tuple[int, ...] = ()


_FASHION = Subset("fashion", classes=10, train=200, scored=500, size=14)
_REPLAY = {
    "method": "replay",
    "backbone": Perceptron(128),
    "increment": 2,
    "memory": 200,
    "epochs": 10,
    "batch_size": 32,
    "augment": "none",
}
_NOISY = dataclasses.replace(_FASHION, noise=0.2)
_CIFAR = Subset("cifar", classes=9, train=100, scored=100, size=16)
_SCRATCH = _REPLAY | {"backbone": "resnet8", "augment": "cifar", "increment": 3, "memory": 90}


_RADII = 0.02, 0.1, 0.3
# 40% are drawn anew among ten classes, which leaves 36% wrong.
_WRONG = Subset("cifar", 10, train=400, scored=100, size=16, noise=0.36, is_shuffled=False)
_MEMORISING = {"backbone": SmallConvolutions(), "augment": "flip", "batch_size": 16}
_MEMORISING |= {"weight_decay": 5e-4}


def _fashion(images: Subset, rates: tuple[float, ...], seeds: int = 5, **changes: Any) -> Setting:
    options = _REPLAY | changes
    return Setting(images, options, rates, _RADII, seeds=seeds, tuning_seeds=2, shares_rate=False)


_HIGH, _LOW = (0.01, 0.03, 0.1), (0.003, 0.01, 0.03)

SETTINGS: dict[str, Setting] = {
    "wrong-labels": Setting(
        _WRONG,
        _MEMORISING | {"method": "finetune", "increment": 10, "epochs": 70},
        rates=(0.01,),
        radii=(0.1,),
        arms=(VANILLA, SHORTER, CFLAT, STEERED, STEADY, TURBO, "Turbo, auto"),
        seeds=3,
        fewer_epochs=(5, 10, 20),
    ),
    "wrong-labels-tasks": Setting(
        dataclasses.replace(_WRONG, train=150),
        _MEMORISING | {"method": "replay", "increment": 5, "memory": 300, "epochs": 60},
        rates=(0.01,),
        radii=(0.1, 0.2, 0.3),
        arms=(*_EVERY, SHORTER),
        seeds=3,
        fewer_epochs=(5, 10, 20),
    ),
    "fashion": Setting(_FASHION, _REPLAY, _HIGH, _RADII, (*_EVERY, MATCHED), 10, tuning_seeds=2),
    "cifar-memo": Setting(
        _CIFAR, _SCRATCH | {"method": "memo", "epochs": 10}, (0.1,), (0.02,), _EVERY, 3
    ),
    "cifar-ease": Setting(
        Subset("cifar", classes=9, train=24, scored=40, size=32),
        {"method": "ease", "backbone": "facebook/dinov2-small", "image_size": 56}
        | {"increment": 3, "epochs": 4, "batch_size": 8},
        rates=(0.025,),
        radii=(0.02,),
        arms=(*_EVERY, MATCHED),
        seeds=3,
    ),
    "fashion-wide": _fashion(_FASHION, _HIGH, backbone=Perceptron(512)),
    "fashion-few-exemplars": _fashion(_FASHION, _HIGH, memory=30),
    "fashion-long": _fashion(_FASHION, _LOW, epochs=50),
    "fashion-noise": _fashion(_NOISY, _LOW),
    "fashion-noise-long": _fashion(_NOISY, (0.0005, 0.001, 0.002, 0.003, 0.01), 10, epochs=50),
    "cifar-scratch": Setting(_CIFAR, _SCRATCH | {"epochs": 50}, (0.03, 0.1), _RADII),
    "cifar-scratch-noise": Setting(
        dataclasses.replace(_CIFAR, noise=0.2), _SCRATCH | {"epochs": 50}, _HIGH, _RADII
    ),
    "cifar-resnet18": Setting(
        Subset("cifar", classes=40, train=50, scored=50, size=32),
        {"method": "finetune", "backbone": "timm/resnet18.a1_in1k", "image_size": 64}
        | {"setting": "til", "increment": 5, "freeze_statistics": True}
        | {"epochs": 2, "batch_size": 10, "momentum": 0},
        rates=(0.02,),
        radii=(0.005,),
        arms=(VANILLA, STEERED),
        seeds=3,
    ),
    # Only for the caches, with the paper's recipe (Table 4).
    "cifar-vit-b": Setting(
        Subset("cifar", classes=10, train=16, scored=1, size=32),
        {"method": "ease", "backbone": "google/vit-base-patch16-224"}
        | {"increment": 10, "epochs": 5, "batch_size": 16},
        rates=(0.0025,),
        radii=(0.05,),
        arms=("Turbo, auto, no trigger",),
        seeds=1,
    ),
}
