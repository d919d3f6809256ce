import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from cflat_jax.data.folder import load_folder
from cflat_jax.data.image_files import decode
from cflat_jax.data.reading import read_through
from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.errors import ExperimentError
from cflat_jax.progress import Progress
from tests.images import content, write_folder


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path, classes=3, train=2, test=1)


def test_labels_follow_sorted_names_and_litter_is_ignored(root):
    (root / "train/.ipynb_checkpoints").mkdir()
    (root / "test/__MACOSX").mkdir()
    for name in ("train/.DS_Store", "train/class01/._000.png", "train/class01/Thumbs.db"):
        (root / name).write_bytes(b"litter")
    dataset = load_folder(root)
    assert dataset.class_names == ("class00", "class01", "class02")
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    with Image.open(root / "train/class01/001.png") as expected:
        np.testing.assert_array_equal(dataset.train.image(3), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "test"), "no test folder"),
        (lambda root: shutil.rmtree(root / "test/class01"), "'class01' is in .*train but not in"),
        (lambda root: (root / "test/class02/000.png").unlink(), "class02 has no images"),
        (lambda root: [shutil.rmtree(p) for p in (root / "train").iterdir()], "no class folders"),
        (lambda root: (root / "train/class02/001.png").write_text("text"), "class02/001.png"),
    ],
)
def test_damage_is_named(root, damage, message):
    damage(root)
    with pytest.raises(ExperimentError, match=message):
        read_through(load_folder(root).train, 0, lambda: None)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_colour_modes_become_rgb(tmp_path, mode):
    if mode == "I;16":
        image = Image.fromarray(np.full((2, 3), 102 * 257, np.uint16))
    else:
        image = Image.new("RGB", (3, 2), (102, 102, 102)).convert(mode)
    image.save(tmp_path / "grey.tiff")
    np.testing.assert_array_equal(decode(tmp_path / "grey.tiff"), np.full((2, 3, 3), 102))


def test_exif_rotation_is_applied(tmp_path):
    pixels, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise to view.
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(decode(tmp_path / "turned.png"), np.rot90(pixels, -1))


def test_transparency_shows_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert decode(tmp_path / "a.png")[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_huge_image_is_refused_by_its_header(root, side):
    file = root / "train/class00/000.png"
    png = bytearray(file.read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    file.write_bytes(png)
    with pytest.raises(ExperimentError, match="over 160,000,000 pixels"):
        decode(file)


def test_large_splits_stay_on_disk_and_the_checksum_sees_one_pixel(root):
    split = load_folder(root).train
    (cached, checksum), streamed = (read_through(split, n, lambda: None) for n in (1152, 1151))
    assert cached.source is not split.source and streamed[0].source is split.source
    assert streamed[1] == checksum
    pixels = split.image(5).copy()
    pixels[0, 0, 0] ^= 1
    Image.fromarray(pixels).save(root / "train/class02/001.png")
    assert read_through(split, 0, lambda: None)[1] != checksum


def test_folder_as_people_keep_it_reads_like_the_clean_one(root):
    expected = content(load_folder(root))
    (root / "train/class00/more").mkdir()
    (root / "train/class00/001.png").rename(root / "train/class00/more/copy of 001.PNG")
    (root / "train/class00/more/loop").symlink_to(root / "train/class00")
    (root / "test/class01").rename(root / "test/CLASS01")
    for split, form in (("train", "NFD"), ("test", "NFC")):
        (root / split / "class02").rename(root / split / unicodedata.normalize(form, "éclair"))
    (root / "train").rename(root / "Train")
    (root / "test").rename(root / "VAL")
    dataset = load_folder(root)
    assert content(dataset) == expected and dataset.class_names == ("class00", "class01", "éclair")


def test_folder_without_a_split_gets_a_seeded_and_stated_one(tmp_path, capsys):
    root = write_folder(tmp_path, classes=2, train=10) / "train"
    (root / "class00").rename(root / "train")
    first, again, other = (
        load_dataset(SourceOptions(data=root, split_seed=seed), Progress()) for seed in (0, 0, 1)
    )
    assert content(first) == content(again) != content(other)
    assert first.test.labels.tolist() == [0, 0, 1, 1]
    assert sorted([*first.train.rows, *first.test.rows]) == list(range(20))
    assert "20% of each class" in capsys.readouterr().err

    for file in sorted((root / "class01").iterdir())[1:]:
        file.unlink()
    with pytest.raises(ExperimentError, match="'class01' has one image"):
        load_dataset(SourceOptions(data=root), Progress())
