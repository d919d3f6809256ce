"""What a tree of image folders is taken to mean."""

import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import run
from tests.images import content, load, read, write_folder


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path, classes=3, train=2, test=1)


def test_labels_follow_sorted_names_and_litter_is_ignored(root):
    (root / "train/.ipynb_checkpoints").mkdir()
    (root / "test/__MACOSX").mkdir()
    for name in ("#recycle", "#snapshot", "@Recycle", "$Recycle.Bin"):
        shutil.copytree(root / "train/class00", root / "train" / name)
    for name in ("train/.DS_Store", "train/class01/._000.png", "train/class01/Thumbs.db"):
        (root / name).write_bytes(b"litter")
    dataset = load(root)
    assert dataset.class_names == ("class00", "class01", "class02")
    assert dataset.train.labels.tolist() == [0, 0, 1, 1, 2, 2]
    with Image.open(root / "train/class01/001.png") as expected:
        np.testing.assert_array_equal(dataset.train.image(3), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: shutil.rmtree(root / "train/class01"), "'class01' is in .*test but not in"),
        (
            lambda root: [shutil.rmtree(p) for p in (root / "train").iterdir()],
            "train has no images",
        ),
        (lambda root: (root / "train/class02/001.png").write_text("text"), "class02/001.png"),
    ],
)
def test_damage_is_named(root, damage, message):
    damage(root)
    with pytest.raises(ExperimentError, match=message):
        read(load(root).train)


def test_empty_class_folder_is_left_out_with_a_note(root):
    (root / "train/new").mkdir()
    dataset = load(root)
    assert "new" not in dataset.class_names
    assert "folders left out for having no images: train/new" in dataset.notes


def test_all_bad_files_are_named_and_can_be_skipped(root):
    bad = [*root.glob("*/class01/*"), root / "train/class02/001.png"]
    for file in bad:
        file.write_bytes(file.read_bytes()[:60])
    dataset = load(root)
    with pytest.raises(ExperimentError, match="--skip-unreadable") as error:
        read(dataset.train, dataset.test)
    skipped = load(root, skip_unreadable=True)
    assert all(str(file) in str(error.value) and str(file) in str(skipped.notes) for file in bad)
    assert skipped.class_names == ("class00", "class02")
    assert sum(map(len, read(skipped.train, skipped.test).splits)) == len(
        [*root.rglob("*.png")]
    ) - len(bad)


def test_large_splits_stay_on_disk_and_the_checksum_sees_one_pixel(root):
    split = load(root).train
    cached, streamed = (read(split, cache_bytes=n) for n in (1152, 1151))
    assert cached.splits[0].source is not split.source is streamed.splits[0].source
    assert streamed.checksums == cached.checksums
    pixels = split.image(5).copy()
    pixels[0, 0, 0] ^= 1
    Image.fromarray(pixels).save(root / "train/class02/001.png")
    assert read(split).checksums != cached.checksums


def test_folder_as_people_keep_it_reads_like_the_clean_one(root):
    expected = content(load(root))
    (root / "train/class00/more").mkdir()
    (root / "train/class00/001.png").rename(root / "train/class00/more/copy of 001.PNG")
    (root / "train/class00/more/loop").symlink_to(root / "train/class00")
    (root / "test/class01").rename(root / "test/CLASS01")
    for split, form in (("train", "NFD"), ("test", "NFC")):
        (root / split / "class02").rename(root / split / unicodedata.normalize(form, "éclair"))
    (root / "train").rename(root / "Train")
    (root / "test").rename(root / "VAL")
    dataset = load(root)
    assert content(dataset) == expected and dataset.class_names == ("class00", "class01", "éclair")


def test_folder_without_a_split_gets_a_seeded_and_stated_one(tmp_path):
    root = write_folder(tmp_path, classes=2, train=10) / "train"
    (root / "class00").rename(root / "train")
    first, again, other = (load(root, split_seed=seed) for seed in (0, 0, 1))
    assert content(first) == content(again) != content(other)
    assert first.test.labels.tolist() == [0, 0, 1, 1]
    assert sorted([*first.train.rows, *first.test.rows]) == list(range(20))
    assert "20% of each class" in first.notes[0]

    for file in sorted((root / "class01").iterdir())[1:]:
        file.unlink()
    with_a_single = load(root)
    assert with_a_single.train.labels.tolist() == [0] + [1] * 8
    assert with_a_single.test.labels.tolist() == [1, 1]


def plant(root, pattern, classes=("ant", "bee", "cat"), domains=("",), splits=("train", "test")):
    """Two images in each folder. Their one pixel tells the class, domain, split and number."""
    for c, d, s, n in np.ndindex(len(classes), len(domains), len(splits), 2):
        folder = root / pattern.format(c=classes[c], d=domains[d], s=splits[s])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), (c, d, 2 * s + n)).save(folder / f"{c}{s}{n}.png")
    return root


def planted(classes=3, domains=1):
    """What `content` should give."""
    numbers = list(np.ndindex(domains, classes, 2))
    return [[(c, [[[c, d, 2 * s + n]]]) for d, c, n in numbers] for s in (0, 1)]


SPELLINGS = [
    ("train", "test"),
    ("training_set", "test_set"),
    ("Training", "Validation"),
    ("seg_train", "seg_test"),
    ("trainset", "valset"),
    ("train data", "test data"),
    ("train2017", "val2017"),
    ("train", "dev"),
]


