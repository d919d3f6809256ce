import numpy as np
import pytest

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.experiment.config import check_options
from cflat_jax.experiment.defaults import first_stream, resolve

CIFAR, PHOTOGRAPHS = (100, 500, 32), (200, 30, 375)


def settled(shape, **options):
    classes, per_class, size = shape
    labels = np.repeat(np.arange(classes), per_class)
    split = Split.of(np.broadcast_to(np.uint8(0), (len(labels), size, size, 3)), labels)
    dataset = Dataset(tuple(map(str, range(classes))), split, split)
    values = check_options({"data": "folder"} | options)
    return resolve(values, dataset, first_stream(values, dataset))[0].flat()


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        (
            CIFAR,
            {},
            {"increment": 10, "backbone": "resnet32", "batch_size": 128, "lr": 0.1, "memory": 2000},
        ),
        (CIFAR, {"backbone": "resnet18"}, {"stem": "cifar", "image_size": 32, "augment": "cifar"}),
        (CIFAR, {"max_classes": 20}, {"increment": 2, "batch_size": 32, "memory": 400}),
        (CIFAR, {"max_classes": 5}, {"increment": 3}),
        (CIFAR, {"max_classes": 7}, {"increment": 4}),
        (CIFAR, {"max_classes": 3}, {"increment": 3}),
        (CIFAR, {"max_classes": 10, "base_classes": 5}, {"increment": 3}),
        (CIFAR, {"base_optimizer": "adam"}, {"lr": 0.001}),
        (CIFAR, {"epochs": "6", "weight_decay": 0}, {"first_epochs": 6, "first_weight_decay": 0}),
        (CIFAR, {"milestones": "3, 5"}, {"schedule": "step", "first_milestones": [3, 5]}),
        (CIFAR, {"optimizer": "looksam"}, {"beta": 0.7}),
        (CIFAR, {"optimizer": "ae-sam"}, {"trigger": 0}),
        (CIFAR, {"trigger": "none"}, {"trigger": None}),
        (CIFAR, {"trigger": None}, {"trigger": None}),
        (
            PHOTOGRAPHS,
            {},
            {
                "image_size": 224,
                "stem": "imagenet",
                "augment": "resized-crop",
                "memory_per_class": 20,
            },
        ),
        (PHOTOGRAPHS, {"backbone": "resnet8"}, {"image_size": 32, "stem": "cifar"}),
    ],
)
def test_defaults_follow_the_data_and_other_options(shape, given, expected):
    config = settled(shape, **given)
    assert {name: config[name] for name in expected} == expected
    assert settled(shape, **config) == config


def test_only_options_with_an_effect_are_recorded():
    config = settled(CIFAR, method="finetune", optimizer="sam", beta=0.1, memory=500)
    assert "rho" in config and not config.keys() & {"beta", "memory"}
