"""Decodes image files on demand, to the values that they store."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile

from cflat_jax.data import limits
from cflat_jax.data.images.hdr import as_srgb
from cflat_jax.data.images.pixels import Decoded
from cflat_jax.errors import ExperimentError, reading_file
from cflat_jax.wording import extra

# Pillow opens many more formats, some through external programs; only these are ever tried.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif", ".heic", ".heif", ".hif"),
)
_HEIC_START = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
# For each EXIF orientation: quarter turns to the left, and whether a mirroring follows.
_UPRIGHT = {2: (0, 1), 3: (2, 0), 4: (2, 1), 5: (3, 1), 6: (3, 0), 7: (1, 1), 8: (1, 0)}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def values_of(image: Image.Image) -> np.ndarray:
    """Returns the image upright, as (H, W, 1, 3 or 4)."""
    if image.mode.startswith(("I", "F")):  # Deep grey, which `convert` would clip at 255.
        values = np.asarray(image)[..., None]
    else:
        values = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    values = as_srgb(values, image.info.get("nclx_profile") or {})
    # `ImageOps.exif_transpose` would write all the other fields again, and fail on an odd one.
    with contextlib.suppress(SyntaxError, KeyError):
        turns, is_mirrored = _UPRIGHT[image.getexif()[ExifTags.Base.Orientation]]
        values = np.ascontiguousarray(np.rot90(values, turns)[:, :: -1 if is_mirrored else 1])
    return values.view(Decoded)


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Of 16-bit colour, Pillow keeps the high bytes. In the other byte order, those are the low."""
    tiles = []
    for tile in image.tile:
        mode, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if match := _DEEP_COLOUR.fullmatch(str(mode)):
            is_big = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
            tiles.append(tile._replace(args=(match[1] + "BL"[is_big], *rest)))
    return tiles


def decode(file: str | os.PathLike[str] | BinaryIO, name: str = "") -> np.ndarray:
    with reading_file(name or file, "Replace or remove it."):
        try:
            return _decoded(file)
        except Image.DecompressionBombError:
            raise ValueError(f"it has over {limits.IMAGE_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise ValueError("it is not an image") from None


def _is_heic(file: str | os.PathLike[str] | BinaryIO) -> bool:
    """Goes by content, since phones give such files the ending .jpg too."""
    if not isinstance(file, str | os.PathLike):
        return False
    with Path(file).open("rb") as stream:
        return bool(_HEIC_START.match(stream.read(12)))


def _opened(file: str | os.PathLike[str] | BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        if not _is_heic(file):
            raise
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ExperimentError(f"{file} is a HEIC image. To read it, {extra('heic')}.") from None
    return HeifImageFile(file)


def _decoded(file: str | os.PathLike[str] | BinaryIO) -> np.ndarray:
    with _opened(file) as image:
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise Image.DecompressionBombError
        low_bytes = _low_byte_tiles(image)
        values = values_of(image)
    if not low_bytes:
        return values
    with _opened(file) as image:
        image.tile = low_bytes
        return values.astype(np.uint16) << 8 | values_of(image)


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    paths: Sequence[str]
    """Text, since a Path takes several times the memory."""

    def __getitem__(self, index: int) -> np.ndarray:
        return decode(self.paths[index])
