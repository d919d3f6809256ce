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
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.storage.records import Saved
from cflat_jax.storage import folder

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
        self.file, self.archive = file, archive

    def __getitem__(self, index: int) -> np.ndarray:
        try:
            content = self.archive.read(f"{index}.png")
        except Exception as error:  # A damaged archive can raise anything.
            raise _damaged(self.file, error) from None
        return decode(io.BytesIO(content), f"picture {index} of {self.file}")


def _damaged(file: Path, error: Exception) -> ExperimentError:
    return ExperimentError(f"Cannot read {file} ({reason_for(error)}). Restore a copy.")


@dataclasses.dataclass(frozen=True)
class Learned:
    exemplars: Split
    trained: list[list[int]]
    tested: list[list[int]]

    @classmethod
    def of(
        cls, train: Split, test: Split, count: int, kept: np.ndarray, earlier: Self | None
    ) -> Self:
        """From splits that have been read, with `count` labels. `earlier` is what they continue."""
        sides = []
        for split, side in ((train, "trained"), (test, "tested")):
            assert split.fingerprints is not None
            lists: list[list[int]] = [list(own) for own in getattr(earlier, side, ())]
            lists += [[] for _ in range(count - len(lists))]
            # A later training split begins with the exemplars, which are counted already.
            skip = len(earlier.exemplars) if earlier and split is train else 0
            for label, mark in zip(split.labels[skip:], split.fingerprints[skip:], strict=True):
                lists[label].append(int(mark))
            sides.append(lists if split is train else [sorted(set(own)) for own in lists])
        return cls(train.subset(kept, train.labels[kept]), *sides)

    @classmethod
    def load(cls, out: Path) -> Self | None:
        """None for a run of format 1, which has no such file."""
        if not (file := out / folder.LEARNED_NAME).exists():
            return None
        try:
            content = (archive := zipfile.ZipFile(file)).read(_Index.file_name)
        except Exception as error:  # A damaged archive can raise anything.
            raise _damaged(file, error) from None
        index = _Index.parse(content, file)
        return cls(
            Split.of(_Pictures(file, archive), np.array(index.exemplars)),
            index.trained,
            index.tested,
        )

    def save(self, out: Path, image_size: int) -> None:
        def png(index: int) -> bytes:
            image = Image.fromarray(self.exemplars.image(index))
            if (factor := _KEPT_SIDES * image_size / min(image.size)) < 1:
                width, height = (round(factor * side) for side in image.size)
                image = image.resize((width, height), Image.Resampling.LANCZOS)
            image.save(encoded := io.BytesIO(), "PNG", compress_level=3)
            return encoded.getvalue()

        labels = self.exemplars.labels.tolist()
        index = _Index(exemplars=labels, trained=self.trained, tested=self.tested)
        with (
            folder.replacing(out / folder.LEARNED_NAME) as file,
            zipfile.ZipFile(file, "w") as zipped,
        ):
            zipped.writestr(_Index.file_name, index.model_dump_json(), zipfile.ZIP_DEFLATED)
            for number, picture in enumerate(each_image(png, len(labels))):
                zipped.writestr(f"{number}.png", picture)
