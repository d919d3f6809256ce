import numpy as np

from cflat_jax.methods.core.reservoir import Reservoir


def test_draws_and_writes_follow_a_buffer_that_is_kept_step_by_step():
    batches = np.arange(200).reshape(50, 4)
    batches[::3, 3] = -1
    end, (drawn, slots) = Reservoir.empty().through(batches, 6, np.random.default_rng(0))
    held = {}
    for step, batch in enumerate(batches):
        first, second = (draw[step][draw[step] >= 0].tolist() for draw in drawn)
        assert first == [held[slot] for slot in slots.read[step] if slot >= 0]
        assert len({*first}) == len({*second} & {*held.values()}) == min(4, len(held))
        written = [(s, i) for s, i in zip(slots.written[step], batch, strict=True) if s >= 0]
        assert len(dict(written)) == len(written)
        held |= written
    assert end.images.tolist() == [held[slot] for slot in range(6)] and end.offers == 183


def test_every_offer_is_as_likely_to_stay():
    rng, counts = np.random.default_rng(0), np.zeros(24)
    for _ in range(1000):
        reservoir = Reservoir.empty()
        for task in np.arange(24).reshape(2, 3, 4):
            reservoir, _ = reservoir.through(task, 6, rng)
        counts[reservoir.images] += 1
    # A quarter stay, and 4 standard deviations are 55.
    assert np.abs(counts - 250).max() < 55
