"""The problems of the study, and what is tuned on each."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarks.study.arms import (
    ARMS,
    CFLAT,
    FITTED,
    SGD,
    SHORTER,
    STEADY,
    TUNED,
    TURBO,
    UNTRIGGERED,
)
from benchmarks.study.images import Subset
from benchmarks.study.networks import Perceptron, SmallConvolutions
from benchmarks.study.tuning import Ladder


@dataclasses.dataclass(frozen=True)
class Setting:
    images: Subset
    options: dict[str, Any]
    ladders: Mapping[str, Ladder]
    """The values that tuning may try."""
    arms: tuple[str, ...] = (SGD, CFLAT)
    seeds: int = 5
    tuning_seeds: int = 1


def _ladders(**values: tuple[Any, ...]) -> dict[str, Ladder]:
    """Tuning starts in the middle of each, and for Turbo's β at the paper's value."""
    ladders = {name: Ladder(rungs, rungs[len(rungs) // 2]) for name, rungs in values.items()}
    return ladders | {"beta": Ladder((0.1, 0.2, 0.4, 0.8, 1.6), 0.8)}


_EVERY = tuple(arm for arm in ARMS if arm not in (SHORTER, UNTRIGGERED))
_MAIN = SGD, CFLAT, STEADY, TURBO, TUNED, FITTED
_RADII = 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8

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

# 40% are drawn anew among ten classes, which leaves 36% wrong.
_WRONG = Subset("cifar", 10, train=400, scored=100, size=16, noise=0.36, is_shuffled=False)
_MEMORISING = {
    "backbone": SmallConvolutions(),
    "augment": "flip",
    "batch_size": 16,
    "weight_decay": 5e-4,
}

SETTINGS: dict[str, Setting] = {
    "wrong-labels": Setting(
        _WRONG,
        _MEMORISING | {"method": "finetune", "increment": 10, "epochs": 70},
        _ladders(lr=(0.01,), rho=(0.1,), epochs=(5, 10, 20)),
        arms=(*_MAIN, SHORTER),
        seeds=3,
    ),
    "wrong-labels-tasks": Setting(
        dataclasses.replace(_WRONG, train=150),
        _MEMORISING | {"method": "replay", "increment": 5, "memory": 300, "epochs": 60},
        _ladders(lr=(0.01,), rho=(0.05, 0.1, 0.2, 0.4, 0.8), epochs=(5, 10, 20)),
        arms=(*_MAIN, SHORTER),
        seeds=3,
    ),
    "fashion-noise-long": Setting(
        dataclasses.replace(_FASHION, noise=0.2),
        _REPLAY | {"epochs": 50},
        _ladders(lr=(0.0005, 0.001, 0.002, 0.003, 0.01), rho=_RADII),
        arms=_EVERY,
        tuning_seeds=2,
    ),
    "fashion": Setting(
        _FASHION,
        _REPLAY,
        _ladders(lr=(0.01, 0.03, 0.1)) | {"rho": Ladder(_RADII, 0.02)},
        arms=_EVERY,
        seeds=10,
        tuning_seeds=2,
    ),
    # The first task has 1,500 steps, and the others 1,640. The paper's have 1,565 or more.
    "fashion-long-tasks": Setting(
        dataclasses.replace(_FASHION, train=1200),
        _REPLAY | {"epochs": 20},
        _ladders(lr=(0.001, 0.003, 0.01, 0.03, 0.1), rho=_RADII),
        arms=(SGD, CFLAT, STEADY, TURBO, TUNED, FITTED),
        seeds=10,
        tuning_seeds=2,
    ),
    "fashion-few-exemplars": Setting(
        _FASHION,
        _REPLAY | {"memory": 30},
        _ladders(lr=(0.01, 0.03, 0.1), rho=_RADII),
        tuning_seeds=2,
    ),
    "cifar-memo": Setting(
        Subset("cifar", classes=9, train=100, scored=100, size=16),
        _REPLAY
        | {"method": "memo", "backbone": "resnet8", "augment": "cifar"}
        | {"increment": 3, "memory": 90},
        _ladders(lr=(0.1,), rho=(0.02,)),
        arms=_MAIN,
        seeds=3,
    ),
    "cifar-ease": Setting(
        Subset("cifar", classes=9, train=24, scored=40, size=32),
        {"method": "ease", "backbone": "facebook/dinov2-small", "image_size": 56}
        | {"increment": 3, "epochs": 4, "batch_size": 8},
        _ladders(lr=(0.025,), rho=(0.02,)),
        arms=_MAIN,
        seeds=3,
    ),
    # Only for the caches, with the paper's recipe (Table 4).
    "cifar-vit-b": Setting(
        Subset("cifar", classes=10, train=16, scored=1, size=32),
        {"method": "ease", "backbone": "google/vit-base-patch16-224"}
        | {"increment": 10, "epochs": 5, "batch_size": 16},
        _ladders(lr=(0.0025,), rho=(0.05,)),
        arms=(UNTRIGGERED,),
        seeds=1,
    ),
}
