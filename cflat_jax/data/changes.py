"""What has changed between all that a run has learned and the data that it gets now."""

import dataclasses
from collections.abc import Mapping

from cflat_jax.wording import counted, some_of


@dataclasses.dataclass(frozen=True)
class Changes:
    """What `learn` found in its data, or what `forget` removed. The numbers count images."""

    new_classes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The classes that the run did not know."""
    new_images: dict[str, int] = dataclasses.field(default_factory=dict)
    """The new images of classes that it knew."""
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The new name for each old name that has changed."""
    relabelled: list[tuple[str, str, int]] = dataclasses.field(default_factory=list)
    """The former class, the present one, and how many images have moved."""
    gone: dict[str, int] = dataclasses.field(default_factory=dict)
    """The images that the run trained on and the data lacks. They stay learned."""
    copies: int = 0
    """The new images that the run also has in another class."""
    forgotten: list[str] = dataclasses.field(default_factory=list)
    """The names of the classes that were removed."""
    still_in_weights: list[str] = dataclasses.field(default_factory=list)
    """Those forgotten classes on which the weights were trained."""
    deleted: dict[str, int] = dataclasses.field(default_factory=dict)
    """The images that the data lacks, and that `sync` has removed."""
    not_unlearned: int = 0
    """Those deleted or relabelled images whose effect the method cannot take back."""
    stays_forgotten: list[str] = dataclasses.field(default_factory=list)
    """The classes of the data that are left out, because the run was told to forget them."""

    @property
    def is_empty(self) -> bool:
        added = self.new_classes or self.new_images
        return not (added or self.renamed or self.relabelled or self.forgotten or self.deleted)

    def lines(self) -> list[str]:
        """Describes the changes, with a line for each kind."""
        kinds = {
            "New classes: {}.": _counted(self.new_classes),
            "New images of known classes: {}.": _counted(self.new_images),
            "Renamed: {}.": [f"{old} to {new}" for old, new in self.renamed.items()],
            "Relabelled: {}.": [f"{n:,} from {old} to {new}" for old, new, n in self.relabelled],
            "Gone from the data, but still learned until you give --sync: {}.": _counted(self.gone),
            "Deleted: {}.": _counted(self.deleted),
            "Forgotten: {}.": self.forgotten,
            "Forgotten earlier, and left out until you give --relearn: {}.": self.stays_forgotten,
        }
        lines = [line.format(some_of(items, 12)) for line, items in kinds.items() if items]
        if self.copies:
            lines.append(f"Now in a second class too: {counted(self.copies, 'known image')}.")
        return lines


def _counted(counts: Mapping[str, int]) -> list[str]:
    return [f"{name} ({count:,})" for name, count in counts.items()]
