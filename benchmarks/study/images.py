"""The study's subsets of Fashion-MNIST and CIFAR-100."""

import dataclasses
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

    def of(self, dataset: Dataset, purpose: Purpose, increment: int) -> tuple[Labelled, Labelled]:
        """Returns the images to train on and to score. Labels count in the order of learning."""
        assert dataset.test is not None
        order = class_order(len(dataset.class_names), 1993)[: self.classes]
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
