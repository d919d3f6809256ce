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
    format_version: int = 2

    exemplars: list[int]
    """The label of each picture, 0.png and on; or of each vector, 0.npy and on."""
    are_vectors: bool = False
    trained: list[list[int]]
    """For each label, the fingerprint of each training image. Format 1 has only its CRC-32."""
    tested: list[list[int]]


def as_kept(example: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an exemplar as a run stores it, if its network takes inputs of that shape."""
    factor = _KEPT_SIDES * shape[0] / min(example.shape[:2])
    if example.ndim == 1 or factor >= 1:
        return example
    height, width = (round(factor * side) for side in example.shape[:2])
    return np.asarray(Image.fromarray(example).resize((width, height), Image.Resampling.LANCZOS))


@dataclasses.dataclass(frozen=True)
class _Exemplars:
    file: Path
    archive: zipfile.ZipFile
    are_vectors: bool

    def __getitem__(self, index: int) -> np.ndarray:
        with reading_file(self.file, _REMEDY):
            if self.are_vectors:
                return np.load(io.BytesIO(self.archive.read(f"{index}.npy")), allow_pickle=False)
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
        exemplars = Split.of(
            _Exemplars(file, archive, index.are_vectors), np.array(index.exemplars)
        )
        return cls(exemplars, index.trained, index.tested)

    def save(self, out: Path, shape: tuple[int, ...]) -> None:
        """`shape` is that of the network's inputs."""
        are_vectors = len(shape) == 1

        def encoded(index: int) -> bytes:
            exemplar = as_kept(self.exemplars.image(index), shape)
            content = io.BytesIO()
            if are_vectors:
                np.save(content, exemplar)
            else:
                Image.fromarray(exemplar).save(content, "PNG", compress_level=3)
            return content.getvalue()

        labels = self.exemplars.labels.tolist()
        index = _Index(
            exemplars=labels, are_vectors=are_vectors, trained=self.trained, tested=self.tested
        )
        with (
            files.replacing(out / FILE_NAME) as file,
            zipfile.ZipFile(file, "w") as zipped,
        ):
            zipped.writestr(_Index.file_name, index.model_dump_json(), zipfile.ZIP_DEFLATED)
            for number, content in enumerate(each_image(encoded, len(labels))):
                zipped.writestr(f"{number}.{'npy' if are_vectors else 'png'}", content)
