"""Applies what the pipeline has drawn. Only resizing exists twice: in Pillow, and on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from cflat_jax.data.images.pipeline import Jitter, Kernel, Pipeline, Window


def cut_on_host(image: np.ndarray, window: Window, size: int, kernel: Kernel) -> np.ndarray:
    """Cuts (size, size, 3) from one uint8 image (H, W, 3)."""
    (top, left), (rows, columns), (height, width), (down, right) = (f.tolist() for f in window)
    region = image[top : top + rows, left : left + columns]
    if (rows, columns) != (height, width):
        resampling = Image.Resampling[kernel.upper()]
        region = np.asarray(Image.fromarray(region).resize((width, height), resampling))
    return region[down : down + size, right : right + size]


def centre_on_host(image: np.ndarray, pipeline: Pipeline) -> np.ndarray:
    """Returns the test view."""
    window = pipeline.centre(np.array(image.shape[:2]))
    return cut_on_host(image, window, pipeline.image_size, pipeline.interpolation)


def cut_on_device(image: jax.Array, window: Window, size: int, kernel: Kernel) -> jax.Array:
    """Does the same by two matrix products, so that one program serves every window.

    It follows Pillow in all but its fixed-point weights, which leaves a rare pixel a level or two
    apart. `jax.image` would let pixels outside the region in, and not round between the passes.
    """
    pixels = image.astype(jnp.float32)
    for axis, product in ((1, "xw,hwc->hxc"), (0, "yh,hxc->yxc")):
        weights = _weights(Window(*(f[axis] for f in window)), image.shape[axis], size, kernel)
        pixels = jnp.einsum(product, weights, pixels, precision="highest")
        pixels = jnp.clip(jnp.floor(pixels + 0.5), 0, 255)
    return pixels.astype(jnp.uint8)


def _weights(window: Window, stored: int, size: int, kernel: Kernel) -> jax.Array:
    """Returns the weights along one axis, as (size, stored).

    Shrinking widens the kernel, against aliasing.
    """
    inside = jnp.arange(stored) - window.start
    # Between the pixels' centres, in whole units of 1 / (2·resized) stored pixels.
    outputs = jnp.arange(size)[:, None] + window.offset
    gaps = (2 * inside + 1) * window.resized - (2 * outputs + 1) * window.length
    x = jnp.abs(gaps).astype(jnp.float32) / (2 * jnp.maximum(window.length, window.resized))
    if kernel == "bilinear":
        weights = jnp.maximum(1 - x, 0)
    else:  # Keys' cubic, with a = −1/2.
        far = jnp.where(x < 2, -0.5 * (((x - 5) * x + 8) * x - 4), 0)
        weights = jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    weights = jnp.where((inside >= 0) & (inside < window.length), weights, 0)
    return weights / weights.sum(1, keepdims=True)


def jittered(image: jax.Array, jitter: Jitter, reach: int) -> jax.Array:
    """Shifts, flips and brightens one uint8 square."""
    if jitter.shift is not None or jitter.flip is not None:
        # One gather. On a CPU, padding, slicing and mirroring take five times as long.
        size = len(image)
        places = jnp.arange(len(image))
        down, right = (0, 0) if jitter.shift is None else jitter.shift - reach
        across = places if jitter.flip is None else jnp.where(jitter.flip, places[::-1], places)
        rows = (places + down)[:, None]
        columns = across + right
        is_inside = (rows >= 0) & (rows < size) & (columns >= 0) & (columns < size)
        pixels = jnp.take(image.reshape(-1, 3), rows * size + columns, 0, mode="clip")
        image = jnp.where(is_inside[..., None], pixels, 0)
    if jitter.brightness is not None:
        image = jnp.minimum(image * jitter.brightness, 255).astype(jnp.uint8)
    return image


def normalised(images: jax.Array, scaling: Any) -> jax.Array:
    """Turns uint8 (…, 3) into float32, by `Pipeline.scaling`."""
    return (images.astype(jnp.float32) - scaling[0]) / scaling[1]
