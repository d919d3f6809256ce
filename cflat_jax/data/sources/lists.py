"""Data sets whose text files list their images: DomainNet's kind, and CUB-200-2011."""

import dataclasses
from pathlib import Path

from cflat_jax.data import limits
from cflat_jax.data.dataset import Dataset, Example
from cflat_jax.data.sources.layout import is_training_folder
from cflat_jax.data.sources.tree import entries
from cflat_jax.errors import ExperimentError, reason_for
from cflat_jax.paths import readable


def load_domain_lists(root: Path) -> Dataset | None:
    """Reads <domain>_train.txt and <domain>_test.txt. None if `root` has no such files."""
    found = entries(root)
    domains = [e.name.removesuffix("_train.txt") for e in found if e.name.endswith("_train.txt")]
    if not domains or any(e.is_dir() and is_training_folder(e.name) for e in found):
        return None
    examples = []
    folders: dict[int, set[str]] = {}
    for domain in domains:
        for split in ("train", "test"):
            for path, label in _lines(root / f"{domain}_{split}.txt", "a path and a label", -1):
                examples.append(Example(str(root / path), label, split == "test", readable(domain)))
                folders.setdefault(label, set()).add(readable((root / path).parent.name))
    dataset = Dataset.of_files(examples)
    # The numbers get their folders' names, where those tell the classes apart.
    names = tuple(name for label in sorted(folders) for name in folders[label])
    is_named = len(set(names)) == len(names) == len(folders)
    return dataclasses.replace(dataset, class_names=names) if is_named else dataset


def load_cub(root: Path) -> Dataset | None:
    """As C. Wah and others distribute it. None if `root` is something else."""
    images = root / "images.txt"
    sides = root / "train_test_split.txt"
    if not (images.is_file() and sides.is_file()):
        return None
    side_of = {number: side for side, number in _lines(sides, "a number and 0 or 1", 0)}
    examples = []
    for path, number in _lines(images, "a number and a path", 0):
        if side_of.get(number) not in ("0", "1"):
            raise ExperimentError(f"{sides} gives neither 0 nor 1 for image {number}.")
        label = readable(path.partition("/")[0])
        examples.append(Example(str(root / "images" / path), label, side_of[number] == "0"))
    note = f"the split is that of {sides.name}; the paper's, which comes with PILOT, is another"
    return Dataset.of_files(examples, notes=[note])


def _lines(file: Path, form: str, number_at: int) -> list[tuple[str, int]]:
    """Gives each line's text, and the whole number that is its first (0) or last (-1) word."""
    try:
        if file.stat().st_size > limits.LIST_FILE_BYTES:
            raise ValueError("it is over 256 MiB")
        lines = file.read_text("utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise ExperimentError(
            f"Cannot read {file} as a list in UTF-8: {reason_for(error)}."
        ) from None
    rows = []
    for count, line in enumerate(map(str.strip, lines), 1):
        fields = line.rsplit(None, 1) if number_at else line.split(None, 1)
        if len(fields) == 2 and (number := fields.pop(number_at)).isdecimal() and len(number) < 10:
            rows.append((fields[0].replace("\\", "/"), int(number)))
        elif line:
            raise ExperimentError(f"Line {count} of {file} is not {form}: {line[:80]!r}.")
    if not rows:
        raise ExperimentError(f"{file} lists no images.")
    return rows
