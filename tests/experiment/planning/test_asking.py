"""Saved and given options, odd folder names, and work that must not be lost. None of it trains."""

import shlex
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cflat_jax.backends import Backend
from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, ExperimentError, Results, compare, predict, run
from cflat_jax.experiment.execution.scoring import Scorer
from tests.images import write_folder

OPTIONS = {"method": "simplecil", "backbone": "vit2", "image_size": 8, "order_seed": 7}
OPTIONS |= {"epochs": 2, "first_epochs": 3, "seed": 0}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("colours"), train=4, test=2)


@pytest.fixture(scope="module")
def whole(data):
    return run(data=data, **OPTIONS)


def failing_in_test(number, error=KeyboardInterrupt):
    """Each run has two tests, and saves after each."""
    evaluate, calls = Scorer.__call__, []

    def fail(*arguments):
        calls.append(None)
        if len(calls) == number:
            raise error
        return evaluate(*arguments)

    return mock.patch.object(Scorer, "__call__", fail)


@pytest.fixture(scope="module")
def interrupted(data, tmp_path_factory):
    with failing_in_test(2), pytest.raises(KeyboardInterrupt):
        run(data=data, out=(out := tmp_path_factory.mktemp("half")), **OPTIONS)
    return out


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@given(st.data())
@settings(max_examples=8)
def test_any_of_its_own_options_beside_resume_change_nothing(
    interrupted, whole, tmp_path_factory, draws
):
    out = shutil.copytree(interrupted, tmp_path_factory.mktemp("copy") / "run")
    names = draws.draw(st.sets(st.sampled_from(sorted(whole.config)), min_size=1))
    resumed = run(out=out, resume=True, **{name: whole.config[name] for name in names})
    assert (resumed.config, resumed.accuracy_matrix) == (whole.config, whole.accuracy_matrix)


@pytest.mark.parametrize("change", [{"method": "l2p"}, {"seed": "1"}, {"max_classes": 2}])
def test_conflict_is_refused_before_anything_is_written(interrupted, change):
    before = files(interrupted)
    with pytest.raises(ExperimentError, match=f"was started with --{next(iter(change))[:3]}"):
        run(out=interrupted, resume=True, **change)
    assert files(interrupted) == before


def test_run_keeps_its_values_when_a_default_changes(interrupted, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("cflat_jax.config.defaults.default_increment", lambda *_: 4)
    out = shutil.copytree(interrupted, tmp_path / "run")
    assert run(out=out, resume=True).task_sizes == whole.task_sizes == [2, 2]


def test_moved_data_is_remembered(interrupted, data, whole, tmp_path):
    out, moved = shutil.copytree(interrupted, tmp_path / "run"), tmp_path / "moved"
    shutil.copytree(data, moved)
    with failing_in_test(1), pytest.raises(KeyboardInterrupt):
        run(out=out, resume=True, data=moved)
    results = run(out=out, resume=True)
    assert (results.config["data"], results.last) == (str(moved), whole.last)


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=12)


@given(name=NAMES.filter(lambda name: name not in (".", "..")))
@example(name="lr[0.1]")
@example(name="a\\b")
@example(name="%41 #?*{a}|\n")
@example(name="caf\udce9")
def test_any_folder_name_saves_and_loads(data, whole, tmp_path_factory, name):
    parent = tmp_path_factory.mktemp("names")
    assert main(["run", *FLAGS, f"--data={data}", f"--out={parent / name}"]) == 0
    images = sorted(data.glob("test/*/*"))
    right = [
        file.parent.name == found
        for file, found in zip(images, predict(parent / name, images), strict=True)
    ]
    assert 100 * sum(right) / len(right) == whole.last
    assert [path.name for path in parent.iterdir()] == [name]


@pytest.mark.parametrize("command", ["run", "compare"])
def test_overwritten_work_stays_until_there_is_new(command, data, tmp_path, capsys):
    words = [command, *FLAGS, f"--data={data}", f"--out={tmp_path}"]
    assert main(words) == 0
    before, _ = files(tmp_path), capsys.readouterr()
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nwhile allocating")
    with mock.patch.object(Scorer, "__call__", side_effect=error):
        assert main([*words, "--overwrite", "--seed=5", "--quiet"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Lower --batch-size" in line and files(tmp_path) == before


def test_step_that_cannot_fit_is_refused_before_it_runs():
    lowered = jax.jit(jnp.cumsum).lower(jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32))
    with pytest.raises(ExperimentError, match=r"Out of memory \(a step takes.*--batch-size"):
        Backend().compile(lowered)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "compare"])
@pytest.mark.parametrize("moment", ["reading", 1, 2])
@pytest.mark.parametrize("earlier", [False, True])
def test_printed_command_continues_this_experiment(
    command, moment, earlier, data, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    words = [command, *FLAGS, f"--data={data}", *["--optimizers=vanilla,sam"] * (command != "run")]
    if earlier:
        assert main([*words, "--out=o ut", "--order-seed=1"]) == 0
        words += ["--out=o ut", "--overwrite"]
    reading = mock.patch(
        "cflat_jax.experiment.planning.planner.read_through", side_effect=KeyboardInterrupt
    )
    with reading if moment == "reading" else failing_in_test(moment):
        assert main(words) == 130
    again = shlex.split(capsys.readouterr().err.split("To go on: cflat ")[1])
    assert main(again) == 0
    assert ("resuming after 1" in capsys.readouterr().err) == (moment == 2)
    saved = [Results.load(file).config["order_seed"] for file in tmp_path.rglob("results.json")]
    assert saved == [7] * (1 if command == "run" else 2)


def test_comparison_only_grows(data, tmp_path):
    compare(data=data, out=tmp_path, optimizers="vanilla", seeds=2, checkpoints=False, **OPTIONS)
    compare(out=tmp_path, resume=True, optimizers="sam", seeds=1, rho=0.3)
    runs = Comparison.load(tmp_path).runs
    assert {name: len(own) for name, own in runs.items()} == {"vanilla": 2, "sam": 2}
    assert runs["sam"][0].config["data"] == str(data) and not [*tmp_path.rglob("checkpoints")]

    before = files(tmp_path)
    for change in ({"seed": 4}, {"rho": 0.1}, {"sweep": "k=1,2"}, {"data": "digits"}):
        with pytest.raises(ExperimentError, match="was started"):
            compare(out=tmp_path, resume=True, **change)
    with pytest.raises(ExperimentError, match="holds a comparison"):
        run(out=tmp_path, resume=True)
    assert files(tmp_path) == before


def test_overwrite_leaves_runs_that_merely_lie_below(interrupted, data, tmp_path):
    before = files(below := shutil.copytree(interrupted, tmp_path / "mine/seed-0"))
    run(data=data, out=tmp_path, overwrite=True, **OPTIONS)
    assert files(below) == before


@pytest.mark.parametrize(
    ("file", "old", "new", "command"),
    [
        ("run.json", '"heads": 2', '"heads": []', "predict"),
        ("run.json", '"class00"', '"class00", "more"', "predict"),
        ("run.json", '"precision"', '"other"', "predict"),
        ("results.json", '"optimizer"', '"other"', "report"),
    ],
)
def test_edited_files_are_named(file, old, new, command, data, tmp_path, capsys):
    run(data=data, out=tmp_path, progress=False, **OPTIONS)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert main([command, str(tmp_path), *[str(data)] * (command == "predict")]) == 2
    assert file.removesuffix(".json") in capsys.readouterr().err.replace(str(tmp_path), "")
