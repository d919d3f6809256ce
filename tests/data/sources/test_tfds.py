"""Through the real tensorflow-datasets, on data sets that it prepares here without TensorFlow."""

import io
import socket

import numpy as np
import pytest
from PIL import Image

from cflat_jax.data.sources import SourceOptions, load_dataset
from cflat_jax.data.sources.tfds import import_offline
from cflat_jax.errors import ExperimentError
from cflat_jax.experiment import run
from cflat_jax.progress import Progress

tfds = import_offline()


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    attempts = []

    def refuse(*address):
        attempts.append(address)
        raise OSError("The tests are offline.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def encoded(label, mode):
    """A grey level that tells the label."""
    buffer = io.BytesIO()
    Image.new("RGB", (10, 8), (label % 256,) * 3).convert(mode).save(buffer, "JPEG", quality=100)
    return buffer.getvalue()


def prepare(folder, name, splits, configs=(), classes=3, labelled=True):
    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config) for config in configs]  # noqa: RUF012

        def _info(self):
            names = [f"kind {number}" for number in range(classes)]
            label = tfds.features.ClassLabel(names=names) if labelled else np.int64
            features = tfds.features.FeaturesDict({"picture": tfds.features.Image(), "y": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {split: self._generate_examples(labels) for split, labels in splits.items()}

        def _generate_examples(self, labels):
            for key, label in enumerate(labels):
                yield key, {"picture": encoded(label, ("RGB", "L", "CMYK")[key % 3]), "y": label}

    Builder.name = name
    for config in configs or [None]:
        builder = Builder(data_dir=folder, config=config, file_format="array_record")
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )


def load(name, folder):
    return load_dataset(SourceOptions(data=f"tfds:{name}", data_dir=folder), Progress(False))


def assert_images_fit_their_names(dataset):
    for split in (dataset.train, dataset.test):
        for index, label in enumerate(split.labels):
            level = int(dataset.class_names[label].split()[1]) % 256
            np.testing.assert_allclose(split.image(index), np.full((8, 10, 3), level), atol=1)


def test_unlabelled_test_split_gives_way_to_validation(tmp_path):
    splits = {"train": [0, 100, 200] * 4, "test": [-1] * 5, "validation": [0, 100, 200]}
    prepare(tmp_path, "toy", splits, classes=201)
    dataset = load("toy", tmp_path)
    assert (len(dataset.train), len(dataset.test), dataset.was_split) == (12, 3, False)
    assert_images_fit_their_names(dataset)
    options = {"method": "simplecil", "backbone": "vit-micro", "image_size": 8, "image_cache": 0}
    assert run(data="tfds:toy", data_dir=tmp_path, progress=False, **options).last == 100


def test_only_a_test_split_with_sparse_labels_like_imagenet_r(tmp_path):
    prepare(tmp_path, "imagenet_r", {"test": [30, 999] * 10}, classes=1000)
    dataset = load("imagenet_r", tmp_path)
    assert dataset.class_names == ("kind 30", "kind 999")
    assert sorted(dataset.test.labels) == [0, 0, 1, 1] and len(dataset.train) == 16
    assert_images_fit_their_names(dataset)


def test_configurations_as_domains(tmp_path):
    prepare(tmp_path, "styles", {"train": [0, 90] * 2, "test": [0, 90]}, ("real", "sketch"), 91)
    dataset = load("styles/sketch,real", tmp_path)
    assert dataset.domains.names == ("sketch", "real")
    assert dataset.domains.test.tolist() == [0, 0, 1, 1]
    assert_images_fit_their_names(dataset)
    assert load("styles/sketch", tmp_path).domains is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar100", "needs TensorFlow.*tfds-prepare"),
        ("no_such_set", "Check the name"),
        ("huggingface:mnist", "community"),
        ("numbers", "needs an image and a class label"),
    ],
)
def test_refusals(tmp_path, name, message, monkeypatch):
    monkeypatch.setattr("cflat_jax.data.sources.tfds._has_tensorflow", lambda: False)
    prepare(tmp_path, "numbers", {"train": [1]}, labelled=False)
    with pytest.raises(ExperimentError, match=message):
        load(name, tmp_path)
