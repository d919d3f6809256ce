"""The rules by which earlier releases read pixels and trained.

A model has to go on seeing images as it was trained on them, and so do the runs that continue it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self, get_args

import numpy as np

from cflat_jax.data.images.pixels import BYTE, Decoded, Depth, Extent, Range, Scale, as_bytes
from cflat_jax.storage.records import Record


class AlwaysOnWhite(Scale):
    """Before format 4, even white shapes on a transparent ground went on a white one."""

    ground_in_words = "white"

    def ground(self, image: np.ndarray) -> str:
        return "white"


class ByImage(AlwaysOnWhite):
    """Format 1 scaled each array by itself, and files by Pillow's rules."""

    def unsettled(self) -> Scale:
        return AlwaysOnWhite()

    def levels(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8:
            return values
        is_float = values.dtype.kind == "f"
        if isinstance(values, Decoded):
            return as_bytes(values if is_float else values >> 8)
        white = 255
        if values.dtype == np.uint16:
            white = 65535
        elif is_float and values.max() <= 1:
            white = 1
        return as_bytes(np.round(values.astype(np.float32) * (255 / white)))

    def is_nearly_black(self, extents: Iterable[Extent]) -> bool:
        return False


class OldRules(Record):
    """The fields of run.json that say which of these rules a run is under."""

    scales_by_image: bool = False
    always_on_white: bool = False
    began_before_format_5: bool = False
    """Whether its first steps had the rules for `share` and `rho="auto"` of that time."""

    @classmethod
    def of_any(cls, runs: Sequence["OldRules"]) -> Self:
        """Returns those of a run that is to match these."""
        return cls(**{name: any(getattr(run, name) for run in runs) for name in cls.model_fields})

    def with_scale(self, scale: Scale) -> Self:
        """A run that continues another has that one's scale, unless it was given a range."""
        kinds = {"scales_by_image": ByImage, "always_on_white": AlwaysOnWhite}
        return self.model_copy(update={n: isinstance(scale, kind) for n, kind in kinds.items()})

    def scale_with(self, ranges: dict[Depth, Range], is_stated: bool = False) -> Scale:
        if self.scales_by_image:
            return ByImage(dict.fromkeys(get_args(Depth), BYTE), is_stated=True)
        return (AlwaysOnWhite if self.always_on_white else Scale)(ranges, is_stated)

    def warnings(self, config: Mapping[str, object]) -> Iterator[str]:
        """The older rules of training could ruin a model, so they are not kept."""
        if not self.began_before_format_5:
            return
        remedy = "For one rule throughout, begin again in another --out."
        if config.get("share", 1) != 1:
            yield (
                "This work began when --share split each batch in two. From here on, the gradient "
                f"is that of the whole batch, and the share's rows change at each step. {remedy}"
            )
        if config.get("rho") == "auto":
            yield (
                "This work began when --rho auto aimed at a rise of 0.35 in the loss. From here "
                f"on, it aims at a quarter of each batch's loss. {remedy}"
            )
