"""Turns the `data` option into a data set."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic

from cflat_jax.data.dataset import Dataset
from cflat_jax.data.images.pixels import PixelRange
from cflat_jax.data.reading import without_unreadable
from cflat_jax.data.sources import cifar
from cflat_jax.data.sources.digits import load_digits
from cflat_jax.data.sources.idx import load_idx
from cflat_jax.data.sources.layout import Layout, load_layout
from cflat_jax.data.sources.lists import load_cub, load_domain_lists
from cflat_jax.data.sources.npz import load_arrays, load_npz
from cflat_jax.data.sources.tfds import load_tfds
from cflat_jax.data.sources.tree import Tree, unwrapped
from cflat_jax.errors import ExperimentError
from cflat_jax.options import Index, NonNegative, Options, PathOrName, Trait, or_object
from cflat_jax.paths import cache_folder, readable, user_path
from cflat_jax.progress import Progress
from cflat_jax.wording import did_you_mean

DIGITS = "digits"
_TFDS = "tfds:"


def _is_arrays(value: object) -> bool:
    return isinstance(value, Mapping | tuple | list)


class SourceOptions(Options):
    data: Annotated[PathOrName, or_object(_is_arrays), Trait.FREE, Trait.OF_THE_DATA] = DIGITS
    """The data to learn. It can be a folder of images or idx files, an .npz file, cifar10, cifar100
    or their files, or tfds:NAME. digits is a small data set that is always at hand."""
    data_dir: Annotated[PathOrName | None, Trait.FREE, Trait.OF_THE_DATA] = None
    """Where cifar10, cifar100 and tfds:NAME are kept. Default: ~/.cache/cflat_jax, or TFDS's own
    folder."""
    layout: Annotated[Layout | None, Trait.OF_THE_DATA] = None
    """Says whether the names a in DIR/<a>/<b>/<image> are classes or domains. It is needed only if
    the same names b occur under several a."""
    exact_names: bool = False
    """Keep classes apart whose names differ only in letter case, in spaces at their ends, or in how
    accents are encoded."""
    pixel_range: PixelRange | None = None
    """The stored values of black and white as LOW,HIGH, such as 0,4095 for 12 bits. Default: from 0
    to 1, 255 or 65535, if the data leaves no doubt."""
    test_fraction: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.2
    """For data without a test split, the share of each class that is held out for testing. Default:
    0.2, but 0 for probe, which cross-validates."""
    split_seed: Index = 0
    """The seed that chooses those held-out images."""
    skip_unreadable: Annotated[bool, Trait.FREE] = False
    """Leave out the image files that cannot be read, and name them in a note."""
    image_cache: Annotated[NonNegative, Trait.FREE] = 64
    """A split whose decoded images fit in this many MiB stays in memory; a larger one is read
    anew in every epoch."""

    @property
    def cache_bytes(self) -> float:
        return self.image_cache * 2**20

    def place(self) -> dict[str, Any]:
        """Returns enough to open the data again from another working directory."""
        where = self.model_dump(mode="json", include={"data", "data_dir", "layout"})
        for name in ("data", "data_dir"):
            if where[name] not in (None, DIGITS) and user_path(where[name]).exists():
                where[name] = readable(str(user_path(where[name]).absolute()))
        return where


def load_dataset(options: SourceOptions, progress: Progress, by_domain: bool = False) -> Dataset:
    """The result has a test split. `by_domain` says that tasks are to be domains."""
    return with_test_split(open_dataset(options, progress, by_domain), options)


def with_test_split(dataset: Dataset, options: SourceOptions) -> Dataset:
    if dataset.test is not None:
        return dataset
    if options.test_fraction:
        note = (
            f"the data has no labelled test split, so {options.test_fraction:.0%} of each class is "
            f"held out, chosen with --split-seed {options.split_seed}"
        )
        dataset = dataclasses.replace(dataset, notes=(*dataset.notes, note))
    return dataset.held_out(options.test_fraction, options.split_seed)


def open_dataset(options: SourceOptions, progress: Progress, by_domain: bool = False) -> Dataset:
    """Opens the data as it is, with or without a test split."""
    dataset = _opened(options, progress, by_domain)
    if options.skip_unreadable:
        dataset = without_unreadable(dataset, progress)
    return dataset if options.exact_names else dataset.with_plain_names()


def is_named_data(data: str) -> bool:
    """Says whether that is the name of public data, rather than a path."""
    return data == DIGITS or data in cifar.RELEASES or data.startswith(_TFDS)


def _published(dataset: Dataset) -> Dataset:
    return dataclasses.replace(dataset, is_published=True)


def _open_folder(root: Path, layout: Layout | None, by_domain: bool) -> Dataset:
    for folder in unwrapped(root):
        for reader in (cifar.find_cifar, load_idx, load_cub, load_domain_lists):
            if dataset := reader(folder):
                return _published(dataset)
    return load_layout(Tree.of(root), layout, by_domain)


def _opened(options: SourceOptions, progress: Progress, by_domain: bool) -> Dataset:
    data = options.data
    if not isinstance(data, str):
        return load_arrays(data)
    path = user_path(data)
    folder = user_path(options.data_dir) if options.data_dir else None
    if data == DIGITS:
        return _published(load_digits())
    if data.startswith(_TFDS):
        return _published(load_tfds(data.removeprefix(_TFDS), folder, progress))
    if data in cifar.RELEASES and (folder or not path.is_dir()):
        return _published(cifar.fetch_cifar(data, folder or cache_folder(), progress))
    if data and path.is_dir():
        return _open_folder(path, options.layout, by_domain)
    if path.is_file() and data.lower().endswith(".npz"):
        return load_npz(path)
    if path.is_file() and data.lower().endswith((".tar.gz", ".tgz", ".tar")):
        return _published(cifar.load_cifar(path))
    names = (DIGITS, *cifar.RELEASES)
    raise ExperimentError(
        f"--data {data!r} {'is of no kind that we read' if path.is_file() else 'does not exist'}."
        f"{did_you_mean(data, names)} Give a folder with a subfolder for each class, "
        f"an .npz file, tfds:NAME, or one of {', '.join(names)}."
    )
