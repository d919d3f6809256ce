"""The one rule that turns stored values into 8-bit RGB. It is settled once for a data set."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic
from PIL import Image

from cflat_jax.errors import ExperimentError

Depth = Literal["8-bit", "integer", "floating-point"]
Range = tuple[float, float]
BYTE: Range = (0, 255)
# The usual values of white. Where a typical image peaks below the second number, the data is more
# likely on a scale of its own: 12-bit data would be nearly black as 16-bit.
_WHITES = {1: 1 / 32, 255: 8, 65535: 2**14}
_OVERSHOOT = 0.01
"""Resizing and rounding leave values this far outside a range."""
_STRAY_SHARE = 0.05
_NEARLY_WHITE = 230
_FAINT = 0.2


def _parse_range(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
    try:
        parsed = handler(value.split(",") if isinstance(value, str) and "," in value else value)
        if parsed[0] < parsed[1]:
            return parsed
    except pydantic.ValidationError:
        pass
    raise ValueError("it should be two rising numbers, LOW,HIGH")


PixelRange = Annotated[Range, pydantic.WrapValidator(_parse_range)]


class Decoded(np.ndarray):
    """Marks values that Pillow decoded, so that a `Scale` can tell them from a user's arrays."""


def depth_of(values: np.ndarray) -> Depth:
    if values.dtype == np.uint8:
        return "8-bit"
    return "floating-point" if values.dtype.kind == "f" else "integer"


class Extent(NamedTuple):
    """Of one image's values, without its alpha channel."""

    depth: Depth
    low: float
    high: float
    is_faint: bool = False
    """Whether its alpha channel leaves nearly nothing of it."""

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        colours = values[..., :3]
        high = float(colours.max())
        is_faint = values.shape[2] == 4 and values[..., 3].max() < _FAINT * high
        return cls(depth_of(values), float(colours.min()), high, bool(is_faint))


@dataclasses.dataclass(frozen=True)
class Scale:
    ranges: dict[Depth, Range] = dataclasses.field(default_factory=dict)
    """The values of black and white for each depth. Without an entry, they are 0 and 255."""
    is_stated: bool = False
    """Whether the user gave it, so that values beyond it are meant to be clipped."""
    ground_in_words: ClassVar[str] = (
        f"white, or over black if its darkest channel averages above {_NEARLY_WHITE}, weighted by "
        "alpha"
    )

    def unsettled(self) -> "Scale":
        return type(self)()

    def ground(self, image: np.ndarray) -> str:
        """Returns a colour on which what is visible of an RGBA image does not vanish."""
        alpha = image[..., 3].astype(np.float32)
        darkest = image[..., :3].min(2)
        is_white = (alpha * darkest).sum() > _NEARLY_WHITE * alpha.sum()
        return "black" if is_white else "white"

    def rgb(self, values: np.ndarray) -> np.ndarray:
        """Turns (H, W, 1, 3 or 4) into uint8 (H, W, 3)."""
        image = np.asarray(self.levels(values))
        if image.shape[2] == 4:
            ground = Image.new("RGBA", image.shape[1::-1], self.ground(image))
            return np.asarray(Image.alpha_composite(ground, Image.fromarray(image)).convert("RGB"))
        return image if image.shape[2] == 3 else image.repeat(3, 2)

    def keeps_values(self, extents: Iterable[Extent]) -> bool:
        is_plain = all(span == BYTE for span in self.ranges.values())
        return is_plain and all(extent.depth == "8-bit" for extent in extents)

    def levels(self, values: np.ndarray) -> np.ndarray:
        low, high = span = self.ranges.get(depth_of(values), BYTE)
        if values.dtype == np.uint8 and span == BYTE:
            return values
        return as_bytes(np.round((values.astype(np.float64) - low) * (255 / (high - low))))

    def is_nearly_black(self, extents: Iterable[Extent]) -> bool:
        """Masks of zeros and ones are nearly black when they are saved in 8 bits."""
        peaks = [high for depth, _, high, _ in extents if self.ranges.get(depth) == BYTE]
        return 0 < max(peaks, default=0) < _WHITES[255]


def as_bytes(levels: np.ndarray) -> np.ndarray:
    return np.nan_to_num(levels).clip(0, 255).astype(np.uint8)


def settle(
    extents: Iterable[Extent], given: Range | None = None, earlier: Scale | None = None
) -> Scale:
    """Settles these images' scale. `given` is --pixel-range, and `earlier` that of training."""
    earlier = earlier or Scale()
    spans: dict[Depth, list[Range]] = {}
    ranges = dict(earlier.ranges)
    for depth, low, high, _ in extents:
        spans.setdefault(depth, []).append((low, high))
    # An 8-bit image beside deeper ones has been scaled by whoever saved it.
    stated = (spans.keys() | ranges.keys()) - {"8-bit"} or {"8-bit"}
    for depth, found in spans.items():
        lows, highs = np.transpose(found)
        if given and depth in stated:
            ranges[depth] = given
        elif depth == "8-bit":
            ranges.setdefault(depth, BYTE)
        elif depth not in ranges:
            ranges[depth] = 0, _white(depth, lows, highs)
        elif not (earlier.is_stated or _holds(ranges[depth][1], lows, highs).all()):
            black, white = ranges[depth]
            raise _unclear(depth, lows, highs, f"the run took {black:g} to {white:g}")
    is_stated = bool(given) or earlier.is_stated
    kind = earlier.unsettled() if given else earlier
    return dataclasses.replace(kind, ranges=ranges, is_stated=is_stated)


def _holds(white: float, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    return (lows >= -_OVERSHOOT * white) & (highs <= (1 + _OVERSHOOT) * white)


def _white(depth: Depth, lows: np.ndarray, highs: np.ndarray) -> float:
    """Returns the smallest usual white that holds every value, if the images bear it out."""
    lit = highs > 0
    strays = np.zeros(len(highs), bool)
    for white, dimmest in _WHITES.items():
        fits = _holds(white, lows, highs)
        if fits.all():
            if lit.any() and np.median(highs[lit]) < dimmest:
                raise _unclear(depth, lows, highs, f"most would be very dark with white at {white}")
            if (strays & lit).sum() > _STRAY_SHARE * lit.sum():
                raise _unclear(depth, lows, highs, "some images seem to be on a smaller scale")
            return white
        strays = fits
    raise _unclear(depth, lows, highs, "no usual scale holds that")


def _unclear(depth: Depth, lows: np.ndarray, highs: np.ndarray, reason: str) -> ExperimentError:
    found = f"run from {lows.min():g} to {highs.max():g}, and {reason}"
    if not np.isfinite([lows, highs]).all():
        found = "are not all finite"
    return ExperimentError(
        f"The {depth} pixels {found}. Give the values of black and white as --pixel-range "
        "LOW,HIGH, such as 0,4095 for 12 bits."
    )
