"""Beyond what the released samples in tests/release are large enough to hold."""

import chex
import numpy as np

from cflat_jax.storage.old_formats.arrays import unpacked_caches


def test_packed_cache_with_large_and_half_precision_leaves():
    params = {
        "a": np.zeros((2, 2), np.float32),
        "b": np.zeros(2**16 + 1, np.float32),
        "c": np.zeros(3, np.float16),
        "d/e": np.zeros((), np.float32),
    }
    large, half = np.arange(2**16 + 1, dtype=np.float32), np.ones(3, np.float16)
    cache = "phase1/optimizer_state/0/flatness_cache/cached_component"
    others = {f"phase1/params/{name}": array for name, array in params.items()}
    others["phase0/params/a"] = np.zeros(9, np.float32)
    packed = {f"{cache}/0": np.arange(6.0), f"{cache}/1": large, f"{cache}/2": half}
    expected = {"a": np.array([[1.0, 2], [3, 4]]), "b": large, "c": half, "d/e": np.array(5.0)}
    chex.assert_trees_all_equal(
        unpacked_caches(others | packed),
        others | {f"{cache}/{name}": array for name, array in expected.items()},
    )
