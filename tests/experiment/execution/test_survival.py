"""Runs that are killed, interrupted, changed, damaged or out of disk. All are iCaRL with Turbo."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import struct
import subprocess
import time
from unittest import mock

import filelock
import numpy as np
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from cflat_jax.backends import Backend
from cflat_jax.cli import main
from cflat_jax.experiment import ExperimentError, Results, predict, run
from cflat_jax.storage import checkpoints
from cflat_jax.training.timer import CheckpointTimer
from tests.images import write_folder
from tests.runs import as_on_an_accelerator, curves, losses, saved_checksums
from tests.tiny import COMMAND

# With a low trigger and a short interval, caches and moments matter within these few steps.
# A higher rate would amplify the rounding in which two backends differ.
OPTIONS = {"backbone": "resnet4", "epochs": 3, "batch_size": 8, "lr": 0.03, "trigger": 0, "k": 3}
OPTIONS["k_growth"] = 0


def flags(data, out, *more):
    pairs = (f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items())
    return ["run", *pairs, "--data", str(data), "--out", str(out), *more]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("colours"), classes=6)


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    run(data=data, out=out, tensorboard=True, **OPTIONS)
    return out


def interrupt(data, out, *more):
    """By Ctrl-C during the sixteenth step, within the second epoch of the second task."""
    is_due, calls = CheckpointTimer.is_due, []

    def press_ctrl_c(timer):
        calls.append(None)
        if len(calls) == 16:
            signal.raise_signal(signal.SIGINT)
        return is_due(timer)

    with (
        mock.patch.object(CheckpointTimer, "is_due", press_ctrl_c),
        mock.patch("cflat_jax.training.loop.CHUNK_SECONDS", 0),
    ):
        assert main(flags(data, out, *more)) == 130
    return out


@pytest.fixture(scope="module")
def interrupted(data, tmp_path_factory):
    return interrupt(data, tmp_path_factory.mktemp("interrupted"))


@pytest.fixture
def stopped(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "stopped")


def assert_same_run(out, whole):
    assert Results.load(out).accuracy_matrix == Results.load(whole).accuracy_matrix
    assert saved_checksums(out) == saved_checksums(whole)
    assert curves(out) == curves(whole)


@pytest.mark.slow
@pytest.mark.parametrize(("feed", "in_a_save"), [("device", True), ("host", False)])
def test_sigkill_in_training_and_in_a_save(feed, in_a_save, data, whole, tmp_path):
    out = tmp_path / "killed"
    command = [*COMMAND, *flags(data, out, "--resume", "--feed", feed, "--checkpoint-seconds=0")]

    def is_time():
        has_begun = any(int(path.name) >= 12 for path in checkpoints.listed(out))
        return has_begun and any(out.glob("checkpoints/*tmp*")) == in_a_save

    with subprocess.Popen(command) as process:
        while process.poll() is None and not is_time():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (out / "results.json").exists()
    assert run(out=out, resume=True).feed == feed
    assert_same_run(out, whole)


@pytest.mark.parametrize("feed", ["device", "host"])
def test_ctrl_c_saves_the_step_and_resume_needs_no_other_option(
    feed, data, whole, tmp_path, capsys
):
    handler = signal.getsignal(signal.SIGINT)
    stopped = interrupt(data, tmp_path, "--feed", feed)
    assert main(["run", "--resume", "--out", str(stopped)]) == 0
    assert signal.getsignal(signal.SIGINT) == handler
    assert "after 1 task and 7 steps" in capsys.readouterr().err
    assert_same_run(stopped, whole)
    assert run(out=stopped, resume=True) == Results.load(stopped)


def test_changes_are_refused_but_moved_data_is_not(stopped, whole, data, tmp_path):
    before, moved = checkpoints.listed(stopped), shutil.copytree(data, tmp_path / "moved")
    with pytest.raises(ExperimentError, match="--resume or --overwrite"):
        run(data=data, out=stopped, **OPTIONS)
    with pytest.raises(ExperimentError, match="started with --k 3, not 4"):
        run(data=data, out=stopped, resume=True, **OPTIONS | {"k": 4})
    Image.new("RGB", (8, 8)).save(moved / "train/class03/007.png")
    with pytest.raises(ExperimentError, match="other data"):
        run(data=moved, out=stopped, resume=True, **OPTIONS)
    assert checkpoints.listed(stopped) == before

    shutil.copy(data / "train/class03/007.png", moved / "train/class03")
    run(data=moved, out=stopped, resume=True, image_cache=0, **OPTIONS)
    assert_same_run(stopped, whole)


def test_resumed_run_keeps_its_feed_while_it_can(stopped, whole, data, monkeypatch, capsys):
    with pytest.raises(ExperimentError, match="started with --feed device, not host"):
        run(data=data, out=stopped, resume=True, feed="host", **OPTIONS)
    monkeypatch.setattr(Backend, "image_room", lambda _: 1000)
    assert run(out=stopped, resume=True).feed == "host"
    assert "goes on with --feed host" in capsys.readouterr().err
    assert_same_run(stopped, whole)


def test_second_process_is_refused(stopped):
    with filelock.FileLock(stopped / ".lock"), pytest.raises(ExperimentError, match="Another pro"):
        run(out=stopped, resume=True)


def largest_file(checkpoint):
    return max(filter(os.path.isfile, checkpoint.glob("arrays/**/*")), key=os.path.getsize)


def flip_a_bit(checkpoint):
    content = bytearray(largest_file(checkpoint).read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(checkpoint).write_bytes(content)


def alter_the_history(checkpoint):
    index = checkpoint / "checkpoint.json"
    index.write_text(index.read_text().replace('"steps": 7', '"steps": 8'))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        alter_the_history,
        lambda checkpoint: largest_file(checkpoint).write_bytes(b""),
        lambda checkpoint: shutil.rmtree(checkpoint / "arrays"),
    ],
)
def test_damaged_checkpoint_gives_way_to_the_one_before(stopped, whole, damage, capsys):
    damage(checkpoints.listed(stopped)[0])
    run(out=stopped, resume=True, progress=False)
    assert "000002 is damaged" in capsys.readouterr().err
    assert_same_run(stopped, whole)


def test_no_whole_checkpoint_is_an_error_and_overwrite_starts_again(stopped, whole, data):
    for checkpoint in (before := checkpoints.listed(stopped)):
        flip_a_bit(checkpoint)
    with pytest.raises(ExperimentError, match=r"damaged.*--overwrite"):
        run(out=stopped, resume=True)
    assert checkpoints.listed(stopped) == before
    run(data=data, out=stopped, overwrite=True, **OPTIONS)
    assert_same_run(stopped, whole)


def test_checkpoint_of_a_later_version_is_not_taken_for_damaged(stopped):
    index = checkpoints.listed(stopped)[0] / "checkpoint.json"
    index.write_text(index.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(ExperimentError, match="upgrade"):
        run(out=stopped, resume=True)


def test_full_disk(stopped, whole):
    """The system itself refuses the write, through a limit on the size of files."""
    before, limits, save = (
        checkpoints.listed(stopped),
        resource.getrlimit(resource.RLIMIT_FSIZE),
        checkpoints.save,
    )

    def save_without_room(*arguments, **keywords):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8_000, limits[1]))
        try:
            return save(*arguments, **keywords)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        mock.patch.object(checkpoints, "save", save_without_room),
        pytest.raises(ExperimentError, match=r"File too large.*make room"),
    ):
        run(out=stopped, resume=True)
    assert checkpoints.listed(stopped) == before
    run(out=stopped, resume=True)
    assert_same_run(stopped, whole)


def test_divergence_leaves_only_finite_checkpoints(data, tmp_path):
    options = OPTIONS | {"first_weight_decay": 0, "weight_decay": 1e30, "checkpoint_seconds": 0}
    with pytest.raises(ExperimentError, match="diverged in task 2"):
        run(data=data, out=tmp_path, **options)
    assert len(predict(tmp_path, data / "test/class00/000.png")) == 1


def test_curves(whole):
    rows, results = curves(whole), Results.load(whole)
    assert [row["accuracy"] for row in rows if "accuracy" in row] == results.stage_accuracy
    epochs = [row for row in rows if "loss" in row]
    assert [row["steps"] for row in epochs] == [3, 6, 9, 15, 21, 27, 36, 45, 54]
    last_epochs = [a for a, b in itertools.pairwise(rows) if "accuracy" in b]
    assert results.final_loss == [row["loss"] for row in last_epochs]
    assert epochs[-1]["grad_evals"] == results.grad_evals and epochs[2]["loss"] < epochs[0]["loss"]

    (file,), logged = whole.glob("tensorboard/*"), []
    records = file.read_bytes()
    while records:  # Each has its length, a checksum, an event and another checksum.
        (length,) = struct.unpack("<Q", records[:8])
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        logged += [value.simple_value for value in event.summary.value if value.tag == "loss"]
    assert logged == pytest.approx(losses(whole))


@pytest.mark.slow
def test_predict_command_in_a_new_process(whole, data):
    folders = sorted(data.glob("test/*"))
    command = [*COMMAND, "predict", whole, *folders]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    pairs = [line.split("\t") for line in printed.splitlines()]
    right = sum(f"/{name}/" in path for path, name, _ in pairs)
    assert len(pairs) == 24 and round(100 * right / 24, 2) == Results.load(whole).last


def test_predict_takes_paths_pillow_images_and_arrays(whole, stopped, data, capsys):
    file = data / "test/class02/000.png"
    image = Image.open(file)
    assert len(set(predict(whole, [file, str(file), image, np.asarray(image) / 255]))) == 1
    with pytest.raises(ExperimentError, match=r"missing\.png"):
        predict(whole, [file, "missing.png"])
    assert predict(stopped, file)[0] in Results.load(whole).class_names[:2]
    assert "only 1 of its 3 tasks" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("first", ["cpu", "accelerator"])
def test_run_moves_to_another_kind_of_device_within_a_task(first, data, whole, tmp_path, capsys):
    """The accelerator's backend runs on the CPU here."""
    backends = {"cpu": contextlib.nullcontext(), "accelerator": as_on_an_accelerator()}
    with backends.pop(first):
        interrupt(data, tmp_path)
    with backends.popitem()[1]:
        moved = run(out=tmp_path, resume=True)
    assert "after 1 task and 7 steps" in capsys.readouterr().err
    assert moved.grad_evals == Results.load(whole).grad_evals
    np.testing.assert_allclose(losses(tmp_path), losses(whole), rtol=1e-5)
