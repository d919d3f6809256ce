"""Whole runs. They share their shapes where they can, and with them their compiled steps."""

import json
import os
import shutil
import subprocess

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, ExperimentError, Results, compare, run
from cflat_jax.training.loop import Loop
from tests.images import write_folder
from tests.runs import curves
from tests.tiny import COMMAND

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]
SMALL = {"max_classes": 6, "train_per_class": 80, "epochs": 4, "progress": False}
FLAGS = ["--max-classes", "6", "--train-per-class", "80", "--epochs", "4"]


@pytest.fixture(scope="module")
def compared(tmp_path_factory, optimised):
    out = tmp_path_factory.mktemp("comparison")
    return compare(optimizers=["vanilla", "turbo"], seeds=2, k=2, out=out, **SMALL), out


def test_memory_prevents_the_forgetting_of_fine_tuning(compared):
    finetune, replay = (run(method=m, optimizer="vanilla", **SMALL) for m in ("finetune", "replay"))
    assert finetune.nearest_mean is None
    assert finetune.stage_accuracy[0] > 90 and finetune.forgetting > 30
    for results in (replay, *(runs[0] for runs in compared[0].runs.values())):
        assert results.last > 80 and results.nearest_mean.last > 80
        assert results.forgetting < 20
        assert min(row[-1] for row in results.accuracy_matrix) > 80


def test_comparison_is_saved_whole(compared):
    comparison, out = compared
    assert Comparison.load(out) == comparison
    assert Results.load(out / "turbo/seed-1") == comparison.runs["turbo"][1]
    with Image.open(out / "comparison.png") as plot:
        assert np.asarray(plot).std() > 10


def test_results_file(compared):
    saved = json.loads((compared[1] / "turbo/seed-0/results.json").read_text())
    assert saved["format_version"] == 2
    assert saved["class_order"] == [4, 2, 7, 6, 0, 3]
    assert [len(row) for row in saved["accuracy_matrix"]] == [1, 2, 3]
    assert saved["avg"] == pytest.approx(np.mean(saved["stage_accuracy"]), abs=0.0051)
    assert saved["last"] == saved["stage_accuracy"][-1]
    # 160 new images a task, and 120 exemplars after the first.
    assert (saved["images"], saved["steps"]) == (4 * (160 + 280 + 280), 4 * (5 + 9 + 9))
    assert 1 < saved["grad_evals_per_step"] == saved["grad_evals"] / saved["steps"] < 2
    assert saved["images_per_second"] == saved["images"] / saved["train_seconds"]
    parts = [saved[f"{part}_seconds"] for part in ("train", "compile", "eval")]
    assert min(parts) > 0 and sum(parts) < saved["wall_seconds"]
    # Seven convolutions, their norms, and a head for six classes.
    kernels = 9 * (3 * 16 + 2 * 16 * 16 + 16 * 32 + 32 * 32 + 32 * 64 + 64 * 64)
    size = kernels + 2 * (3 * 16 + 2 * 32 + 2 * 64) + 6 * 65
    assert saved["total_parameters"] == saved["trained_parameters"] == size
    # In float32: the weights, the momentum and two caches at least.
    assert 4 * 4 * size < saved["step_bytes"] < saved["peak_device_bytes"]
    assert (saved["config"]["feed"], saved["feed"]) == ("auto", "device")
    assert saved["versions"].keys() >= {"cflat_jax", "jax", "flax", "optax"}


def test_saved_configuration_repeats_a_compared_run(compared):
    first, second = compared[0].runs["turbo"]
    repeated = run(**second.config, progress=False)
    assert (repeated.accuracy_matrix, repeated.grad_evals) == (
        second.accuracy_matrix,
        second.grad_evals,
    )
    assert first.accuracy_matrix != second.accuracy_matrix


