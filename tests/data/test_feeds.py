"""What reaches the network, through either feed."""

import itertools
import threading
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from cflat_jax.backends import Devices
from cflat_jax.data.batches import Epochs
from cflat_jax.data.dataset import Split
from cflat_jax.data.feeds import DeviceFeed, HostFeed
from cflat_jax.data.images.pipeline import Pipeline
from tests.images import read

NOISE = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
ONE = Devices()
either_feed = pytest.mark.parametrize("kind", [HostFeed, DeviceFeed])


def feed_of(kind, images, augment="cifar", size=8, devices=ONE, **options):
    pipeline = Pipeline(
        image_size=size, augment=augment, mean=(0.2, 0.4, 0.6), std=(0.1, 0.2, 0.4), **options
    )
    (split,) = read(Split.of(images, np.arange(len(images)))).splits
    return kind(split, pipeline, devices)


def training(feed, epochs, skip=0):
    """All steps in one batch, with a leading axis."""
    blocks = feed.blocks(epochs, skip)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: epochs.steps - skip], *blocks)


def centres(feed):
    """Test views, in pixels again."""
    (batch,) = feed.in_order(np.arange(len(feed.split)), len(feed.split))
    return np.round((np.asarray(batch.images) * (0.1, 0.2, 0.4) + (0.2, 0.4, 0.6)) * 255)


def views(augment, size, image, count):
    epochs = Epochs(np.zeros(count, int), min(count, 100), seed=(0,))
    return np.concatenate(training(feed_of(HostFeed, [image], augment, size), epochs).images)


@either_feed
def test_normalisation(kind):
    (batch,) = feed_of(kind, [np.full((8, 8, 3), 255, np.uint8)]).in_order(np.arange(1), 1)
    np.testing.assert_allclose(batch.images, np.broadcast_to([8, 3, 1], (1, 8, 8, 3)), rtol=1e-6)


def test_cifar_augmentation_shifts_flips_and_brightens():
    image = np.zeros((32, 32, 3), np.uint8)
    image[16, 6] = 100, 100, 250
    augmented = views("cifar", 32, image, 3000)
    _, rows, columns = np.nonzero(augmented[..., 0])
    positions = itertools.product(range(12, 21), [*range(2, 11), *range(21, 30)])
    assert set(zip(rows, columns, strict=True)) == set(positions)
    red, _, blue = augmented.max((1, 2)).T
    assert (red.min(), red.max(), blue.max()) == (75, 124, 255)
    assert blue.min() >= 188  # Clipped, not wrapped around.


def test_shift_neither_flips_nor_brightens():
    image = np.zeros((8, 8, 3), np.uint8)
    image[4, 1] = 100
    augmented = views("shift", 8, image, 100)
    assert set(np.nonzero(augmented)[2]) == {0, 1, 2}
    assert set(np.unique(augmented)) == {0, 100}


def test_resized_crop_covers_its_range_of_areas_and_shapes():
    rows, columns = np.mgrid[:200, :200]
    image = np.stack([rows, columns, rows], -1).astype(np.uint8)
    height, width, _ = np.ptp(views("resized-crop", 200, image, 300), (1, 2)).T + 1.0
    area, aspect = height * width / 200**2, width / height
    assert 0.048 < area.min() < 0.07 and area.max() > 0.9
    assert 0.73 < aspect.min() < 0.77 and 1.3 < aspect.max() < 1.37
    assert views("resized-crop", 8, np.zeros((2, 900, 3), np.uint8), 1).shape == (1, 8, 8, 3)


