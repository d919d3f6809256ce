"""MNIST's file format: a folder with train-images-idx3-ubyte and its companions, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from cflat_jax.data import limits
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.sources.arrays import from_arrays
from cflat_jax.data.sources.tree import entries
from cflat_jax.errors import ExperimentError

_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def load_idx(root: Path) -> Dataset | None:
    """Returns None if `root` holds no such files."""
    files: dict[tuple[bool, str], Path] = {}
    for entry in entries(root):
        if entry.is_file() and (match := _NAME.search(entry.name)):
            known = files.setdefault((match[1].lower() == "train", match[2].lower()), Path(entry))
            if known.name.removesuffix(".gz") != entry.name.removesuffix(".gz"):
                raise ExperimentError(f"{root} has {known.name} and {entry.name}. Keep one set.")
    if not files:
        return None

    def split(is_train: bool) -> list[np.ndarray]:
        for kind in ("images", "labels"):
            if (is_train, kind) not in files:
                name = "train" if is_train else "t10k"
                raise ExperimentError(f"{root} lacks its {name}-{kind} idx file. Add it.")
        return [_read(files[is_train, kind]) for kind in ("images", "labels")]

    has_test = not all(is_train for is_train, _ in files)
    return from_arrays(split(True), split(False) if has_test else None)


def _read(file: Path) -> np.ndarray:
    with file.open("rb") as stream:
        is_compressed = stream.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(file) if is_compressed else file.open("rb") as stream:
            if stream.read(3) != _UNSIGNED_BYTES:
                raise EOFError("it is no idx file of bytes")
            rank = struct.unpack("B", stream.read(1))[0]
            if rank not in (1, 2, 3, 4):
                raise EOFError(f"it claims to have {rank} axes")
            shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
            size = math.prod(shape)
            limits.check_expansion(file, size)
            # Reading past the end makes gzip check its checksum.
            content = stream.read(size + 1)
            if len(content) != size:
                raise EOFError(f"its length does not fit its shape {shape}")
    except (OSError, EOFError, struct.error, zlib.error) as error:
        raise ExperimentError(f"Cannot read {file}: {error}. Download it again.") from None
    return np.frombuffer(content, np.uint8).reshape(shape)
