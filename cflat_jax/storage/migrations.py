"""Brings the arrays of older checkpoints into today's layout."""

import re
from collections.abc import Mapping

import numpy as np

_FIRST_OF_A_CACHE = re.compile(r"((phase\d+)/optimizer_state/0/\w+/cached_component)/0")
_PACKED_SIZE = 2**16


def unpacked_caches(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From format 1 on a CPU, where an optimizer's cache was a list rather than a tree.

    Its first array held a spare entry, then all small float32 parameters. The others followed.
    """
    result = dict(arrays)
    for match in filter(None, map(_FIRST_OF_A_CACHE.fullmatch, arrays)):
        cache, params = match[1], f"{match[2]}/params"
        listed = [result.pop(name) for name in arrays if name.startswith(f"{cache}/")]
        vector, large = listed[0][1:], iter(listed[1:])
        for name, weights in arrays.items():
            if not f"{name}/".startswith(f"{params}/"):
                continue
            if weights.dtype == np.float32 and weights.size <= _PACKED_SIZE:
                leaf, vector = np.split(vector, [weights.size])
            else:
                leaf = next(large)
            result[cache + name.removeprefix(params)] = leaf.reshape(weights.shape)
    return result
