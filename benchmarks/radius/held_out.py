"""The problems that were first run after the rule and its constants had been fixed."""

import dataclasses
import pydoc_data.topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes, make_friedman1

from benchmarks.radius import problem
from benchmarks.radius.problem import Perceptron, Problem, Splits
from benchmarks.study.images import Subset
from cflat_jax.backends import Devices, choose_backend
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.models.backbones import BackboneOptions, BackboneSource, open_backbone
from cflat_jax.progress import Progress

_CONTEXT = 8


def _ten_classes(data: str, train: int, scored: int, size: int) -> Splits:
    dataset = load_dataset(SourceOptions(data=data), Progress())
    subset = Subset("data", 10, train, scored, size, is_shuffled=False)
    trained, validation = subset.of(dataset, "validation", increment=10)
    splits = trained, validation, subset.of(dataset, "test", increment=10)[1]
    return Splits(*((np.float32(images / 255 - 0.45) * 4, labels) for images, labels in splits))


def _fashion(data: str, train: int) -> Splits:
    splits = _ten_classes(data, train, scored=1000, size=14)
    return Splits(*((images[..., 0], labels) for images, labels in splits))


def rare_clothes(data: str, label: int) -> Problem:
    """The class is about 3% of the training rows."""
    splits = problem.one_against_the_rest(_fashion(data, 500), label, kept=0.3)
    return problem.rare_class(Perceptron((128, 2)), splits)


def wrong_clothes(data: str) -> Problem:
    splits = problem.with_wrong_labels(_fashion(data, 200), 0.2)
    return problem.classification(Perceptron((256, 128, 10)), splits)


def diabetes() -> Problem:
    inputs, targets = load_diabetes(return_X_y=True)
    columns = (np.float32((x - x.mean(0)) / x.std(0)) for x in (inputs, targets[:, None]))
    return problem.regression(Perceptron((64, 64, 1)), Splits.of(tuple(columns), 240, 100))


def friedman() -> Problem:
    """Its targets are left as they are, with a mean of 14 and a deviation of 5."""
    inputs, targets = make_friedman1(5000, noise=1, random_state=0)
    data = Splits.of((np.float32(inputs - 0.5) * 3.5, np.float32(targets[:, None])), 1000, 2000)
    return problem.regression(Perceptron((64, 64, 1)), data)


class _NextCharacter(nn.Module):
    @nn.compact
    def __call__(self, characters: jax.Array) -> jax.Array:
        return Perceptron((128, 128))(nn.Embed(128, 16)(characters))


def characters() -> Problem:
    """Predicts Python's own help texts. Training sees no row twice."""
    text = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    codes = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(codes, _CONTEXT + 1)
    parts = np.split(windows, [-40_000, -20_000])
    data = Splits(*((part[:, :-1], part[:, -1]) for part in parts))
    made = problem.classification(_NextCharacter(), data, rate=3e-3)
    return dataclasses.replace(made, score=made.loss)


@dataclasses.dataclass(frozen=True)
class _Classifier:
    """A ResNet under a new head. Unless it is pretrained, BatchNorm goes by the rows at hand."""

    source: BackboneSource
    statistics: Any
    part: str

    @classmethod
    def of(cls, name: str, size: int, part: str = "all") -> "_Classifier":
        shape = size, size, 3
        backend = choose_backend(Devices.all(), "float32", False)
        source = open_backbone(name).sized(BackboneOptions(backbone=name), shape, backend)
        return cls(source, source.first_variables(jax.random.key(0), shape)["batch_stats"], part)

    def init(self, key: jax.Array, images: np.ndarray) -> Any:
        network: Any = self.source.module
        backbone = self.source.first_variables(key, images.shape[1:])["params"]
        if self.part == "trunk":
            backbone = {name: x for name, x in backbone.items() if not network.in_branch(name)}
        return backbone, jnp.zeros((network.widths[-1 if self.part == "all" else -2], 10))

    def apply(self, params: Any, images: jax.Array) -> jax.Array:
        backbone, head = params
        variables = {"params": backbone, "batch_stats": self.statistics}
        options: Any = {"train": self.source.pretrained is None, "part": self.part}
        features, _ = self.source.module.apply(variables, images, mutable="batch_stats", **options)
        return features.reshape(len(images), -1, len(head)).mean(1) @ head


def small_resnet(data: str) -> Problem:
    splits = _ten_classes(data, train=400, scored=100, size=12)
    return problem.classification(_Classifier.of("resnet8", 12), splits, steps=1500, rate=3e-3)


def pretrained_resnet(data: str) -> Problem:
    """Only the first three stages, since the last has most of the weights and one pixel."""
    model = _Classifier.of("timm/resnet18.a1_in1k", 32, "trunk")
    splits = _ten_classes(data, train=50, scored=100, size=32)
    return problem.classification(model, splits, steps=400, batch_size=16, rate=1e-4)
