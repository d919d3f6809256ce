"""Image files and arrays of any depth, and the rule for their scale."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from cflat_jax.data.dataset import Split
from cflat_jax.data.images import files
from cflat_jax.data.images import files as image_files
from cflat_jax.data.images.pipeline import Pipeline
from cflat_jax.data.images.pixels import Scale
from cflat_jax.data.images.views import cut_on_host
from cflat_jax.data.sources.tree import Tree
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import predict, run
from cflat_jax.storage.old_formats.rules import AlwaysOnWhite
from tests.images import content, load, read

INPUTS = Path(__file__).with_name("inputs")
RAMP = np.asarray(Image.open(INPUTS / "ramp.png").convert("RGB"))


def pictures(source, count, pixel_range=None):
    (split,) = read(Split.of(source, np.zeros(count)), pixel_range=pixel_range).splits
    return np.stack([split.image(index) for index in range(count)])


def decode(file, pixel_range=None):
    return pictures(image_files.ImageFiles([file]), 1, pixel_range)[0]


@pytest.mark.parametrize("name", ["ramp-float-0-1.tif", "ramp-int32.tif", "ramp-8-bits-in-16.png"])
def test_deep_file_on_a_usual_scale(name):
    np.testing.assert_array_equal(decode(INPUTS / name), RAMP)


def test_twelve_bits_need_one_option():
    with pytest.raises(ExperimentError, match=r"very dark.*--pixel-range"):
        decode(INPUTS / "ramp-12-bits-in-16.png")
    found = decode(INPUTS / "ramp-12-bits-in-16.png", (0, 4095))
    np.testing.assert_allclose(found, RAMP.astype(int), atol=1)  # The file holds 16 times RAMP.


def test_lossy_files():
    np.testing.assert_allclose(decode(INPUTS / "ramp.avif"), RAMP.astype(int), atol=8)
    stored = np.asarray(Image.open(INPUTS / "ramp-odd-exif.jpg").convert("RGB"))
    np.testing.assert_array_equal(decode(INPUTS / "ramp-odd-exif.jpg"), np.rot90(stored, -1))


def test_one_pixel_just_over_1_changes_nothing():
    arrays = dict(np.load(INPUTS / "one-pixel-over-1.npz"))
    clean = {k: np.round(v * 255).astype(np.uint8) if v.ndim > 1 else v for k, v in arrays.items()}
    assert content(load(INPUTS / "one-pixel-over-1.npz")) == content(load(clean))


def test_long_strip_takes_little_memory():
    image = decode(INPUTS / "long-strip.png")
    pipeline = Pipeline(image_size=224, augment="none", mean=(0, 0, 0), std=(1, 1, 1))
    window = pipeline.centre(np.array(image.shape[:2]))
    assert window.resized.prod() <= 17 * 224**2
    square = cut_on_host(image, window, 224, "bicubic")
    np.testing.assert_array_equal(square, np.broadcast_to(image[0, 100_000], (224, 224, 3)))


def write_deep_colour_png(file, values):
    """Pillow cannot."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + parts)


ENCODINGS = [  # A type, the values of black and white, and the file's ending or None for arrays.
    *((np.uint8, (0, 255), ending) for ending in (None, "png", "bmp", "tif", "pgm", "gif")),
    *((np.uint16, (0, w), end) for w in (255, 4095, 65535) for end in (None, "png", "tif", "rgb")),
    *((np.int32, span, end) for span in ((0, 255), (-1000, 3000)) for end in (None, "tif")),
    *((np.float32, span, end) for span in ((0, 1), (0, 255), (-1, 1)) for end in (None, "tif")),
    (np.float16, (0, 1), None),
]


@pytest.mark.parametrize(("kind", "span", "ending"), ENCODINGS)
@given(seed=st.integers(0, 99))
@settings(max_examples=2)
def test_any_lossless_encoding_gives_the_same_pictures(tmp_path_factory, kind, span, ending, seed):
    """One image is dark and one black, so a guess for each image would go wrong."""
    grey = np.random.default_rng(seed).integers(0, 256, (30, 3, 2))
    grey[0], grey[1] = grey[0] % 2, 0
    values = span[0] + grey / 255 * (span[1] - span[0])
    values = (values if np.issubdtype(kind, np.floating) else values.round()).astype(kind)
    source, folder = values[..., None], tmp_path_factory.mktemp("encoded")
    if ending:
        source = image_files.ImageFiles([folder / f"{n}.{ending}" for n in range(30)])
        for file, image in zip(source.paths, values, strict=True):
            if ending == "rgb":
                write_deep_colour_png(file, np.dstack([image] * 3))
            else:
                Image.fromarray(image).save(file)
    is_usual = span in ((0, 1), (0, 255), (0, 65535))
    if not is_usual:
        with pytest.raises(ExperimentError, match="--pixel-range"):
            pictures(source, 30)
    found = pictures(source, 30, None if is_usual else span)
    np.testing.assert_array_equal(found, np.stack([grey] * 3, -1))


