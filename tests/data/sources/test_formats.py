"""Arrays, .npz, idx and CIFAR files, written here from the formats' own descriptions."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import struct
import tarfile
import threading
import zipfile

import numpy as np
import pytest

from cflat_jax.data.sources import cifar
from cflat_jax.errors import ExperimentError
from tests.images import content, load

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 32, 32, 3), np.uint8)
LABELS = np.array([1, 0, 1, 0, 1, 0, 1])
TRAIN, TEST = slice(5), slice(5, None)


def expected(images=IMAGES):
    pairs = list(zip(LABELS.tolist(), images.tolist(), strict=True))
    return [pairs[TRAIN], pairs[TEST]]


def keras(images=IMAGES, labels=LABELS):
    return (images[TRAIN], labels[TRAIN]), (images[TEST], labels[TEST])


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.astype(int),
        IMAGES / 255,
        IMAGES.astype(np.float32),
        IMAGES.astype(np.uint16) * 257,
        IMAGES.transpose(0, 3, 1, 2),
        np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], 3),
    ],
    ids=range(7),
)
def test_pixels_in_any_form(images):
    assert content(load(keras(images))) == expected()


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (LABELS[:, None] * 8 + 2, ("2", "10")),
        (np.array(["ant", "bee"])[LABELS], ("ant", "bee")),
        (np.array([b"ant", "éclair".encode()])[LABELS], ("ant", "éclair")),
    ],
)
def test_labels_in_any_form(labels, names):
    dataset = load(keras(labels=labels))
    assert content(dataset) == expected() and dataset.class_names == names


@pytest.mark.parametrize("missing", [None, np.nan, "", " "])
@pytest.mark.parametrize("known", ["ant", 1])
def test_missing_label_is_no_class(known, missing):
    with pytest.raises(ExperimentError, match=r"2 of the training labels are missing.*row 1\."):
        load((IMAGES[:5], [known, missing, known, missing, known]))


def test_whole_number_is_one_class_however_it_is_stored():
    labels = np.array([1, 1.0, "other", np.float32(1), "other"], object)
    assert load((IMAGES[:5], labels)).class_names == ("1", "other")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (keras(IMAGES / 127.5 - 1), "from -1 to 1.*--pixel-range"),
        (keras(IMAGES * np.nan), "not all finite"),
        (keras(IMAGES[..., :2]), r"shape \(5, 32, 32, 2\)"),
        (keras(labels=np.eye(2)[LABELS]), "not one-hot"),
        (([IMAGES[0], IMAGES[1, :9]], [0, 1]), "several shapes"),
        ((["a.png", "b.png"], [0, 1]), r"shape \(2,\)"),
        (keras(labels=LABELS / 2), "whole numbers"),
        ({"x_train": IMAGES}, "lacks the array y_train"),
        ({"pictures": IMAGES}, "x_train"),
        ({"images": IMAGES, "labels": LABELS, "class_names": ["one"]}, "must index"),
    ],
    ids=range(10),
)
def test_unusable_arrays(data, message):
    with pytest.raises(ExperimentError, match=message):
        content(load(data))


def test_lists_serve_as_tuples():
    assert content(load([list(pair) for pair in keras()])) == expected()
    assert content(load([list(IMAGES), LABELS.tolist()])) == content(load((IMAGES, LABELS)))


def test_npz(tmp_path):
    (x, y), (x_test, y_test), file = *keras(), tmp_path / "data.npz"
    np.savez_compressed(
        file, X_train=x, y_train=y, x_val=x_test, y_val=y_test, class_names=["é", "b"]
    )
    assert content(load(file)) == expected() and load(file).class_names == ("é", "b")
    np.savez(file, images=IMAGES, labels=LABELS)
    assert (len(load(file).train), len(load(file).test)) == (5, 2)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(ExperimentError, match="Cannot read"):
        load(file)


class Planted:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_runs_from_a_data_file(tmp_path):
    planted = Planted(tmp_path / "ran")
    np.savez(tmp_path / "data.npz", images=IMAGES, labels=np.array([planted] * 7))
    files = python_form(100, 2) | {"train": pickle.dumps({"data": planted})}
    refusals = {tmp_path / "data.npz": "labels .* holds Python objects"}
    refusals[write(tmp_path / "cifar", files)] = "Cannot read"
    for data, message in refusals.items():
        with pytest.raises(ExperimentError, match=message):
            load(data)
    assert not planted.path.exists()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def idx_files():
    grey, labels = IMAGES[..., 0], LABELS.astype(np.uint8)
    return {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(grey[TRAIN])),
        "train-labels-idx1-ubyte": idx(labels[TRAIN]),
        "t10k-images.idx3-ubyte": idx(grey[TEST]),
        "t10k-labels-idx1-ubyte.gz": gzip.compress(idx(labels[TEST])),
    }


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        if data is not None:
            (folder / name).write_bytes(data)
    return folder


def test_idx(tmp_path):
    (tmp_path / "MNIST").mkdir()
    for data in (write(tmp_path / "MNIST/raw", idx_files()), tmp_path):
        assert content(load(data)) == expected(IMAGES[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "lacks its t10k-images"),
        (idx(IMAGES[TEST, ..., 0])[:-1], "does not fit"),
        (b"<html>", "no idx file"),
        (b"\0\0\x08\xff" + b"\xff" * 1020, "255 axes"),
        (struct.pack(">HBB3I", 0, 8, 3, 10**6, 1000, 1000), "beyond its limit"),
    ],
    ids=range(5),
)
def test_damaged_idx(tmp_path, data, message):
    with pytest.raises(ExperimentError, match=message):
        load(write(tmp_path, idx_files() | {"t10k-images.idx3-ubyte": data}))


def test_archive_that_expands_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr("cflat_jax.data.limits._ALWAYS_ALLOWED_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", bytes(2**23))
    (tmp_path / "a.tar.gz").write_bytes(packed({"train.bin": bytes(2**23)}))
    for name in ("a.npz", "a.tar.gz"):
        with pytest.raises(ExperimentError, match="expands to 8 MiB"):
            load(tmp_path / name)


ROWS = IMAGES.transpose(0, 3, 1, 2).reshape(7, -1)


def parts(classes):
    if classes == 100:
        return {"train": TRAIN, "test": TEST}
    return {f"data_batch_{n + 1}": slice(n, n + 1) for n in range(5)} | {"test_batch": TEST}


def binary_form(classes):
    coarse = [np.full(7, 9)] if classes == 100 else []
    records = np.column_stack([*coarse, LABELS, ROWS]).astype(np.uint8)
    names = "fine_label_names.txt" if classes == 100 else "batches.meta.txt"
    files = {f"{name}.bin": records[rows].tobytes() for name, rows in parts(classes).items()}
    return files | {names: b"ant\r\nbee\n\n"}


def python_form(classes, protocol):
    fine, dump = "fine_" * (classes == 100), functools.partial(pickle.dumps, protocol=protocol)
    files = {
        name: dump({b"data": ROWS[rows].copy(), f"{fine}labels".encode(): LABELS[rows].tolist()})
        for name, rows in parts(classes).items()
    }
    meta = dump({f"{fine}label_names".encode(): [b"ant", b"bee"]})
    return files | {"meta" if fine else "batches.meta": meta}


def packed(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_cifar_on_disk(tmp_path, classes, protocol):
    files = python_form(classes, protocol) if protocol else binary_form(classes)
    folder = write(tmp_path / cifar.RELEASES[f"cifar{classes}"].on_disk[bool(protocol)], files)
    (archive := tmp_path / "any.tar.gz").write_bytes(packed(files))
    by_name = load(f"cifar{classes}", data_dir=tmp_path)
    for dataset in (by_name, load(folder), load(tmp_path), load(archive)):
        assert content(dataset) == expected() and dataset.class_names == ("ant", "bee")


def test_array_as_python_2_pickled_it():
    """The published files are such: their strings are bytes, and NumPy's module is `core`."""
    pickled = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff"
        b"\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfetbs."
    )
    assert cifar.load_dictionary(pickled)["data"].tolist() == [[7, 254]]