def test_turbo_that_never_fires_is_vanilla(tmp_path, monkeypatch):
    """The two are different programs, whose rounding differs and grows. So the inputs are compared
    bit for bit, and the results in the first epoch."""
    loop, inputs = Loop.run, []

    def watched(self, program, phase, carry, advance):
        if int(self.problem.task.number) == 0:
            blocks = list(self.feed.blocks(self.epochs))
            inputs.append(jax.tree.map(np.array, (carry.params, carry.stats, blocks)))
        return loop(self, program, phase, carry, advance)

    monkeypatch.setattr(Loop, "run", watched)
    options = {"optimizers": "vanilla,turbo", "trigger": 1000, "diagnose": "trace"}
    assert compare(out=tmp_path, **options, **SMALL).runs["turbo"][0].grad_evals_per_step == 1
    chex.assert_trees_all_equal(*inputs)
    losses = (
        curves(tmp_path / name / "seed-0")[0]["trace"]["loss"] for name in ("vanilla", "turbo")
    )
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_run_command_prints_saves_and_never_overwrites_silently(compared, tmp_path, capsys):
    command = ["run", *FLAGS, "--optimizer", "vanilla", "--beta", "0.5", "--out", str(tmp_path)]
    assert main(command) == 0
    printed, results = capsys.readouterr(), Results.load(tmp_path)
    assert results.accuracy_matrix == compared[0].runs["vanilla"][0].accuracy_matrix
    assert f"{results.avg:.2f}" in printed.out and "Nearest mean" in printed.out
    assert "task 3/3" in printed.err and "do not use --beta" in printed.err

    assert main([*command, "--seed", "1"]) == 2
    assert "--overwrite" in capsys.readouterr().err and Results.load(tmp_path) == results
    assert main([*command, "--seed", "1", "--overwrite", "--quiet"]) == 0
    assert Results.load(tmp_path).config["seed"] == 1 and not capsys.readouterr().err


def test_compare_command_with_bars(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["compare", *FLAGS, "--optimizers", "vanilla,turbo", "--seeds", "2"]) == 0
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("vanilla", "turbo", "Grads/step", "Images/s", "±"))
    assert "━" in printed.err
    assert len(list(tmp_path.glob("runs/compare-*/*/seed-*/results.json"))) == 4


def test_image_folder_with_uneven_tasks_in_a_new_process(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("JAX_", "XLA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = write_folder(tmp_path / "my [images]", classes=6, train=24)
    options = "--backbone resnet4 --optimizer turbo --base-classes 3 --increment 2 --augment none"
    command = [*COMMAND, "run", "--data", data, *options.split()]
    subprocess.run([*command, "--out", tmp_path / "out"], check=True, capture_output=True)
    results = Results.load(tmp_path / "out")
    assert results.task_sizes == [3, 2, 1] and results.last == 100
    assert len(list(tmp_path.glob("cflat_jax/compiled/*train_chunk*-cache"))) == 1


def test_comparison_resumes_and_can_be_extended(compared, tmp_path, capsys):
    comparison, out = compared[0], shutil.copytree(compared[1], tmp_path / "copy")
    shutil.rmtree(out / "turbo/seed-1")
    (out / "comparison.json").unlink()
    assert main(["compare", "--resume", "--out", str(out)]) == 0
    assert capsys.readouterr().err.count("finished already") == 3
    resumed = Comparison.load(out)
    assert resumed.runs["vanilla"] == comparison.runs["vanilla"]
    assert resumed.runs["turbo"][1].accuracy_matrix == comparison.runs["turbo"][1].accuracy_matrix

    assert len(compare(optimizers=["vanilla"], seeds=3, out=out, resume=True).runs["vanilla"]) == 3
    with pytest.raises(ExperimentError, match="--epochs 4, not 5"):
        compare(out=out, resume=True, **SMALL | {"epochs": 5})
    with pytest.raises(ExperimentError, match="holds a comparison"):
        run(out=out, resume=True, **SMALL)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"format_version": 99}', "upgrade"),
        ('{"format_version": 1}', "avg: Field required"),
        ("[]", "no format_version"),
        ('{"format_vers', "line 1"),
    ],
)
def test_unreadable_results(tmp_path, content, reason):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(ExperimentError, match=reason):
        Results.load(tmp_path)


def test_unknown_keyword():
    with pytest.raises(ExperimentError, match="Did you mean epochs"):
        run(epoch=3)
