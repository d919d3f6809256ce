"""Writes what is made from saved work: an evaluation, an export or a report.

Their folder may be any, so a hidden list in it says which files there are ours.
"""

import contextlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from cflat_jax.storage import files
from cflat_jax.storage.old_formats.products import unlisted_files
from cflat_jax.storage.records import Saved

Product: TypeAlias = Literal["evaluation", "export", "report"]
PRODUCTS: tuple[Product, ...] = get_args(Product)
"""By default, each goes to the folder of its name within the work's."""


class _Listing(Saved):
    file_name = "list of files"

    checksums: dict[str, list[int]]
    """For each file, its CRC-32. While it is being replaced, the old one is here too."""


def write(folder: Path, product: Product, contents: Mapping[str, bytes]) -> None:
    """Writes the files by name, in place of any earlier product of that kind in the folder."""
    earlier = _our_files(folder, product)
    for name in contents:
        if os.path.lexists(folder / name) and name not in earlier:
            raise files.not_ours(folder / name)
    with files.explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)

    new = {name: zlib.crc32(content) for name, content in contents.items()}
    _list(folder, product, earlier, new)
    for name, content in contents.items():
        files.write(folder / name, content)
    for name in earlier.keys() - new.keys():
        (folder / name).unlink()
    _list(folder, product, new)


def remove(folder: Path, product: Product) -> None:
    """Removes our files, and the folder too if it has no others."""
    for name in _our_files(folder, product):
        (folder / name).unlink()
    with contextlib.suppress(OSError):
        _listing_file(folder, product).unlink(missing_ok=True)
        folder.rmdir()


def _listing_file(folder: Path, product: Product) -> Path:
    return folder / f".cflat-{product}.json"


def _list(folder: Path, product: Product, *versions: Mapping[str, int]) -> None:
    checksums: dict[str, list[int]] = {}
    for version in versions:
        for name, checksum in version.items():
            checksums.setdefault(name, []).append(checksum)
    files.write(_listing_file(folder, product), _Listing(checksums=checksums).to_json())


def _our_files(folder: Path, product: Product) -> dict[str, int]:
    """Returns the checksums of the files that are there as we wrote them."""
    listing = _listing_file(folder, product)
    if not listing.is_file():
        return {file.name: _checksum(file) for file in unlisted_files(folder, product)}
    listed = _Listing.load(listing).checksums
    present = [file for file in folder.iterdir() if file.name in listed and file.is_file()]
    found = {file.name: _checksum(file) for file in present}
    return {name: checksum for name, checksum in found.items() if checksum in listed[name]}


def _checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())