@pytest.mark.parametrize(
    ("pickled", "message"),
    [(b"\x80\x04}r\xff\xff\xff\x7f.", "more objects"), (b"\x80\x05\x96" + b"\1" * 8, "remain")],
    ids=["memo", "length"],
)
def test_pickle_cannot_claim_memory_that_it_does_not_fill(pickled, message):
    with pytest.raises(ValueError, match=message):
        cifar.load_dictionary(pickled)


@pytest.mark.parametrize(
    ("data", "message"), [(None, "'test.bin' is missing"), (b"1", "truncated")]
)
def test_damaged_cifar(tmp_path, data, message):
    with pytest.raises(ExperimentError, match=message):
        load(write(tmp_path, binary_form(100) | {"test.bin": data}))


def test_download_is_checked_and_happens_once(tmp_path, monkeypatch):
    archive = packed(binary_form(100))
    answers = [archive[:-5], None, archive]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.pop(0)
            self.send_response(200 if answer else 503)
            self.end_headers()
            self.wfile.write(answer or b"")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/cifar-100-binary.tar.gz"
        release = cifar.Release(url, hashlib.sha256(archive).hexdigest(), ())
        monkeypatch.setitem(cifar.RELEASES, "cifar100", release)
        for message in ("does not match", "503"):
            with pytest.raises(ExperimentError, match=message):
                load("cifar100", data_dir=tmp_path)
            assert not any(tmp_path.iterdir())
        load("cifar100", data_dir=tmp_path)
        server.shutdown()
    assert content(load("cifar100", data_dir=tmp_path)) == expected()
