"""Measures the optimizer's correction against the gradient, to show a radius that is too large."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The lengths are estimated from a sample of the entries. Exact ones would take another pass over
# the weights, and keep the whole gradient in memory while the further ones are taken.
_SAMPLE_SIZE = 2**14


def correction_record(gradient: Any, corrected: Any) -> dict[str, jax.Array]:
    """Returns the lengths of the correction and of the gradient, both within the sample."""
    entries = sum(leaf.size for leaf in jax.tree.leaves(gradient))
    stride = _prime_from(entries // _SAMPLE_SIZE)

    def sample(tree: Any) -> jax.Array:
        return jnp.concatenate([leaf.ravel()[::stride] for leaf in jax.tree.leaves(tree)])

    before = sample(gradient)
    return {
        "sampled_correction": jnp.linalg.norm(sample(corrected) - before),
        "sampled_gradient": jnp.linalg.norm(before),
    }


def _prime_from(number: int) -> int:
    """A stride that divides a layer's width would meet only some of its channels."""
    number = max(number, 1)
    while any(number % divisor == 0 for divisor in range(2, int(number**0.5) + 1)):
        number += 1
    return number


def correction_size(records: Sequence[Mapping[str, Any]]) -> float | None:
    """Returns the correction's mean length over some steps, as a multiple of the gradient's."""
    measured = [record for record in records if "sampled_gradient" in record]
    gradient = np.sum([record["sampled_gradient"] for record in measured])
    correction = np.sum([record["sampled_correction"] for record in measured])
    return float(correction / gradient) if 0 < gradient < np.inf and correction < np.inf else None
