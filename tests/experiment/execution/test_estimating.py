"""A dry run on a clock that only steps and passes move, so that the right answer is known."""

import itertools

import flax.linen as nn
import numpy as np
import pytest

from cflat_jax.backends.cpu import CpuBackend
from cflat_jax.cli import main
from cflat_jax.experiment import compare, run
from cflat_jax.training import inference, loop
from tests.images import write_folder
from tests.runs import saved_checksums


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(64)(x)


def vectors(per_class):
    labels = np.repeat(np.arange(4), per_class)
    return np.random.default_rng(per_class).normal(size=(len(labels), 512)).astype("f"), labels


OPTIONS = {"data": (vectors(100), vectors(40)), "backbone": Dense(), "increment": 2}
OPTIONS |= {"batch_size": 10, "eval_batch_size": 10, "epochs": 3, "lr": 0.001, "progress": False}


@pytest.fixture
def clock(monkeypatch):
    """A gradient takes a second, and a batch that is only read takes a quarter."""
    now = [0.0]
    ticks = itertools.count()
    reports, each = loop._reports, inference.Reader.each

    def timed_reports(*arguments):
        found = reports(*arguments)
        now[0] += sum(report["grad_evals"] for report in found)
        return found

    def timed_each(*arguments):
        for taken in each(*arguments):
            now[0] += 0.25
            yield taken

    monkeypatch.setattr("time.perf_counter", lambda: now[0] + 1e-9 * next(ticks))
    monkeypatch.setattr(loop, "_reports", timed_reports)
    monkeypatch.setattr(inference.Reader, "each", timed_each)
    return now


@pytest.mark.parametrize(
    "options",
    [
        {"method": "icarl"},
        {"method": "finetune", "optimizer": "cflat"},
        {"method": "finetune", "optimizer": "looksam", "k": 4},
        {"method": "er-ace", "hide_tasks": True, "epochs": 1},
        {"method": "fecam"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_estimate_is_what_the_run_takes(options, clock):
    planned = run(dry_run=True, **OPTIONS | options)
    spent = clock[0]
    results = run(**OPTIONS | options)
    real = clock[0] - spent
    assert planned.seconds == pytest.approx(real, rel=0.01)
    assert planned.steps == results.steps and spent < real / 3


def test_disk_is_that_of_the_finished_folder(tmp_path):
    options = OPTIONS | {"method": "finetune", "out": tmp_path / "run"}
    planned = run(dry_run=True, **options)
    assert not [*tmp_path.iterdir()]
    run(**options)
    sizes = [file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()]
    assert planned.disk_bytes == pytest.approx(sum(sizes), rel=0.3)
    assert run(dry_run=True, resume=True, **options).is_finished


def test_stopped_run_costs_what_is_left(clock, tmp_path):
    def stop(row):
        if row["task"] == 1:
            raise KeyboardInterrupt

    options = OPTIONS | {"method": "finetune", "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        run(callback=stop, **options)
    assert run(dry_run=True, resume=True, **options).seconds == pytest.approx(60 + 16 / 4)


def test_comparison_samples_only_two_repeats(clock):
    options = OPTIONS | {"method": "fecam", "optimizers": "vanilla", "dry_run": True}
    compare(seeds=2, **options)
    spent = clock[0]
    planned = compare(seeds=5, **options).planned
    assert [round(each.seconds) for each in planned] == [(400 + 160) / 10 / 4] * 5
    assert clock[0] == 2 * spent


def test_long_run_says_its_cost_and_ends_as_it_would_have(monkeypatch, tmp_path, capsys):
    data = write_folder(tmp_path / "data", patterned=True)
    options = {"data": data, "method": "simplecil", "backbone": "vit1", "image_size": 8}
    options |= {"eval_batch_size": 2, "increment": 2}
    run(out=tmp_path / "short", **options)
    assert "expect about" not in capsys.readouterr().err
    monkeypatch.setattr(CpuBackend, "long_work", 0)
    monkeypatch.setattr("cflat_jax.training.sampling._SECONDS_OF_READING", 1e-9)
    run(out=tmp_path / "long", **options)
    said = capsys.readouterr().err
    assert "expect about" in said and "no GPU or TPU" in said
    assert saved_checksums(tmp_path / "long") == saved_checksums(tmp_path / "short")


@pytest.mark.usefixtures("nothing_timed")
def test_command_prints_a_row_for_each_optimizer(capsys):
    assert main(["run", "--optimizer", "turbo", "--dry-run"]) == 0
    assert "Memory" in capsys.readouterr().out
    assert main(["compare", "--optimizers", "vanilla,turbo", "--seeds", "2", "--dry-run"]) == 0
    assert "All with turbo" in capsys.readouterr().out
