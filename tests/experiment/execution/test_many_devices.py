"""Several devices, and several processes, against one. And bfloat16 against float32."""

import contextlib
import os
import socket
import subprocess
import time
from unittest import mock

import jax
import numpy as np
import pytest

from cflat_jax.backends import Backend
from cflat_jax.experiment import Results, predict, run
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.storage import checkpoints
from tests.images import write_folder
from tests.runs import losses
from tests.tiny import COMMAND

pytestmark = pytest.mark.slow
# A batch of 6 does not divide among 4 devices, and the 14 images of a task leave a short one.
OPTIONS = {"backbone": "resnet4", "epochs": 2, "batch_size": 6, "lr": 0.01, "trigger": 0, "k": 2}
OPTIONS["refresh"] = "age"  # So that every task, however short, measures and reuses.
WIDE = OPTIONS | {"backbone": "vit-wide", "image_size": 8, "method": "icarl", "lr": 1e-3}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("colours"), train=7, test=5)


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    run(data=data, out=(out := tmp_path_factory.mktemp("alone")), **OPTIONS)
    return out


def assert_matches(out, alone, devices):
    ours, theirs = Results.load(out), Results.load(alone)
    assert (ours.num_devices, theirs.num_devices) == (devices, 1)
    assert (ours.accuracy_matrix, ours.grad_evals) == (theirs.accuracy_matrix, theirs.grad_evals)
    assert ours.nearest_mean == theirs.nearest_mean
    np.testing.assert_allclose(losses(out), losses(alone), rtol=1e-3)


