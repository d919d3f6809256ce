"""Finds the arrays of older checkpoints, and brings them into today's layout."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cflat_jax.methods.core.bank import Bank

_FIRST_OF_A_CACHE = re.compile(r"((phase\d+)/optimizer_state/0/\w+/cached_component)/0")
_PACKED_SIZE = 2**16
_STORE_OF_PROCESS = "ocdbt.process_0"


def scattered_parts(arrays: Path) -> list[Path]:
    """Lists the files that together form the store `arrays`, or none if it is whole.

    Format 1 gave Orbax the run's path as it was. With a bracket in it, the process's own store was
    never merged; with a backslash, it went to the path with a slash.
    """
    if (arrays / "manifest.ocdbt").exists():
        return []
    with_slashes = Path(str(arrays.parent.absolute()).replace("\\", "/"))
    astray = with_slashes.with_name(".partial") / f"{arrays.name}.orbax-checkpoint-tmp"
    parts = list(arrays.glob("*"))
    for place in (arrays, astray):
        parts += place.glob(f"{_STORE_OF_PROCESS}/*")
    return parts


def upgraded(index: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`index` is the content of the checkpoint's JSON file, in any format."""
    if index["format_version"] == 1 and index["history"]["platform"] == "cpu":
        return unpacked_caches(arrays)
    return arrays


def added_later(wanted: Sequence[str], saved: Collection[str]) -> dict[str, np.ndarray]:
    """Returns the arrays that a state has gained since, with values that change no score."""
    lost = Bank.empty(0, is_whole=False)
    bank = {f"state/bank/{name}": array for name, array in lost._asdict().items()}
    neutral = {"variances": 0, "outer_precision": 0, "leniency": 1}
    probe = {f"state/discriminant/{name}": np.array(v, np.float32) for name, v in neutral.items()}
    gained = {"state/gram": bank, "state/prototypes": bank, "state/discriminant/centre": probe}
    for sign, arrays in gained.items():
        if sign in saved and all(name in wanted and name not in saved for name in arrays):
            return arrays
    return {}


def unpacked_caches(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives an optimizer's caches the parameters' tree. In format 1 on a CPU, each was a list.

    Its first array held a spare entry, then all small float32 parameters. The others followed.
    """
    result = dict(arrays)
    for match in filter(None, map(_FIRST_OF_A_CACHE.fullmatch, arrays)):
        cache = match[1]
        params = f"{match[2]}/params"
        listed = [result.pop(name) for name in arrays if name.startswith(f"{cache}/")]
        vector = listed[0][1:]
        large = iter(listed[1:])
        for name, weights in arrays.items():
            if not f"{name}/".startswith(f"{params}/"):
                continue
            if weights.dtype == np.float32 and weights.size <= _PACKED_SIZE:
                leaf, vector = np.split(vector, [weights.size])
            else:
                leaf = next(large)
            result[cache + name.removeprefix(params)] = leaf.reshape(weights.shape)
    return result
