import numpy as np
import pytest

from cflat_jax.data.dataset import Dataset, Split
from cflat_jax.data.order import class_order
from cflat_jax.data.sources.digits import load_digits
from cflat_jax.data.stream import StreamOptions, build_stream, split_into_tasks


def test_seed_1993_gives_the_literatures_orders():
    assert class_order(100, 1993)[:10].tolist() == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    assert class_order(200, 1993)[:10].tolist() == [168, 136, 51, 9, 183, 101, 171, 99, 42, 159]


@pytest.mark.parametrize(
    ("classes", "base", "increment", "spans"),
    [
        (6, 0, 2, [(0, 2), (2, 4), (4, 6)]),
        (7, 0, 3, [(0, 3), (3, 6), (6, 7)]),
        (10, 5, 2, [(0, 5), (5, 7), (7, 9), (9, 10)]),
        (4, 4, 9, [(0, 4)]),
    ],
)
def test_base_and_increment(classes, base, increment, spans):
    expected = tuple((number, *span) for number, span in enumerate(spans))
    assert split_into_tasks(classes, base, increment) == expected


def test_stream_relabels_sorts_and_takes_the_first_images():
    # Image i is the number i, and has label i mod 100.
    split = Split.of(np.arange(300), np.arange(300) % 100)
    dataset = Dataset(tuple(f"name{label}" for label in range(100)), split, split)
    options = StreamOptions(increment=2, max_classes=3, train_per_class=2, test_per_class=9)
    stream = build_stream(dataset, options)
    assert stream.class_order == (68, 56, 78)
    assert stream.class_names == ("name68", "name56", "name78")
    assert [stream.train.values(i) for i in range(6)] == [68, 168, 56, 156, 78, 178]
    assert stream.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert stream.test.labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_digits_are_split_without_overlap():
    digits = load_digits()
    train, test = (
        {s.image(i).tobytes() for i in range(len(s))} for s in (digits.train, digits.test)
    )
    assert (len(digits.train), len(digits.test)) == (1433, 364)
    assert not train & test
    assert digits.train.image(0).shape == (8, 8, 3)
    assert digits.class_names == tuple("0123456789")
