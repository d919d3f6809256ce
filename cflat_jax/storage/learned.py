"""learned.zip: the table of what a finished run has learned, with its exemplars."""

import dataclasses
import io
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from cflat_jax.data.dataset import Split
from cflat_jax.data.images.files import decode
from cflat_jax.data.reading import each_image
from cflat_jax.data.table import Table
from cflat_jax.errors import reading_file
from cflat_jax.paths import printable
from cflat_jax.storage import files
from cflat_jax.storage.records import Saved

FILE_NAME = "learned.zip"
_REMEDY = "Restore a copy."
_KEPT_SIDES = 2
"""An exemplar's shorter side is kept at up to this many times the network's, for random crops."""


class _Index(Saved):
    file_name = "index.json"
    format_version: int = 3

    fingerprints: list[int]
    labels: list[int]
    is_test: list[bool]
    origins: list[str | int | None]
    exemplars: list[int]
    """The label of each picture, 0.png and on; or of each vector, 0.npy and on."""
    exemplar_fingerprints: list[int] | None
    """Those of their originals. None if the release that saved them did not list these."""
    are_vectors: bool = False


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


def load(out: Path) -> Table:
    """The exemplars are yet to be read, and the labels' names are in the run's description."""
    file = out / FILE_NAME
    with reading_file(file, _REMEDY):
        archive = zipfile.ZipFile(file)
        content = archive.read(_Index.file_name)
    index = _Index.parse(content, file)
    exemplars = Split.of(_Exemplars(file, archive, index.are_vectors), np.array(index.exemplars))
    if index.exemplar_fingerprints is not None:
        originals = np.array(index.exemplar_fingerprints, np.int64)
        exemplars = dataclasses.replace(exemplars, fingerprints=originals)
    return Table(
        np.array(index.fingerprints, np.int64),
        np.array(index.labels, int),
        np.array(index.is_test, bool),
        np.array(index.origins, object),
        exemplars,
    )


def save(out: Path, table: Table, shape: tuple[int, ...]) -> None:
    """`shape` is that of the network's inputs."""
    are_vectors = len(shape) == 1
    exemplars = table.exemplars
    assert exemplars.fingerprints is not None

    def encoded(index: int) -> bytes:
        exemplar = as_kept(exemplars.image(index), shape)
        content = io.BytesIO()
        if are_vectors:
            np.save(content, exemplar)
        else:
            Image.fromarray(exemplar).save(content, "PNG", compress_level=3)
        return content.getvalue()

    index = _Index(
        fingerprints=table.fingerprints.tolist(),
        labels=table.labels.tolist(),
        is_test=table.is_test.tolist(),
        origins=[printable(at) if isinstance(at, str) else at for at in table.origins.tolist()],
        exemplars=exemplars.labels.tolist(),
        exemplar_fingerprints=exemplars.fingerprints.tolist(),
        are_vectors=are_vectors,
    )
    with files.replacing(out / FILE_NAME) as file, zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(_Index.file_name, index.model_dump_json(), zipfile.ZIP_DEFLATED)
        for number, content in enumerate(each_image(encoded, len(exemplars))):
            zipped.writestr(f"{number}.{'npy' if are_vectors else 'png'}", content)
