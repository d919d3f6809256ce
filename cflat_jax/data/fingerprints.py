"""An image is known by a number that follows from its content."""

import hashlib
import zlib

import numpy as np

_CRC_BITS = 32
_CHANCE_PAIRS = 0.01
_SAMPLED_ROWS = 2000


def fingerprint(example: np.ndarray) -> int:
    """The low bits are the CRC-32. Alone, that would confuse two of some 80,000 images."""
    content = np.ascontiguousarray(example).data
    digest = hashlib.sha256(content).digest()
    high = 1 << 30 | int.from_bytes(digest[:4]) >> 2
    return high << _CRC_BITS | zlib.crc32(content)


def crc_of(mark: int) -> int:
    return mark & (1 << _CRC_BITS) - 1


def may_repeat(rows: np.ndarray) -> bool:
    """Says whether the columns have so few values that some rows would be equal by chance.

    Equal rows of such a table are separate examples, whereas equal embeddings are copies.
    """
    sample = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
    pairs = len(sample) * (len(sample) - 1)
    expected = len(rows) ** 2 / 2
    for column in sample.T if pairs else ():
        _, counts = np.unique(column, return_counts=True)
        expected *= (counts * (counts - 1)).sum() / pairs
        if expected < _CHANCE_PAIRS:
            break
    return bool(pairs and expected >= _CHANCE_PAIRS)
