"""Draws a few classes and images from a data set, as someone's own folder might have them."""

from pathlib import Path

import numpy as np
from PIL import Image

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.progress import Progress


def opened(data: str) -> Dataset:
    return load_dataset(SourceOptions(data=data), Progress(False))


def drawn_classes(dataset: Dataset, count: int, seed: int, least_images: int) -> np.ndarray:
    large_enough = np.flatnonzero(np.bincount(dataset.train.labels) >= least_images)
    return np.random.default_rng(seed).permutation(large_enough)[:count]


def write(split: Split | None, labels: np.ndarray, per_class: int, folder: Path) -> None:
    """Writes images of these classes, drawn at random, as folder/<label>/<number>.png."""
    assert split is not None
    for label in labels:
        members = np.random.default_rng(label).permutation(split.between(label, label + 1))
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        for number, index in enumerate(members[:per_class]):
            Image.fromarray(split.image(index)).save(folder / f"{label}/{number:03}.png")