@settings(max_examples=60)
@given(
    wrapper=st.sampled_from(["", "archive/", "archive/My data (1)/images/"]),
    pattern=st.sampled_from(["{s}/{c}", "{s}/{s}/{c}", "{s}/{c}/images", "{c}/{s}"]),
    splits=st.sampled_from(SPELLINGS),
    domain_at=st.sampled_from([None, "{d}/", "{d}/images/"]),
    classes=st.sampled_from([("ant", "bee", "cat"), ("ship", "train", "truck")]),
)
def test_any_accepted_layout_gives_the_same_data(
    tmp_path_factory, wrapper, pattern, splits, domain_at, classes
):
    domains = ("art", "real") if domain_at else ("",)
    root = tmp_path_factory.mktemp("tree")
    plant(root, wrapper + (domain_at or "") + pattern, classes, domains, splits)
    dataset = load(root, by_domain=bool(domain_at))
    assert dataset.class_names == classes and content(dataset) == planted(3, len(domains))
    assert (dataset.domains.names if dataset.domains else ("",)) == domains


@pytest.mark.parametrize("pattern", ["{c}", "archive/{c}", "a/b/c/{c}", "train/{c}"])
@pytest.mark.parametrize("classes", [("ant", "bee", "cat"), ("cat", "test", "train")])
def test_wrapped_classes_without_a_split(tmp_path, pattern, classes):
    dataset = load(plant(tmp_path, pattern, classes))
    assert dataset.class_names == classes and dataset.was_split and not dataset.domains
    assert all(label == pixel[0][0][0] for side in content(dataset) for label, pixel in side)


@pytest.mark.parametrize("pattern", ["{d}/{c}", "{d}/images/{c}", "{s}/{d}/{c}"])
def test_tree_with_two_readings(tmp_path, pattern):
    plant(tmp_path, pattern, domains=("art", "real"))
    with pytest.raises(ExperimentError, match=r"art, real .* ant, bee, cat.*dil.*--layout classes"):
        load(tmp_path)
    assert load(tmp_path, layout="classes").class_names == ("art", "real")
    for dataset in (load(tmp_path, by_domain=True), load(tmp_path, layout="domains")):
        assert (dataset.class_names, dataset.domains.names) == (
            ("ant", "bee", "cat"),
            ("art", "real"),
        )
        for side, domains in zip(content(dataset), dataset.domains[1:], strict=True):
            assert [pixel[0][0][:2] for _, pixel in side] == [
                [label, domain] for (label, _), domain in zip(side, domains, strict=True)
            ]
            assert len({tuple(pixel[0][0][:2]) for _, pixel in side}) == 6


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("{s}", "no labels"), ("a/{s}", "no labels"), ("a/{s}/images", "single class, 'images'")],
)
def test_splits_without_labels_are_refused(tmp_path, pattern, message):
    with pytest.raises(ExperimentError, match=message):
        run(data=plant(tmp_path, pattern))


@pytest.mark.parametrize("pattern", ["{s}", "{s}/unknown"])
def test_unlabelled_test_images_are_left_out_and_said_to_be(tmp_path, pattern):
    plant(plant(tmp_path, "{s}/{c}", splits=["train"]), pattern, splits=["test"])
    (tmp_path / "train/ant/photo.MOV").write_bytes(b"")
    dataset = load(tmp_path)
    assert dataset.was_split and dataset.class_names == ("ant", "bee", "cat")
    assert "6 in test/" in dataset.notes[0] and dataset.notes[1].endswith(": 1 .mov")


def test_test_is_preferred_to_validation_and_equals_are_refused(tmp_path):
    plant(tmp_path, "{s}/{c}", splits=["a_train", "test", "val"])
    assert content(load(tmp_path)) == planted() and "6 in val/" in load(tmp_path).notes[1]
    plant(tmp_path, "{s}/{c}", splits=["b_train"])
    with pytest.raises(ExperimentError, match="both a_train and b_train"):
        load(tmp_path)


def test_letter_case_does_not_matter_in_domains(tmp_path):
    plant(tmp_path, "{d}/{s}/{c}", domains=("art", "real"))
    (tmp_path / "real/test/cat").rename(tmp_path / "real/test/Cat")
    assert content(load(tmp_path)) == planted(domains=2)


def test_classes_that_differ_only_in_case_stay_apart(tmp_path):
    assert load(plant(tmp_path, "{s}/{c}", ("A", "a"))).class_names == ("A", "a")


def test_run_says_what_it_understood(tmp_path, capsys):
    plant(tmp_path, "archive/{s}/{c}", splits=("training_set", "test_set"))
    results = run(data=tmp_path, method="simplecil", backbone="vit2", image_size=8)
    said = capsys.readouterr().err
    assert results.config["setting"] == "cil"
    assert "data: 3 classes (ant, bee, cat); 6 training and 6 test images" in said
    assert "archive/test_set/ant/ test" in said


def test_single_class_is_an_error(tmp_path):
    with pytest.raises(ExperimentError, match="has a single class"):
        run(data=plant(tmp_path, "archive/{c}", ["ant"]))


def test_cub_as_distributed(tmp_path):
    root = plant(tmp_path / "CUB_200_2011", "images/{c}")
    files = [file.relative_to(root / "images") for file in sorted(root.glob("images/*/*"))]
    (root / "images.txt").write_text("".join(f"{n} {f}\n" for n, f in enumerate(files, 1)))
    sides = (f"{n} {1 - int(file.name[1])}\n" for n, file in enumerate(files, 1))
    (root / "train_test_split.txt").write_text("".join(sides))
    dataset = load(tmp_path)
    assert content(dataset) == planted() and "the paper's" in dataset.notes[0]