@either_feed
@pytest.mark.parametrize(
    ("augment", "shape"), [("resized-crop", (256, 300)), ("cifar", (224, 240))]
)
def test_test_view_is_the_centre(kind, augment, shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    top, left = (shape[0] - 224) // 2, (shape[1] - 224) // 2
    expected = image[top : top + 224, left : left + 224]
    np.testing.assert_array_equal(centres(feed_of(kind, [image], augment, 224))[0], expected)


def assert_nearly_equal(ours, pillows, kernel):
    """As the manual states. Bilinear weights are simple fractions, so they often give a pixel
    of exactly n + 1/2, where the last bit of a weight decides."""
    gaps = np.abs(np.subtract(ours, pillows, dtype=float))
    assert gaps.max() <= 2 and (gaps > 0).mean() < {"bicubic": 0.01, "bilinear": 0.03}[kernel]


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_device_enlarges_as_pillow_does(interpolation):
    feed = feed_of(DeviceFeed, NOISE, "none", 50, interpolation=interpolation)
    kernel = Image.Resampling[interpolation.upper()]
    assert feed.stored.shape == NOISE.shape
    expected = [Image.fromarray(image).resize((50, 50), kernel) for image in NOISE]
    assert_nearly_equal(centres(feed), expected, interpolation)


@pytest.mark.parametrize("augment", ["cifar", "shift", "none"])
def test_feeds_are_identical_where_nothing_is_resized(augment):
    epochs = Epochs(np.arange(10), 4, 2, (0,))
    host, device = (training(feed_of(k, NOISE, augment), epochs) for k in (HostFeed, DeviceFeed))
    chex.assert_trees_all_equal(host, device)


@pytest.mark.parametrize(
    ("augment", "size"), [("resized-crop", 16), ("resized-crop", 70), ("cifar", 16), ("cifar", 70)]
)
def test_feeds_agree_on_images_of_many_sizes(augment, size):
    rng = np.random.default_rng(0)
    shapes = [(60, 45), (31, 64), (5, 50), (16, 16), (1, 1), (47, 47)]
    images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    host, device = (feed_of(kind, images, augment, size) for kind in (HostFeed, DeviceFeed))
    epochs = Epochs(np.arange(6), 6, 5, (0,))
    kernel = host.pipeline.kernel(training=True)
    assert_nearly_equal(training(device, epochs).images, training(host, epochs).images, kernel)
    assert_nearly_equal(centres(device), centres(host), "bicubic")


@either_feed
def test_epoch_has_each_image_once_and_pads_the_last_batch(kind):
    images, labels, valid, *_ = training(feed_of(kind, NOISE), Epochs(np.arange(2, 12), 4, 1, (0,)))
    assert valid.sum(1).tolist() == [4, 4, 2] and images.shape == (3, 4, 8, 8, 3)
    assert sorted(labels[valid]) == list(range(2, 12))


def test_batches_follow_from_the_seed():
    feed = feed_of(HostFeed, NOISE)
    first, again, other = (training(feed, Epochs(np.arange(12), 4, 1, (0, e))) for e in (0, 0, 1))
    chex.assert_trees_all_equal(first, again)
    assert first.labels[0].tolist() != other.labels[0].tolist()


@either_feed
def test_skipping_and_shorter_blocks_land_on_the_same_batches(kind, monkeypatch):
    feed, epochs = feed_of(kind, NOISE), Epochs(np.arange(10), 4, 3, (0,))
    whole = training(feed, epochs)
    monkeypatch.setattr("cflat_jax.data.feeds._BLOCK_STEPS", 2)
    chex.assert_trees_all_equal(training(feed, epochs, 4), jax.tree.map(lambda x: x[4:], whole))
    assert len(whole.labels) == 9 and whole.labels[0].tolist() != whole.labels[3].tolist()


def cpus(count):
    return Devices(jax.sharding.Mesh(jax.devices("cpu")[:count], ("batch",)))


def test_hosts_read_only_their_own_rows_of_the_same_batch():
    class Counted(list):
        def __getitem__(self, index):
            self.append(index)
            return NOISE[index]

    whole, epochs, parts = feed_of(HostFeed, NOISE), Epochs(np.arange(4), 4, 1, (0,)), []
    for host in range(2):
        with mock.patch.multiple(jax, process_count=lambda: 2, process_index=lambda h=host: h):
            rows = cpus(2).own_rows(4)
        own = HostFeed(Split.of(read := Counted(), np.arange(12)), whole.pipeline, ONE)
        with mock.patch.object(Devices, "own_rows", return_value=rows):
            parts.append(training(own, epochs).images)
        assert len(read) == 2
    np.testing.assert_array_equal(np.concatenate(parts, 1), training(whole, epochs).images)


@either_feed
def test_batch_is_padded_to_a_multiple_of_the_devices(kind):
    batches = list(feed_of(kind, NOISE, devices=cpus(3)).in_order(np.arange(5), 4))
    assert [batch.valid.tolist() for batch in batches] == [[1, 1, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0]]
    assert [len(shard.data) for shard in batches[0].images.addressable_shards] == [2, 2, 2]


def test_bright_crop_varies_the_brightness_by_a_quarter():
    levels = views("bright-crop", 4, np.full((8, 8, 3), 100, np.uint8), 300)
    assert (levels.min(), levels.max()) == (75, 124)


@either_feed
def test_a_test_view_can_keep_the_whole_image(kind):
    whole = feed_of(kind, NOISE, "resized-crop", test_crop_share=1)
    np.testing.assert_array_equal(centres(whole), NOISE)


def test_a_single_batch_is_decoded_on_all_cores(monkeypatch):
    """Each of the four threads waits for the others, which a lone one would do in vain."""
    meeting = threading.Barrier(4, timeout=30)

    class Waiting:
        def __getitem__(self, index):
            meeting.wait()
            return np.full((4, 4, 3), index, np.uint8)

    for module in ("feeds", "reading"):
        monkeypatch.setattr(f"cflat_jax.data.{module}.usable_cores", lambda: 4)
    split = Split.of(Waiting(), np.zeros(8))
    pipeline = Pipeline(image_size=4, augment="none", mean=(0, 0, 0), std=(1, 1, 1))
    (block,) = HostFeed(split, pipeline, Devices()).blocks(Epochs(np.arange(8), 8))
    assert block.images[0, :, 0, 0, 0].tolist() == list(range(8))
