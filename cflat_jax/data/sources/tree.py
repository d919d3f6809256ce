"""Lists a folder's files, in the same order on every system."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from cflat_jax.data.images.files import IMAGE_SUFFIXES
from cflat_jax.paths import readable

Folder = tuple[str, ...]
"""The names that lead to it from the root."""
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_LITTER |= {"$recycle.bin", "system volume information", "lost+found"}  # At a drive's root.
_LITTER |= {"@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}  # On a NAS.


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """Lists a folder's contents by name, without what file managers and notebooks leave."""
    with os.scandir(folder) as found:
        kept = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    return sorted(kept, key=lambda entry: readable(entry.name))


def unwrapped(root: Path) -> Iterator[Path]:
    """Gives `root`, then its only folder, and so on: unpacking a download leaves such wrappers."""
    yield root
    inside = [entry for entry in entries(root) if entry.is_dir(follow_symlinks=False)]
    if len(inside) == 1:
        yield from unwrapped(Path(inside[0]))


@dataclasses.dataclass
class Tree:
    root: Path
    images: list[tuple[Folder, str]] = dataclasses.field(default_factory=list)
    """Each one's folder and path, depth first and by name."""
    folders: list[Folder] = dataclasses.field(default_factory=list)
    other_endings: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @classmethod
    def of(cls, root: Path) -> Self:
        """A link back to an enclosing folder is left out."""
        tree = cls(root)
        tree._add(str(root), (), frozenset())
        return tree

    def _add(self, path: str, folder: Folder, enclosing: frozenset[str]) -> None:
        real = os.path.realpath(path)
        if real in enclosing:
            return
        self.folders.append(folder)
        for entry in entries(path):
            if entry.is_dir():
                self._add(entry.path, (*folder, readable(entry.name)), enclosing | {real})
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                self.images.append((folder, entry.path))
            else:
                self.other_endings[readable(Path(entry).suffix.lower()) or "without one"] += 1

    def path(self, folder: Folder) -> Path:
        return self.root.joinpath(*folder)

    def notes(self) -> list[str]:
        counts = [f"{count:,} {ending}" for ending, count in self.other_endings.most_common()]
        return [f"files left out for their ending: {', '.join(counts)}"] if counts else []
