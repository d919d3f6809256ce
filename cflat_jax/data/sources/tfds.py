"""Labelled image data sets of tensorflow-datasets, read by index and without TensorFlow."""

import contextlib
import dataclasses
import importlib.util
import io
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from cflat_jax.data.dataset import Dataset, Domains, Split
from cflat_jax.data.images.files import decode
from cflat_jax.data.sources.arrays import image_array
from cflat_jax.errors import ExperimentError
from cflat_jax.progress import Progress
from cflat_jax.wording import extra

_FORMAT = "array_record"


def import_offline() -> Any:
    """Imports TFDS without its look-ups of Google's metadata server, bucket and index."""
    os.environ.setdefault("NO_GCE_CHECK", "true")
    try:
        import tensorflow_datasets
    except ImportError:
        raise ExperimentError(f"To read tfds: data, {extra('tfds')}.") from None
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tensorflow_datasets


def _feature(record: bytes, key: str) -> Any:
    """TFDS would parse an undecoded record with TensorFlow, although it has the schema itself."""
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature[key]


@dataclasses.dataclass(frozen=True)
class _Records:
    name: str
    source: Any
    key: str
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    """The reader opens its files on first use, and is not made for threads."""

    def __getitem__(self, index: int) -> np.ndarray:
        with self.lock:
            record = self.source[index]
        name = f"image {index} of {self.name}"
        if isinstance(record, dict):
            return image_array(record[self.key][None], name)[0]
        return decode(io.BytesIO(_feature(record, self.key).bytes_list.value[0]), name)


def load_tfds(name: str, data_dir: Path | None, progress: Progress) -> Dataset:
    """`name/a,b` takes the configurations a and b as domains."""
    base, _, listed = name.partition("/")
    if "," not in listed:
        names, train, test = _load(name, data_dir, progress)
        return _without_unused_labels(Dataset(names, train, test))

    configs = tuple(listed.split(","))
    names_by_domain, trains, tests = zip(
        *(_load(f"{base}/{config}", data_dir, progress) for config in configs), strict=True
    )
    if len(set(names_by_domain)) > 1 or None in tests:
        raise ExperimentError(f"The domains of tfds:{name} need the same classes and a test split.")
    membership = (np.repeat(np.arange(len(s)), [len(d) for d in s]) for s in (trains, tests))
    joined = Split.join(*trains), Split.join(*tests)
    return _without_unused_labels(
        Dataset(names_by_domain[0], *joined, Domains(configs, *membership))
    )


def _without_unused_labels(dataset: Dataset) -> Dataset:
    """ImageNet-R numbers its 200 classes among ImageNet's 1,000."""
    splits = [split for split in (dataset.train, dataset.test) if split is not None]
    used = np.unique(np.concatenate([split.labels for split in splits]))
    train, *test = (dataclasses.replace(s, labels=_ranks(used, s.labels)) for s in splits)
    names = tuple(dataset.class_names[label] for label in used)
    return Dataset(names, train, test[0] if test else None, dataset.domains)


def _ranks(used: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.searchsorted(used, labels).astype(np.int32)


def _load(
    name: str, data_dir: Path | None, progress: Progress
) -> tuple[tuple[str, ...], Split, Split | None]:
    tfds = import_offline()
    try:
        builder = _prepared_builder(tfds, name, data_dir)
        image, label = _feature_names(tfds, builder.info, name)

        def split(split_name: str) -> Split | None:
            # Undecoded, so that reading labels is quick and images go through our own decoder.
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            records = builder.as_data_source(split=split_name, deserialize_method=raw)
            labels = np.zeros(len(records), np.int32)
            with progress.bar(f"reading the labels of {split_name}", len(labels)) as advance:
                for index in range(len(labels)):
                    labels[index] = _feature(records[index], label).int64_list.value[0]
                    advance()
            if not isinstance(builder.info.features[image], tfds.features.Image):
                records = builder.as_data_source(split=split_name)  # A plain tensor of pixels.
            source = _Records(f"tfds:{name} ({split_name})", records, image)
            known = np.flatnonzero(labels >= 0)  # A competition's test split has -1 throughout.
            return Split(source, known, labels[known], known) if len(known) else None

        available = builder.info.splits
        order = [n for n in ("train", "test", "validation", "val") if n in available]
        found = filter(None, map(split, order or list(available)[:1]))
        train = next(found, None)
        if train is None:
            raise ExperimentError(f"tfds:{name} has no labelled images. Choose another data set.")
        test = next(found, None) if "train" in available else None
        return tuple(builder.info.features[label].names), train, test
    except (ExperimentError, MemoryError):
        raise
    except Exception as error:  # TFDS's errors share no narrower base.
        reason = str(error).strip().split("\n")[0]
        raise ExperimentError(
            f"Cannot load tfds:{name} ({type(error).__name__}: {reason}). Check the name and "
            "--data-dir."
        ) from None


def _has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _prepared_builder(tfds: Any, name: str, data_dir: Path | None) -> Any:
    from tensorflow_datasets.core import naming, read_only_builder

    if ":" in name.split("/")[0] and not name.split(":")[-1][:1].isdigit():
        raise ExperimentError(f"tfds:{name} is a community data set, which would run foreign code.")
    parsed, settings = naming.parse_builder_name_kwargs(name)
    try:
        builder = read_only_builder.builder_from_files(str(parsed), data_dir=data_dir, **settings)
    except tfds.core.DatasetNotFoundError:
        builder = tfds.builder(name, data_dir=data_dir, try_gcs=False, file_format=_FORMAT)
    if not builder.is_prepared():
        is_stock = type(builder).__module__.startswith("tensorflow_datasets.")
        if is_stock and not _has_tensorflow():
            raise ExperimentError(
                f"tfds:{name} is not prepared in {builder.data_dir_root}, and preparing needs "
                "TensorFlow. Point --data-dir to prepared data, or "
                f"{extra('tfds-prepare')}."
            )
        with contextlib.redirect_stdout(sys.stderr):
            settings = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=settings)
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise ExperimentError(
            f"{builder.data_dir} holds TFRecord files, which cannot be read by index. Choose "
            "another --data-dir, to have the data prepared there as ArrayRecord."
        )
    return builder


def _feature_names(tfds: Any, info: Any, name: str) -> tuple[str, str]:
    features = dict(info.features.items())
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]
    keys = [key for key in (*supervised, "image", "label", *features) if key in features]
    images = [k for k in keys if isinstance(features[k], tfds.features.Image) or k == "image"]
    labels = [k for k in keys if isinstance(features[k], tfds.features.ClassLabel)]
    if not (images and labels):
        raise ExperimentError(
            f"tfds:{name} needs an image and a class label, but has {', '.join(features)}."
        )
    return images[0], labels[0]