def test_splits_on_two_scales_are_refused():
    images = np.random.default_rng(0).random((8, 2, 2))
    with pytest.raises(ExperimentError, match="smaller scale"):
        content(load(((images * 255, np.arange(8) % 2), (images[:2], [0, 1]))))


def test_predict_uses_the_scale_of_training(tmp_path, capsys):
    labels = np.repeat(["dark", "light"], 10)
    options = {"method": "simplecil", "backbone": "vit2", "image_size": 8, "overwrite": True}

    def trained(dark, light, **more):
        images = np.repeat([dark, light], 10)[:, None, None] * np.ones((8, 8))
        run(data=(images, labels), out=tmp_path, **options | more)
        return lambda level, **more: predict(tmp_path, [np.full((8, 8), level)], **more)[0]

    classify = trained(10.0, 240.0)
    assert (classify(0.95), classify(0.95, pixel_range="0,1")) == ("dark", "light")
    with pytest.raises(ExperimentError, match="the run took 0 to 255"):
        classify(4000.0)
    classify = trained(-900.0, 2500.0, pixel_range="-1000,3000")
    assert [classify(level) for level in (-2000.0, 1.0, 2000.0)] == ["dark", "dark", "light"]
    assert "black at -1000 and white at 3000" in capsys.readouterr().err


def test_masks_in_eight_bits_get_a_warning(capsys):
    data = (np.arange(8)[:, None, None] % 2 * np.ones((8, 8))).astype(np.uint8), np.arange(8) % 2
    run(data=data, method="simplecil", backbone="vit2", image_size=8, progress=False)
    assert "nearly black" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_colour_modes_become_rgb(tmp_path, mode):
    if mode == "I;16":
        image = Image.fromarray(np.full((2, 3), 102 * 257, np.uint16))
    else:
        image = Image.new("RGB", (3, 2), (102, 102, 102)).convert(mode)
    image.save(tmp_path / "grey.tiff")
    np.testing.assert_array_equal(decode(tmp_path / "grey.tiff"), np.full((2, 3, 3), 102))


@pytest.mark.parametrize("ending", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(tmp_path, ending, orientation):
    pixels, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file := tmp_path / f"turned.{ending}", exif=exif)
    np.testing.assert_array_equal(decode(file), ImageOps.exif_transpose(Image.open(file)))


def test_transparency_shows_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert decode(tmp_path / "a.png")[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_huge_image_is_refused_by_its_header(tmp_path, side):
    file, png = tmp_path / "huge.png", bytearray((INPUTS / "ramp.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    file.write_bytes(png)
    with pytest.raises(ExperimentError, match="over 160,000,000 pixels"):
        decode(file)


@pytest.mark.parametrize(("shape", "ground"), [(255, 0), (240, 0), (200, 255), (0, 255)])
def test_shape_on_a_transparent_ground_stays_visible(shape, ground):
    image = np.full((4, 4, 4), 255, np.uint8) * np.uint8([1, 1, 1, 0])
    image[1, 1] = shape, shape, shape, 255
    seen = Scale().rgb(image)
    assert (seen[1, 1, 0], seen[0, 0, 0]) == (shape, ground)
    assert AlwaysOnWhite().rgb(image)[0, 0, 0] == 255


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_1.jpg"])
def test_heic_is_read_upright_or_its_extra_is_named(name, tmp_path, monkeypatch):
    """As a phone saves it: on its side, with the turn in both the container and the EXIF."""
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:, :32, 0] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(stored)).save(tmp_path / name, exif=exif.tobytes())
    assert [path for _, path in Tree.of(tmp_path).images] == [str(tmp_path / name)]
    upright = files.decode(tmp_path / name)
    assert upright.shape == (64, 32, 3) and upright[5, 5, 0] > 240 > 15 > upright[60, 5, 0]

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ExperimentError, match=r"HEIC image.*\[heic\]"):
        files.decode(tmp_path / name)


@pytest.mark.parametrize("level", [0, 12])
def test_dark_fourth_band_is_named(level):
    images = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 4), np.uint8)
    images[..., 3] = level
    with pytest.raises(ExperimentError, match=r"all be blank.*row 0.*fourth band is dark"):
        read(load((images, np.arange(10) % 2)).train)


@pytest.mark.parametrize(
    ("curve", "stored", "expected"),
    [
        (16, (126, 84, 68), (220, 40, 40)),
        (16, (148,) * 3, (255,) * 3),
        (18, (191,) * 3, (255,) * 3),
    ],
)
def test_heic_of_high_dynamic_range_has_its_colours(curve, stored, expected, tmp_path):
    """BT.2408 puts white at 58% of PQ's signal, and at 75% of HLG's."""
    profile = {"color_primaries": 9, "transfer_characteristics": curve, "matrix_coefficients": 9}
    image = pillow_heif.from_pillow(Image.new("RGB", (64, 64), stored))
    image.save(tmp_path / "hdr.heic", quality=-1, chroma=444, full_range_flag=1, **profile)
    np.testing.assert_allclose(files.decode(tmp_path / "hdr.heic")[32, 32], expected, atol=8)
