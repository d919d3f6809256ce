"""Small, easy image folders."""

import numpy as np
from PIL import Image

from cflat_jax.data.reading import read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.progress import Progress


def write_folder(root, classes=4, train=12, test=4, size=8, patterned=False):
    """Each class is one colour, or one pattern of colours, under noise."""
    rng = np.random.default_rng(0)
    levels = np.array([30, 128, 225])
    colours = rng.permutation([levels[list(index)] for index in np.ndindex(3, 3, 3)])
    if patterned:  # Far apart even in a random network's features, which plain colours are not.
        colours = rng.choice(levels[::2], (classes, size, size, 3))
    for split, count in (("train", train), ("test", test)):
        for label in range(classes):
            folder = root / split / f"class{label:02}"
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = colours[label] + rng.integers(-20, 21, (size, size, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index:03}.png")
    return root


def load(data, by_domain=False, **options):
    return load_dataset(SourceOptions(data=data, **options), Progress(False), by_domain)


def read(*splits, pixel_range=None, cache_bytes=0):
    return read_through(splits, cache_bytes, Progress(False), pixel_range)


def content(dataset, pixel_range=None):
    """Labels and pixels, in a form that can be compared."""
    return [
        [(int(label), split.image(index).tolist()) for index, label in enumerate(split.labels)]
        for split in read(dataset.train, dataset.test, pixel_range=pixel_range).splits
    ]
