"""An optimizer's state that commit 4f1cd02 saved still loads, and goes on as it did there.

Run as a module with that release on the path, this file writes the samples.
"""

from pathlib import Path

import chex
import flax.serialization
import jax
import pytest

from tests.optim.problems import OPTIMIZERS, batches, drive, initial_params, make_step, with_sgd

SAMPLES = Path(__file__).with_name("4f1cd02-states.msgpack")


def fresh(name):
    return initial_params(), with_sgd(OPTIMIZERS[name]()).init(initial_params())


def advanced(name, carry, data):
    return drive(jax.jit(make_step(with_sgd(OPTIMIZERS[name]()))), *carry, data)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_released_state_continues(name):
    sample = flax.serialization.msgpack_restore(SAMPLES.read_bytes())[name]
    halfway, expected = (flax.serialization.from_bytes(fresh(name), saved) for saved in sample)
    chex.assert_trees_all_equal_shapes_and_dtypes(halfway, fresh(name))
    found = advanced(name, halfway, batches(10, seed=1))
    chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-5)


if __name__ == "__main__":
    samples = {}
    for name in OPTIMIZERS:
        halfway = advanced(name, fresh(name), batches(5))  # The caches are between refreshes.
        end = advanced(name, halfway, batches(10, seed=1))
        samples[name] = [flax.serialization.to_bytes(carry) for carry in (halfway, end)]
    SAMPLES.write_bytes(flax.serialization.msgpack_serialize(samples))
