"""How a stored image becomes a network's input: the options, and what is drawn for each view.

Both feeds take their draws from here. `views` applies them.
"""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pydantic

from cflat_jax.options import CommaSeparated, Options, Positive, Trait

SMALL_IMAGE = 64
"""Up to this side, images are treated like CIFAR's; beyond it, like photographs."""
CIFAR_MEAN = (0.5071, 0.4867, 0.4408)
CIFAR_STD = (0.2675, 0.2565, 0.2761)
_CROP_ATTEMPTS = 10
_LONGEST_ASPECT = 16
DRAWS = 2 * _CROP_ATTEMPTS + 3
"""Random numbers for one view. A fixed count lets a host skip the images that others load."""
Kernel = Literal["bicubic", "bilinear"]


class Window(NamedTuple):
    """A region is cut out and resized, and a square of it kept. Each is (…, 2): rows, columns."""

    start: Any
    length: Any
    resized: Any
    offset: Any
    """Of the square within the resized region."""


class Jitter(NamedTuple):
    """What then happens to the square, in this order. None leaves a step out."""

    shift: Any = None
    """(…, 2): where it is cut from itself within a black border of `Pipeline.reach`."""
    flip: Any = None
    brightness: Any = None


class Pipeline(Options):
    image_size: Annotated[int, pydantic.Field(ge=4, le=2048), Trait.OF_THE_MODEL]
    """The side of the square that the network sees. Default: that of the pretrained weights, or 224
    for a ViT and 32 for vit-micro. A ResNet with random weights keeps the size of images up to 64
    px. For larger ones, resnet8, resnet20 and resnet32 get 32, and the others 224."""
    augment: Literal["cifar", "resized-crop", "bright-crop", "shift", "flip", "none"]
    """How training images are varied. shift moves them by up to an eighth. cifar also flips them,
    and changes their brightness by up to 25%. resized-crop takes a random region and flips it.
    bright-crop also changes its brightness. Default: shift for the digits, cifar for images up to
    64 px, and resized-crop for larger ones or pretrained weights."""
    mean: Annotated[tuple[float, float, float], CommaSeparated, Trait.OF_THE_MODEL]
    """The R,G,B values that are subtracted from pixels in [0, 1]. Default: those of the pretrained
    weights. Without any, CIFAR-100's for images up to 64 px, and ImageNet's for larger ones."""
    std: Annotated[tuple[Positive, Positive, Positive], CommaSeparated, Trait.OF_THE_MODEL]
    """The R,G,B values by which pixels are then divided. Default: from the same source as the
    mean."""
    min_crop_area: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.05
    """The smallest share of an image that a random crop takes."""
    test_crop_share: Annotated[float, pydantic.Field(ge=0.25, le=1)] = 224 / 256
    """If training takes random crops, a test image keeps this share of its shorter side. Default:
    that of the pretrained weights, or else 0.875."""
    stretch: bool = False
    """Resize a test image to a square, rather than cutting off its longer side. Default: as for the
    pretrained weights, or else off."""
    interpolation: Kernel = "bicubic"
    """How test images, and the regions of bright-crop, are resized. Default: as for the pretrained
    weights, or else bicubic."""

    dtype: ClassVar = np.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image_size, self.image_size, 3

    @property
    def crops_at_random(self) -> bool:
        return self.augment in ("resized-crop", "bright-crop")

    @property
    def reach(self) -> int:
        return max(1, self.image_size // 8)  # 4 px at CIFAR's 32.

    @property
    def scaling(self) -> np.ndarray:
        """(2, 3): the mean and the deviation, for pixels in [0, 255]."""
        return np.array([self.mean, self.std], np.float32) * 255

    @property
    def shorter_side(self) -> int:
        """Of an image that is resized for its test view."""
        return int(self.image_size / (self.test_crop_share if self.crops_at_random else 1))

    def kernel(self, training: bool) -> Kernel:
        return "bilinear" if training and self.augment == "resized-crop" else self.interpolation

    def centre(self, sizes: np.ndarray) -> Window:
        """Returns the test view of images whose heights and widths are `sizes` (…, 2)."""
        if self.stretch:
            margin = np.round((self.shorter_side - self.image_size) / 2)
            return _window(0, sizes, self.shorter_side, margin)
        # Only the middle of a long strip is resized, so that memory follows the square's size.
        shorter = sizes.min(-1, keepdims=True)
        start = np.maximum(sizes - _LONGEST_ASPECT * shorter, 0) // 2
        length = sizes - 2 * start
        resized = length * self.shorter_side // shorter
        return _window(start, length, resized, np.round((resized - self.image_size) / 2))

    def draw(self, sizes: np.ndarray, draws: np.ndarray | None) -> tuple[Window, Jitter]:
        """Draws training views, given numbers (…, `DRAWS`) in [0, 1). Without them, test views."""
        if draws is None or self.augment == "none":
            return self.centre(sizes), Jitter()
        if self.crops_at_random:
            start, length, flip = _random_region(sizes, self.min_crop_area, draws)
            # The region reads this last draw only if nine attempts have failed.
            brightness = _brightness(draws[..., -1]) if self.augment == "bright-crop" else None
            return _window(start, length, self.image_size, 0), Jitter(None, flip, brightness)
        if self.augment == "flip":
            return self.centre(sizes), Jitter(flip=draws[..., 2] < 0.5)
        jitter = Jitter(shift=(draws[..., :2] * (2 * self.reach + 1)).astype(np.int32))
        if self.augment == "cifar":
            jitter = jitter._replace(
                flip=draws[..., 2] < 0.5, brightness=_brightness(draws[..., 3])
            )
        return self.centre(sizes), jitter


def _brightness(draws: np.ndarray) -> np.ndarray:
    return (1 + 63 / 255 * (2 * draws - 1)).astype(np.float32)


def _window(*fields: Any) -> Window:
    return Window(*(field.astype(np.int32) for field in np.broadcast_arrays(*fields)))


def _random_region(
    sizes: np.ndarray, min_area: float, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws its start and length, with an aspect ratio from 3/4 to 4/3, and whether it is flipped.

    Each attempt takes two draws. The place and the flip take those after the first that fits.
    """
    attempts = draws[..., : 2 * _CROP_ATTEMPTS]
    area = sizes.prod(-1, keepdims=True) * (min_area + (1 - min_area) * attempts[..., ::2])
    aspect = (4 / 3) ** (2 * attempts[..., 1::2] - 1)
    lengths = np.round(np.sqrt(np.stack([area / aspect, area * aspect], -1)))  # (…, attempts, 2)
    fits = ((lengths > 0) & (lengths <= sizes[..., None, :])).all(-1)
    first = fits.argmax(-1, keepdims=True)
    length = np.take_along_axis(lengths, first[..., None], -2)[..., 0, :]
    rest = np.take_along_axis(draws, 2 * first + [2, 3, 4], -1)
    start = np.floor(rest[..., :2] * (sizes - length + 1))

    # For a very long image none fits: it gets the largest central region of an allowed shape.
    found = fits.any(-1)
    largest = np.minimum(sizes, np.round(sizes[..., ::-1] * 4 / 3))
    return (
        np.where(found[..., None], start, (sizes - largest) // 2),
        np.where(found[..., None], length, largest),
        np.where(found, rest[..., 2], draws[..., 2 * _CROP_ATTEMPTS]) < 0.5,
    )