@contextlib.contextmanager
def two_processes(data, out, options, *more, environment=os.environ, devices=1):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [*COMMAND, "run", "--data", data, "--out", out, *more]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command += ["--coordinator", address, "--num-processes", "2", "--process-id"]
    environment = {**environment, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    processes = [
        subprocess.Popen([*command, number], env=environment, stdout=subprocess.PIPE, text=True)
        for number in "01"
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("feed", ["device", "host"])
def test_four_devices(feed, data, alone, tmp_path):
    with jax.default_device(None):
        run(data=data, out=tmp_path, feed=feed, **OPTIONS)
    assert_matches(tmp_path, alone, jax.device_count())
    files = sorted(data.glob("test/*/*"))
    assert predict(tmp_path, files) == predict(alone, files)


@pytest.mark.parametrize("method", ["derpp", "ewc"])
def test_extras_and_gradient_passes_on_four_devices(method, data, tmp_path):
    options = OPTIONS | {"method": method, "backbone": "vit1", "image_size": 8}
    options |= {"data": data, "optimizer": "vanilla", "base_optimizer": "sgd"}
    run(out=tmp_path / "alone", **options)
    with jax.default_device(None):
        run(out=tmp_path / "four", **options)
    assert_matches(tmp_path / "four", tmp_path / "alone", jax.device_count())


@pytest.mark.parametrize(
    "changes",
    [
        {"feed": "host"},
        {
            "feed": "device",
            "method": "ease",
            "backbone": "vit2",
            "optimizer": "vanilla",
            "image_size": 8,
            "augment": "resized-crop",
        },
    ],
    ids=lambda changes: changes["feed"],
)
def test_two_processes_on_loopback(changes, data, tmp_path):
    options, alone, tmp_path = OPTIONS | changes, tmp_path / "alone", tmp_path / "two"
    run(data=data, out=alone, **options)
    with two_processes(data, tmp_path, options) as processes:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert ["Saved in" in text for text in printed] == [True, False]
    assert_matches(tmp_path, alone, 2)


@pytest.fixture(scope="module")
def wide_alone(data, tmp_path_factory):
    run(data=data, out=(out := tmp_path_factory.mktemp("wide")), **WIDE)
    return out


@pytest.mark.parametrize("changes", [{}, {"share": 0.5, "shards": 2, "batch_size": 8}], ids=str)
def test_split_weights_give_one_devices_result_in_less_memory(changes, data, tmp_path):
    alone = run(data=data, out=tmp_path / "alone", **WIDE | changes)
    with jax.default_device(None):
        split = run(data=data, out=tmp_path / "split", split_weights=True, **WIDE | changes)
    assert_matches(tmp_path / "split", tmp_path / "alone", jax.device_count())
    assert split.step_bytes < 0.5 * alone.step_bytes
    files = sorted(data.glob("test/*/*"))
    assert predict(tmp_path / "split", files) == predict(tmp_path / "alone", files)


@pytest.mark.parametrize("splits_first", [True, False])
def test_checkpoint_opens_on_another_number_of_devices(splits_first, data, wide_alone, tmp_path):
    def stop(row):
        if (row["task"], row.get("epoch")) == (1, 1):
            raise KeyboardInterrupt

    def go_on(splits, callback):
        with jax.default_device(None if splits else jax.devices()[0]):
            saving = {"out": tmp_path, "resume": True, "checkpoint_seconds": 0}
            return run(data=data, split_weights=splits, callback=callback, **WIDE | saving)

    with pytest.raises(KeyboardInterrupt):
        go_on(splits_first, stop)
    resumed = []
    go_on(not splits_first, resumed.append)
    assert (resumed[0]["task"], resumed[0]["epoch"]) == (1, 1)
    assert_matches(tmp_path, wide_alone, 1 if splits_first else jax.device_count())


def test_two_hosts_split_the_weights_among_their_own_devices(data, wide_alone, tmp_path):
    more = "--split-weights", "--checkpoint-seconds=0"
    with two_processes(data, tmp_path, WIDE, *more, devices=2) as processes:
        assert [process.wait(300) for process in processes] == [0, 0]
    assert_matches(tmp_path, wide_alone, 4)


@pytest.mark.parametrize(
    ("backbone", "gibibytes", "splits"),
    [
        ("vit-large", 16, True),
        ("vit-large", 30, True),
        ("vit-large", 60, False),
        ("vit-large", 80, False),
        ("vit-base", 11, False),
        ("resnet18", 16, False),
    ],
)
def test_weights_are_split_where_they_crowd_a_device(backbone, gibibytes, splits, data):
    with (
        jax.default_device(None),
        mock.patch.object(Backend, "memory", return_value=gibibytes << 30),
    ):
        plan = Planner(None, Progress(False)).plan({"data": data, "backbone": backbone})
    assert plan.backend.devices.splits_weights == splits


def test_signal_to_one_process_saves_and_stops_both_and_a_second_run_goes_on(data, tmp_path):
    options = {"backbone": "resnet4", "method": "finetune", "epochs": 10**5, "lr": 1e-3}
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    out = tmp_path / "out"
    curves = out / "curves.jsonl"
    for saved in (1, 2):
        rows = curves.read_text().count("\n") if curves.exists() else 0
        with two_processes(data, out, options, "--resume", environment=environment) as processes:
            while not curves.exists() or curves.read_text().count("\n") <= rows:
                assert [process.poll() for process in processes] == [None, None]
                time.sleep(0.1)
            processes[1].terminate()
            assert [process.wait(120) for process in processes] == [130, 130]
        assert len(checkpoints.listed(out)) == saved
    assert not (tmp_path / "cache/cflat_jax").exists()


@pytest.mark.parametrize("backbone", ["resnet4", "vit2"])
def test_bfloat16_computes_nearly_the_same_with_float32_weights(data, tmp_path, backbone):
    options = OPTIONS | {"backbone": backbone, "optimizer": "vanilla", "max_classes": 2, "lr": 1e-3}
    for precision in ("float32", "bfloat16"):
        run(data=data, out=tmp_path / precision, precision=precision, image_size=8, **options)
    exact, rounded = losses(tmp_path / "float32"), losses(tmp_path / "bfloat16")
    assert 1e-5 < np.abs(np.subtract(exact, rounded)).max() < 0.05
    (index,) = tmp_path.glob("bfloat16/checkpoints/*/checkpoint.json")
    assert "float32" in index.read_text() and "bfloat16" not in index.read_text()
