"""The problems of the study, and what is tuned on each."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from benchmarks.study.arms import (
    ARMS,
    AVERAGED,
    CFLAT,
    EIGHTH,
    FITTED,
    MSAM,
    QUARTER,
    SGD,
    SHORTER,
    STEADY,
    STEERED,
    TUNED,
    TURBO,
    UNTRIGGERED,
)
from benchmarks.study.averaging import Averaging
from benchmarks.study.images import Mixture, Subset
from benchmarks.study.networks import NormalisedPerceptron, Perceptron, SmallConvolutions
from benchmarks.study.tuning import Ladder


@dataclasses.dataclass(frozen=True)
class Setting:
    images: Subset | Mixture
    options: dict[str, Any]
    ladders: Mapping[str, Ladder]
    """The values that tuning may try."""
    arms: tuple[str, ...] = (SGD, CFLAT, STEERED)
    seeds: int = 5
    tuning_seeds: int = 1
    tuned_by_sgd: tuple[str, ...] = ("lr",)
    tuned_by_all: tuple[str, ...] = ()
    """Those of SGD's options that every other arm tunes again, starting from SGD's choice."""
    metric: Literal["avg", "last"] = "avg"
    step_times: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """An arm's time for a step ÷ SGD's, from `--step-times`. Its epochs are divided by this."""


def _ladders(**values: tuple[Any, ...]) -> dict[str, Ladder]:
    """Tuning starts in the middle of each, and for Turbo's β at the paper's value."""
    ladders = {name: Ladder(rungs, rungs[len(rungs) // 2]) for name, rungs in values.items()}
    return ladders | {"beta": Ladder((0.1, 0.2, 0.4, 0.8, 1.6), 0.8)}


_EVERY = tuple(arm for arm in ARMS if arm not in (SHORTER, AVERAGED, EIGHTH, UNTRIGGERED))
_MAIN = SGD, CFLAT, STEERED, STEADY, TURBO, TUNED, FITTED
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

_PRETRAINED_RESNET = {
    "backbone": "timm/resnet18.a1_in1k",
    "setting": "til",
    "increment": 5,
    "freeze_statistics": True,
    "momentum": 0,
}

SAME_EPOCHS: dict[str, Setting] = {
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
        arms=(*_MAIN, SHORTER, QUARTER),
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
    "cifar-resnet18": Setting(
        Subset("cifar", classes=40, train=50, scored=50, size=32),
        _PRETRAINED_RESNET
        | {"method": "finetune", "image_size": 64, "epochs": 2, "batch_size": 10},
        _ladders(lr=(0.02,)),
        arms=(SGD, STEERED),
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
"""Here every optimizer takes the same steps, so those with more gradients take longer."""


def _long_training(
    backbone: Any, images: int, epochs: int, step_times: dict[str, float]
) -> Setting:
    ladders = _ladders(
        lr=(0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32),
        weight_decay=(0.0001, 0.0004, 0.0016, 0.0064, 0.0256),
        rho=_RADII,
        averaged_steps=(100, 400, 1600),
        schedule=("constant", "cosine"),
    )
    return Setting(
        Subset("cifar", classes=20, train=images, scored=100, size=16),
        {"method": Averaging, "backbone": backbone, "increment": 20}
        | {"augment": "cifar", "batch_size": 64},
        ladders | {"epochs": Ladder((epochs // 4, epochs // 2, epochs), epochs)},
        arms=(SGD, AVERAGED, STEERED, EIGHTH, MSAM),
        tuned_by_sgd=("lr", "weight_decay", "epochs"),
        tuned_by_all=("lr",),
        metric="last",
        step_times=step_times,
    )


def _three_times_as_long(setting: Setting, **starts: float) -> Setting:
    """Tuning starts from what the shorter setting chose."""
    ladders = dict(setting.ladders)
    for name, start in starts.items():
        ladders[name] = ladders[name]._replace(start=start)
    epochs = 3 * ladders["epochs"].start
    ladders["epochs"] = Ladder((epochs // 2, epochs), epochs)
    return dataclasses.replace(setting, ladders=ladders, arms=(SGD, STEERED))


_LONG_CONVOLUTIONS = _long_training(
    SmallConvolutions((32, 64, 128), (2, 2, 1)), 100, 160, {STEERED: 1.33, EIGHTH: 1.25, MSAM: 1.45}
)

SAME_TIME: dict[str, Setting] = {
    "long-perceptron": _long_training(
        NormalisedPerceptron(), 200, 100, {STEERED: 2.29, EIGHTH: 1.93, MSAM: 1.8}
    ),
    "long-convolutions": _LONG_CONVOLUTIONS,
    "longer-convolutions": _three_times_as_long(_LONG_CONVOLUTIONS, lr=0.04, weight_decay=0.0004),
    "three-data-sets": Setting(
        Mixture(("cifar", "fashion", "digits", "cifar", "fashion"), train=32, scored=60, size=32),
        _PRETRAINED_RESNET
        | {"method": Averaging, "image_size": 32, "batch_size": 16, "augment": "none"},
        _ladders(
            lr=(0.0025, 0.005, 0.01, 0.02, 0.04, 0.08),
            rho=(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1),
            averaged_steps=(5, 20, 80),
        )
        | {"epochs": Ladder((3, 6), 6)},
        arms=(SGD, AVERAGED, STEERED, QUARTER),
        tuned_by_sgd=("lr", "epochs"),
        tuned_by_all=("lr", "epochs"),
        metric="last",
        step_times={STEERED: 2.75, QUARTER: 2.49},
    ),
}
"""Here the labels are clean, and SGD may train for as long as any other optimizer."""

SETTINGS = SAME_EPOCHS | SAME_TIME
