"""The study's subsets of Fashion-MNIST, CIFAR-100 and the digits."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np
from PIL import Image

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.order import class_order

Purpose: TypeAlias = Literal["validation", "test"]
Labelled: TypeAlias = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Subset:
    """The first classes of the usual order, and the first images of each."""

    source: str
    classes: int
    train: int
    """Images of a class."""
    scored: int
    """Test images of a class. As many of its last training images are the validation split."""
    size: int
    noise: float = 0
    """The share of training labels that become another class of the same task."""
    is_shuffled: bool = True
    """Otherwise the classes are the data set's own first."""
    skipped_classes: int = 0

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,)

    def of(
        self, datasets: Mapping[str, Dataset], purpose: Purpose, increment: int
    ) -> tuple[Labelled, Labelled]:
        """Returns the images to train on and to score. Labels count in the order of learning."""
        dataset = datasets[self.source]
        assert dataset.test is not None
        order = class_order(len(dataset.class_names), 1993)[self.skipped_classes :][: self.classes]
        order = order if self.is_shuffled else np.arange(self.classes)
        images, labels = self._take(dataset.train, order, slice(self.train))
        rng = np.random.RandomState(0)
        other = labels - labels % increment
        other += (labels + rng.randint(1, increment, len(labels))) % increment
        labels = np.where(rng.random_sample(len(labels)) < self.noise, other, labels)
        if purpose == "test":
            scored = self._take(dataset.test, order, slice(self.scored))
        else:
            scored = self._take(dataset.train, order, slice(-self.scored, None))
        return (images, labels), scored

    def _take(self, split: Split, order: np.ndarray, part: slice) -> Labelled:
        members = [split.between(label, label + 1)[part] for label in order]
        images = [
            Image.fromarray(split.image(index)).resize((self.size,) * 2, Image.Resampling.BOX)
            for index in np.concatenate(members)
        ]
        return np.array(images), np.repeat(np.arange(len(order)), list(map(len, members)))


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Takes each task from another data set. One that comes up again brings its next classes."""

    sources: tuple[str, ...]
    train: int
    scored: int
    size: int

    def of(
        self, datasets: Mapping[str, Dataset], purpose: Purpose, increment: int
    ) -> tuple[Labelled, Labelled]:
        tasks = []
        for number, source in enumerate(self.sources):
            skipped = increment * self.sources[:number].count(source)
            subset = Subset(
                source, increment, self.train, self.scored, self.size, skipped_classes=skipped
            )
            tasks.append(subset.of(datasets, purpose, increment))
        train, scored = zip(*tasks, strict=True)
        return _joined(train, increment), _joined(scored, increment)


def _joined(tasks: tuple[Labelled, ...], increment: int) -> Labelled:
    images = np.concatenate([images for images, _ in tasks])
    labels = [labels + increment * number for number, (_, labels) in enumerate(tasks)]
    return images, np.concatenate(labels)
