"""The problems of the study, and the optimizers that are compared on each."""

import dataclasses
import json
import zlib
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


VANILLA, CONTROL = "SGD", "SGD, 4× the epochs"
ARMS: dict[str, dict[str, Any]] = {
    "C-Flat": {"optimizer": "cflat"},
    "Turbo": {},
    "auto": {"beta": "auto"},
    "auto, no trigger": {"beta": "auto", "trigger": None},
    "Turbo, no trigger": {"trigger": None},
    "Turbo, no scheduler": {"k_growth": 0},
    "Turbo, neither": {"trigger": None, "k_growth": 0},
    "Turbo, no reuse": {"k": 1, "k_growth": 0},
    "SAM": {"optimizer": "sam"},
    "LookSAM": {"optimizer": "looksam"},
    "AE-SAM": {"optimizer": "ae-sam"},
    "SS-SAM": {"optimizer": "ss-sam"},
}
"""The optimizer is Turbo unless another is named."""
MAIN = VANILLA, *list(ARMS)[:4]


@dataclasses.dataclass(frozen=True)
class Setting:
    images: Subset
    options: dict[str, Any]
    rates: tuple[float, ...]
    radii: tuple[float, ...]
    arms: tuple[str, ...] = MAIN
    seeds: int = 5
    tuning_seeds: int = 2
    shares_rate: bool = True
    """Whether all take vanilla's best rate. Otherwise each tries every rate with every radius."""
    is_timed: bool = False
    """Then its runs go one at a time."""

    @property
    def checksum(self) -> int:
        """Of what decides a run's result. It stays the same from one Flax release to the next."""
        parts = dataclasses.astuple(self.images), self.options
        text = json.dumps(parts, sort_keys=True, default=lambda perceptron: perceptron.width)
        return zlib.crc32(text.encode())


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


def _fashion(images: Subset, rates: tuple[float, ...], **changes: Any) -> Setting:
    return Setting(images, _REPLAY | changes, rates, (0.02, 0.1, 0.3), MAIN[:2], shares_rate=False)


_HIGH, _LOW = (0.01, 0.03, 0.1), (0.0005, 0.001, 0.002, 0.003, 0.01)

SETTINGS: dict[str, Setting] = {
    "fashion": dataclasses.replace(
        _fashion(_FASHION, _HIGH), arms=(VANILLA, CONTROL, *ARMS), seeds=20, shares_rate=True
    ),
    "fashion-wide": _fashion(_FASHION, _HIGH, backbone=Perceptron(512)),
    "fashion-few-exemplars": _fashion(_FASHION, _HIGH, memory=30),
    "fashion-long": _fashion(_FASHION, (0.003, 0.01, 0.03), epochs=50),
    "fashion-noise": _fashion(_NOISY, (0.003, 0.01, 0.03)),
    "fashion-noise-long": dataclasses.replace(
        _fashion(_NOISY, _LOW, epochs=50), arms=MAIN, seeds=10
    ),
    "cifar-scratch": Setting(
        _CIFAR, _SCRATCH | {"epochs": 50}, rates=(0.03, 0.1), radii=(0.02, 0.1, 0.3), tuning_seeds=1
    ),
    "cifar-scratch-noise": Setting(
        dataclasses.replace(_CIFAR, noise=0.2),
        _SCRATCH | {"epochs": 50},
        rates=(0.01, 0.03, 0.1),
        radii=(0.02, 0.1, 0.3),
        tuning_seeds=1,
    ),
    "cifar-ease": Setting(
        Subset("cifar", classes=9, train=24, scored=40, size=32),
        {"method": "ease", "backbone": "facebook/dinov2-small", "image_size": 56}
        | {"increment": 3, "epochs": 4, "batch_size": 8},
        rates=(0.005, 0.025),
        radii=(0.02, 0.1),
        arms=(*MAIN, "Turbo, no scheduler"),
        tuning_seeds=1,
        is_timed=True,
    ),
    "cifar-memo": Setting(
        _CIFAR,
        _SCRATCH | {"method": "memo", "epochs": 10},
        rates=(0.03, 0.1),
        radii=(0.02, 0.1),
        arms=(*MAIN, "Turbo, no scheduler"),
        tuning_seeds=1,
        is_timed=True,
    ),
    # Only for the caches, with the paper's recipe (Table 4).
    "cifar-vit-b": Setting(
        Subset("cifar", classes=10, train=16, scored=1, size=32),
        {"method": "ease", "backbone": "google/vit-base-patch16-224"}
        | {"increment": 10, "epochs": 5, "batch_size": 16},
        rates=(0.0025,),
        radii=(0.05,),
        arms=("auto, no trigger",),
        seeds=1,
        is_timed=True,
    ),
}
