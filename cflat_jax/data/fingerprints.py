"""An image is known by a number that follows from its content."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

_CRC_BITS = 32


def fingerprint(example: np.ndarray) -> int:
    """The low bits are the CRC-32. Alone, that would confuse two of some 80,000 images."""
    content = np.ascontiguousarray(example).data
    digest = hashlib.sha256(content).digest()
    high = 1 << 30 | int.from_bytes(digest[:4]) >> 2
    return high << _CRC_BITS | zlib.crc32(content)


def crc_of(mark: int) -> int:
    return mark & (1 << _CRC_BITS) - 1


class Register:
    """Looks up the labels under which images are listed. Older runs list only their CRC-32."""

    def __init__(self, by_label: Sequence[Iterable[int]]) -> None:
        self._labels: dict[int, list[int]] = {}
        for label, marks in enumerate(by_label):
            for mark in marks:
                self._labels.setdefault(mark, []).append(label)

    def entry(self, mark: int) -> int:
        """Returns the number by which the image is listed, if it is."""
        return mark if mark in self._labels else crc_of(mark)

    def labels(self, mark: int) -> list[int]:
        """A label occurs as often as the image is listed under it."""
        return self._labels.get(self.entry(mark), [])

    def holds(self, marks: np.ndarray) -> np.ndarray:
        return np.array([bool(self.labels(mark)) for mark in marks.tolist()], bool)
