"""learned.zip: what a finished run keeps of its images, so that it can learn more without them."""

import dataclasses
import io
import zipfile
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from cflat_jax.data.dataset import Split
from cflat_jax.data.images.files import decode
from cflat_jax.data.reading import each_image
from cflat_jax.data.stream import TaskStream
from cflat_jax.errors import reading_file
from cflat_jax.storage import files
from cflat_jax.storage.records import Saved

FILE_NAME = "learned.zip"
_REMEDY = "Restore a copy."
_KEPT_SIDES = 2
"""An exemplar's shorter side is kept at up to this many times the network's, for random crops."""


class _Index(Saved):
    file_name = "index.json"

    exemplars: list[int]
    """The label of each picture, 0.png and on."""
    trained: list[list[int]]
    """For each label, the CRC-32 of each training image's pixels."""
    tested: list[list[int]]


class _Pictures:
    def __init__(self, file: Path, archive: zipfile.ZipFile) -> None:
        self.file = file
        self.archive = archive

    def __getitem__(self, index: int) -> np.ndarray:
        with reading_file(self.file, _REMEDY):
            content = self.archive.read(f"{index}.png")
        return decode(io.BytesIO(content), f"picture {index} of {self.file}")


def _by_label(split: Split, num_labels: int, before: list[list[int]]) -> list[list[int]]:
    """Returns each label's fingerprints: those from `before`, and then the split's."""
    assert split.fingerprints is not None
    lists = [list(of_label) for of_label in before]
    lists += [[] for _ in range(num_labels - len(lists))]
    for label, fingerprint in zip(split.labels, split.fingerprints, strict=True):
        lists[label].append(int(fingerprint))
    return lists


@dataclasses.dataclass(frozen=True)
class Learned:
    exemplars: Split
    trained: list[list[int]]
    """For each label, the fingerprints of its training images."""
    tested: list[list[int]]

    @classmethod
    def nothing(cls) -> Self:
        return cls(Split.empty(), [], [])

    def after(self, stream: TaskStream, kept: np.ndarray) -> Self:
        """Adds a stream that has been read, and takes its training images `kept` as exemplars."""
        train = stream.train
        num_labels = len(stream.classes)
        # The training split begins with the exemplars so far, which are counted already.
        rows = np.arange(len(self.exemplars), len(train))
        trained = _by_label(train.subset(rows, train.labels[rows]), num_labels, self.trained)
        tested = _by_label(stream.test, num_labels, self.tested)
        distinct = [sorted(set(of_label)) for of_label in tested]
        return type(self)(train.subset(kept, train.labels[kept]), trained, distinct)

    @classmethod
    def load(cls, out: Path) -> Self:
        file = out / FILE_NAME
        with reading_file(file, _REMEDY):
            archive = zipfile.ZipFile(file)
            content = archive.read(_Index.file_name)
        index = _Index.parse(content, file)
        exemplars = Split.of(_Pictures(file, archive), np.array(index.exemplars))
        return cls(exemplars, index.trained, index.tested)

    def save(self, out: Path, image_size: int) -> None:
        def png(index: int) -> bytes:
            image = Image.fromarray(self.exemplars.image(index))
            factor = _KEPT_SIDES * image_size / min(image.size)
            if factor < 1:
                width, height = (round(factor * side) for side in image.size)
                image = image.resize((width, height), Image.Resampling.LANCZOS)
            encoded = io.BytesIO()
            image.save(encoded, "PNG", compress_level=3)
            return encoded.getvalue()

        labels = self.exemplars.labels.tolist()
        index = _Index(exemplars=labels, trained=self.trained, tested=self.tested)
        with (
            files.replacing(out / FILE_NAME) as file,
            zipfile.ZipFile(file, "w") as zipped,
        ):
            zipped.writestr(_Index.file_name, index.model_dump_json(), zipfile.ZIP_DEFLATED)
            for number, picture in enumerate(each_image(png, len(labels))):
                zipped.writestr(f"{number}.png", picture)
