"""CIFAR-10 and CIFAR-100 in their own formats: binary or Python, packed or unpacked.

A. Krizhevsky, Learning Multiple Layers of Features from Tiny Images, 2009.
"""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from cflat_jax.data import limits
from cflat_jax.data.dataset import Dataset
from cflat_jax.data.sources.arrays import from_arrays
from cflat_jax.data.sources.inert_pickle import load_dictionary
from cflat_jax.errors import ExperimentError, reading_file, reason_for
from cflat_jax.progress import Progress


class Release(NamedTuple):
    url: str
    sha256: str
    on_disk: tuple[str, ...]
    """What its folders and archives are called."""


RELEASES = {
    "cifar10": Release(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ("cifar-10-batches-bin", "cifar-10-batches-py", "cifar-10-python.tar.gz"),
    ),
    "cifar100": Release(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ("cifar-100-binary", "cifar-100-python", "cifar-100-python.tar.gz"),
    ),
}


class _Form(NamedTuple):
    names: str
    train: tuple[str, ...]
    test: str
    label_bytes: int
    """Before each image of a binary file; the last is the fine label. 0 for pickles."""


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_FORMS = (
    _Form("fine_label_names.txt", ("train.bin",), "test.bin", 2),
    _Form("batches.meta.txt", tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", 1),
    _Form("meta", ("train",), "test", 0),
    _Form("batches.meta", _BATCHES, "test_batch", 0),
)
_FILES = {name for form in _FORMS for name in (form.names, *form.train, form.test)}
_IMAGE_BYTES = 3 * 32 * 32
_LARGEST_FILE_BYTES = 2**30
_SILENT_SECONDS = 30


def fetch_cifar(name: str, folder: Path, progress: Progress) -> Dataset:
    release = RELEASES[name]
    archive = folder / PurePosixPath(release.url).name
    found = [path for path in (*(folder / n for n in release.on_disk), archive) if path.exists()]
    if not found:
        progress.note(f"downloading {release.url} to {folder}")
        try:
            _download(release, archive)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ExperimentError(
                f"Cannot download {release.url} ({reason_for(error)}). Try again, or fetch it "
                f"yourself into {folder}."
            ) from None
    return load_cifar(found[0] if found else archive)


def _download(release: Release, archive: Path) -> None:
    """The archive gets its name only once it is whole."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        partial = Path(scratch, archive.name)
        with (
            urllib.request.urlopen(release.url, timeout=_SILENT_SECONDS) as answer,
            partial.open("wb") as file,
        ):
            shutil.copyfileobj(answer, file)
        if hashlib.sha256(partial.read_bytes()).hexdigest() != release.sha256:
            raise ValueError("its SHA-256 does not match")
        partial.replace(archive)


def find_cifar(root: Path) -> Dataset | None:
    """Loads `root` or the one folder in it, if that holds CIFAR's files."""
    inside = [root / name for release in RELEASES.values() for name in release.on_disk]
    for folders in ([root], inside):
        found = [f for f in folders if any((f / form.train[0]).is_file() for form in _FORMS)]
        if len(found) > 1:
            raise ExperimentError(
                f"{root} holds several data sets. Choose one, such as {found[0]}."
            )
        if found:
            return load_cifar(found[0])
    return None


def load_cifar(path: Path) -> Dataset:
    with reading_file(f"{path} as CIFAR", "Delete it and fetch it again."):
        files = _read_folder(path) if path.is_dir() else _read_archive(path)
        form = next((form for form in _FORMS if form.train[0] in files), None)
        if form is None:
            raise ExperimentError(f"{path} is no CIFAR archive. Unpack it, and give the folder.")
        missing = [name for name in (form.names, *form.train, form.test) if name not in files]
        if missing:
            raise ValueError(f"{missing[0]!r} is missing")
        if form.label_bytes:
            names = files[form.names].decode("utf-8-sig").split()
        else:
            meta = load_dictionary(files[form.names])
            names = meta.get("fine_label_names") or meta["label_names"]
        train, test = (_split(form, files, parts) for parts in (form.train, (form.test,)))
        return from_arrays(train, test, names)


def _read_folder(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in _FILES if (folder / name).is_file()}


def _read_archive(file: Path) -> dict[str, bytes]:
    """Nothing is unpacked to the disk, so the members' paths do not matter."""
    files = {}
    expanded = 0
    with tarfile.open(file) as archive:
        for member in archive:
            expanded = expanded + member.size
            limits.check_expansion(file, expanded)
            name = PurePosixPath(member.name).name
            if member.isfile() and name in _FILES and (stream := archive.extractfile(member)):
                files[name] = stream.read(_LARGEST_FILE_BYTES)
        while archive.fileobj.read(2**20):  # gzip checks its checksum at the very end.
            expanded = expanded + 2**20
            limits.check_expansion(file, expanded)
    return files


def _split(form: _Form, files: dict[str, bytes], parts: tuple[str, ...]) -> list[np.ndarray]:
    images = []
    labels = []
    for part in parts:
        if form.label_bytes:
            width = form.label_bytes + _IMAGE_BYTES
            if len(files[part]) % width:
                raise ValueError(f"{part} is truncated")
            rows = np.frombuffer(files[part], np.uint8).reshape(-1, width)
            images.append(rows[:, form.label_bytes :])
            labels.append(rows[:, form.label_bytes - 1])
        else:
            batch = load_dictionary(files[part])
            images.append(batch["data"])
            labels.append(batch["fine_labels" if "fine_labels" in batch else "labels"])
    planes = np.concatenate(images).reshape(-1, 3, 32, 32)
    return [np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), np.concatenate(labels)]
