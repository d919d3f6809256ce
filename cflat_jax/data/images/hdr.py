"""Brings an image of high dynamic range, as a phone's HEIC file may hold one, to sRGB.

The curves and the primaries are those of ITU-R BT.2100, and white is where BT.2408 puts it.
"""

from collections.abc import Mapping

import numpy as np

_PQ = 16
_HLG = 18
_WHITE_NITS = 203
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
"""From BT.2020 and from Display P3, by their numbers in a file."""


def _pq_light(signal: np.ndarray) -> np.ndarray:
    power = signal ** (32 / 2523)
    ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
    return 10_000 / _WHITE_NITS * ratio ** (8192 / 1305)


def _hlg_light(signal: np.ndarray) -> np.ndarray:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright) / 0.26496


def as_srgb(values: np.ndarray, profile: Mapping[str, int]) -> np.ndarray:
    """Takes 8-bit values with their file's nclx profile. An ordinary image stays as it is."""
    curve = {_PQ: _pq_light, _HLG: _hlg_light}.get(profile.get("transfer_characteristics", 0))
    if curve is None or values.dtype != np.uint8:
        return values
    light = curve(np.arange(256, dtype=np.float32) / 255)[values[..., :3]]
    primaries = np.array(_TO_SRGB.get(profile["color_primaries"], np.eye(3)), np.float32)
    light = (light @ primaries.T).clip(0, 1)
    levels = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    converted = values.copy()
    converted[..., :3] = np.round(255 * levels)
    return converted
