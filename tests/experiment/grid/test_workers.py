"""Many runs at once: in threads, in processes, and on a Dask cluster on loopback."""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from cflat_jax import cli
from cflat_jax.experiment import compare
from cflat_jax.experiment.grid.workers import gpu_environment
from tests.experiment.grid.test_grid import SMALL
from tests.runs import losses

GRID = SMALL | {"method": "replay", "optimizers": "vanilla,sam", "seeds": 2, "checkpoints": True}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return compare(out=(out := tmp_path_factory.mktemp("alone")), **GRID), out


def assert_same(found, out, alone):
    for label, runs in found.runs.items():
        for ours, name in zip(runs, found.arms[label].folders, strict=True):
            theirs = alone[0].runs[label][ours.config["seed"]]
            assert (ours.accuracy_matrix, ours.grad_evals) == (
                theirs.accuracy_matrix,
                theirs.grad_evals,
            )
            assert losses(out / name) == pytest.approx(losses(alone[1] / name), rel=1e-5)


def dying_once(marker):
    """In the second task of one run, after the first has been saved."""

    def callback(row):
        if (row["run"], row["task"]) == ("sam/seed-0", 1) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)

    return callback


def test_any_executor(alone, tmp_path):
    seen = []
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        found = compare(out=tmp_path, executor=threads, callback=seen.append, **GRID)
    assert not found.failures and len(seen) == 4 * 6
    assert_same(found, tmp_path, alone)


@pytest.mark.slow
def test_killed_process_takes_only_its_own_run(alone, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    out = tmp_path / "out"
    found = compare(out=out, workers=2, callback=dying_once(tmp_path / "died"), **GRID)
    (failure,) = found.failures
    assert failure.run == "sam/seed-0" and "killed" in failure.message
    assert_same(compare(out=out, resume=True, **GRID), out, alone)


@contextlib.contextmanager
def dask_cluster(tmp_path, workers):
    """Yields its address and its processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [
        "worker",
        address,
        "--nthreads",
        "1",
        "--memory-limit",
        "0",
        "--no-nanny",
        "--local-directory",
        tmp_path,
    ]
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        "PYTHONPATH": str(Path(__file__).parents[3]),
    }
    with contextlib.ExitStack() as stack, (log := tmp_path / "log").open("w") as file:
        processes = []
        for words in (["scheduler", "--port", str(port)], *[worker] * workers):
            command = [sys.executable, "-m", "dask", *words, *local]
            process = subprocess.Popen(command, env=environment, stderr=file, cwd=tmp_path)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while log.read_text().count("Registered to") < workers:
            assert all(process.poll() is None for process in processes), log.read_text()
            time.sleep(0.1)
        yield address, processes


@pytest.mark.slow
def test_dask_cluster_loses_a_worker(alone, tmp_path):
    with dask_cluster(tmp_path, workers=2) as (address, processes):
        out, marker = tmp_path / "out", tmp_path / "died"
        found = compare(out=out, scheduler=address, callback=dying_once(marker), **GRID)
        assert [p.pid for p in processes if p.poll() is not None] == [int(marker.read_text())]
    assert not found.failures and [len(runs) for runs in found.runs.values()] == [2, 2]
    assert_same(found, out, alone)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ("4,5,6,7", [("4,7", "0.750"), ("5", "0.750"), ("6", "0.750")]),
        ("4,5", [("4", "0.375"), ("5", "0.750"), ("4", "0.375")]),
        ("4", [("4", "0.250")] * 3),
    ],
)
def test_three_workers_share_out_the_gpus(gpus, expected):
    found = [tuple(gpu_environment(gpus.split(","), slot, 3).values()) for slot in range(3)]
    assert found == expected


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_users_share_of_the_memory_stands(name, monkeypatch):
    monkeypatch.setenv(name, "0.2")
    assert gpu_environment(["0"], 0, 2) == {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("words", "preallocates"),
    [
        ("reproduce table7", "false"),
        ("compare --scheduler tcp://127.0.0.1:1", "false"),
        ("reproduce table1", None),
    ],
)
def test_process_that_only_plans_starts_jax_without_taking_the_gpu(
    words, preallocates, monkeypatch
):
    def first_start():
        raise SystemExit(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))

    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setattr(jax, "default_backend", first_start)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    with pytest.raises(SystemExit) as started:
        cli.main(words.split())
    assert started.value.code == preallocates
