import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.config.checking import check_options
from cflat_jax.config.choosing import choose, values_of
from cflat_jax.config.defaults import resolve, task_defaults
from cflat_jax.config.presets import built_in_presets
from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.stream import StreamOptions, build_stream
from cflat_jax.experiment import load, run
from cflat_jax.options import flag, pick
from tests.models.checkpoints import save, timm_vit

CIFAR, PHOTOGRAPHS = (100, 500, 32), (200, 30, 375)


def settled(shape, **options):
    classes, per_class, size = shape
    labels = np.repeat(np.arange(classes), per_class)
    split = Split.of(np.broadcast_to(np.uint8(0), (len(labels), size, size, 3)), labels)
    dataset = Dataset(tuple(map(str, range(classes))), split, split)
    values = check_options({"data": "folder"} | options)
    values |= values_of(choose(values))
    values = task_defaults(values, dataset) | values
    stream = build_stream(dataset, pick(StreamOptions, values))
    return resolve(values, dataset, stream)[0].flat()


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
        (CIFAR, {"optimizer": "looksam"}, {"beta": "auto"}),
        (CIFAR, {"optimizer": "turbo"}, {"beta": 0.8, "share": 1}),
        (CIFAR, {"optimizer": "turbo", "trigger": "none"}, {"beta": "auto"}),
        (CIFAR, {"optimizer": "turbo", "trigger": "none", "beta": 0.8}, {"beta": 0.8}),
        (CIFAR, {"optimizer": "gam"}, {"beta": 0.5}),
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


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("means", "adam", 1e-3, 0.01, 5)),
        ({"lr": 0.02}, ("means", "sgd", 0.02, 1, 5)),
        ({"defaults": "published"}, ("random", "sgd", 1e-3, 1, 20)),
        ({"defaults": "published", "method": "slca"}, ("random", "sgd", 0.01, 0.01, 20)),
    ],
)
def test_defaults_for_pretrained_weights(given, expected, tmp_path):
    config = settled(CIFAR, backbone=save(tmp_path, timm_vit()), **given)
    names = ("head_init", "base_optimizer", "lr", "backbone_lr_scale", "epochs")
    assert tuple(config[name] for name in names) == expected
    assert settled(CIFAR, **config) == config


def test_presets_keep_the_published_values():
    assert {preset.options["defaults"] for preset in built_in_presets()} == {"published"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["icarl", "duct"])
def test_gentle_start_is_the_class_means_and_a_worse_end_is_said(method, tmp_path, capsys):
    options = {"backbone": save(tmp_path, timm_vit()), "image_size": 8, "max_classes": 4}
    options |= {"increment": 4, "train_per_class": 20, "test_per_class": 10, "optimizer": "vanilla"}
    floor = run(method="simplecil", **options).last
    still = run(method=method, lr=1e-30, **options)
    assert still.last == still.class_means_last == floor > 100 / 4
    flags = [f"{flag(name)}={value}" for name, value in options.items()]
    flags += [f"--method={method}", "--lr=1e-30", "--head-init=random", f"--out={tmp_path}/out"]
    assert main(["run", *flags]) == 0
    assert f"below the {floor:.2f}" in capsys.readouterr().out


def test_frozen_statistics_stay_as_they_were(tmp_path):
    options = {"backbone": "resnet4", "max_classes": 2, "train_per_class": 8, "epochs": 1}
    run(out=tmp_path, freeze_statistics=True, optimizer="vanilla", **options)
    stats = load(tmp_path).params.network.stats["stem_norm"]
    assert (stats["mean"] == 0).all() and (stats["var"] == 1).all()
