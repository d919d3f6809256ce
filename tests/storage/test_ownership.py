"""We replace only files that we wrote, and exit 0 only when what was asked has been done."""

import contextlib
import errno
import json
import random
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, Evaluation, Results
from cflat_jax.storage import checkpoints, files
from cflat_jax.storage.run_folder import RunFolder
from tests.experiment.planning.test_asking import files as contents_of
from tests.images import write_folder

MEANS = "--method simplecil --backbone vit1 --image-size 8 --increment 2 --quiet"
PICTURE = b"Matplotlib"
CLASSES = {"first": {0, 1}, "small": {2, 3}, "grown": {2, 3, 4, 5}}


def cflat(words):
    return main(shlex.split(words))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A folder for each of `CLASSES`, and `base`, a run on the first."""
    root = tmp_path_factory.mktemp("template")
    everything = write_folder(tmp_path_factory.mktemp("all"), classes=6, train=2, test=2)
    for name, labels in CLASSES.items():
        for folder in (folder for label in labels for folder in everything.glob(f"*/*{label}")):
            shutil.copytree(folder, root / name / folder.relative_to(everything))
    with contextlib.chdir(root):
        assert cflat(f"run {MEANS} --data first --out base") == 0
    return root


@pytest.fixture(autouse=True)
def workplace(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))
    # Drawing is slow, and other tests look at the pictures.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **__: to.write(PICTURE))


def plant(path, content="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("evaluate base --data first", "classes.csv"),
        ("export base", "model.json"),
        ("report base", "index.html"),
        (f"run {MEANS} --data small", "curves.jsonl"),
        (f"run {MEANS} --data small --overwrite", "results.json"),
        (f"run {MEANS} --data small --overwrite", "run.json"),
        (f"run {MEANS} --data small --overwrite", "checkpoints/000100/weights"),
        (f"compare {MEANS} --data small --overwrite", "comparison.png"),
        (f"compare {MEANS} --data small --overwrite", "turbo/seed-0/results.json"),
        ("learn base --data small --overwrite", "learned.zip"),
    ],
)
def test_users_file_of_the_same_name_is_refused(command, name, capsys):
    plant(f"mine/{name}", '{"format_version": 1}' if name.endswith(".json") else "mine")
    before = contents_of(Path("mine"))
    assert cflat(f"{command} --out mine") == 2
    assert name.removesuffix("/weights") in capsys.readouterr().err
    assert contents_of(Path("mine")) == before


def test_our_product_is_replaced_until_the_user_edits_it(capsys):
    plant("paper/notes.csv")
    assert cflat("report base --out paper") == cflat("report base --out paper") == 0
    plant("paper/tables.tex", "edited")
    assert cflat("report base --out paper") == 2 and "tables.tex" in capsys.readouterr().err
    assert Path("paper/tables.tex").read_text() == "edited"


@pytest.mark.parametrize("is_listed", [True, False])
def test_overwriting_a_run_removes_what_was_made_from_it(is_listed):
    """Earlier releases wrote no list of their files, and no figures for a paper."""
    for command in ("export base", "evaluate base --data first", "report base"):
        assert cflat(command) == 0
    newer_files = [".cflat-*", "*.pdf", "*.svg", "figures.tex", "preview.tex"]
    newer_files += ["example.py", "images.csv", "mistakes.csv"]
    for pattern in [] if is_listed else newer_files:
        for file in Path("base").glob(f"*/{pattern}"):
            file.unlink()
    plant("base/report/mine.csv")
    assert cflat(f"run {MEANS} --data small --out base --overwrite") == 0
    assert not Path("base/export").exists() and not Path("base/evaluation").exists()
    assert [file.name for file in Path("base/report").iterdir()] == ["mine.csv"]


def test_finished_learning_is_checked_like_a_run(capsys):
    command = "learn base --data small --out later --resume"
    assert cflat(command) == cflat(command) == 0
    assert cflat(command.replace("small", "nowhere")) == 2
    assert cflat(command.replace("base", "nowhere")) == 2
    shutil.copytree("grown", "small", dirs_exist_ok=True)
    capsys.readouterr()
    for again in (command, "run --out later --resume"):
        assert cflat(again) == 2 and "class04, class05" in capsys.readouterr().err
    shutil.rmtree("base")
    assert cflat("run --out later --resume") == 0


def test_deleted_record_of_images_is_named(capsys):
    Path("base/learned.zip").unlink()
    assert cflat("learn base --data small --out later") == 2
    assert "learned.zip" in capsys.readouterr().err and not Path("later").exists()


@pytest.mark.parametrize(
    ("command", "advises_resuming"),
    [
        ("export base", False),
        (f"run {MEANS} --data small --out new", True),
        (f"run {MEANS} --data small --out base --overwrite", False),
    ],
)
def test_advice_on_a_full_disk_can_be_followed(command, advises_resuming, capsys):
    large_write = "os.fsync" if "export" in command else "cflat_jax.storage.arrays.write"
    with mock.patch(large_write, side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert cflat(command) == 2
    said = capsys.readouterr().err
    assert "make room" in said and ("--resume" in said) == advises_resuming
    assert cflat(f"{command} --resume" if advises_resuming else command) == 0


@pytest.mark.parametrize("failing", ["PIL.Image.Image.convert", "cflat_jax.storage.arrays.read"])
def test_lack_of_memory_is_not_blamed_on_a_file(failing, capsys):
    with mock.patch(failing, side_effect=MemoryError):
        assert cflat("evaluate base --data first") == 2
    said = capsys.readouterr().err
    assert "Memory ran out" in said and "damaged" not in said and "remove" not in said


def test_folder_that_changed_during_planning_is_refused():
    late = RunFolder("new")
    assert cflat(f"run {MEANS} --data small --out new") == 0
    with pytest.raises(ValueError, match="has just written"), late.claimed():
        pass


def test_comparison_cannot_list_a_run_outside_it(capsys):
    request = {"format_version": 3, "preset": None, "options": {}, "runs": ["../base"]}
    plant("odd/compare.json", json.dumps(request))
    assert cflat(f"compare {MEANS} --data small --out odd --overwrite") == 2
    assert "outside its folder" in capsys.readouterr().err and checkpoints.listed(Path("base"))


USERS_FILES = [
    *("run.json", "results.json", "learned.zip", "comparison.png", "notes.txt"),
    *("export/model.json", "evaluation/classes.csv", "report/index.html", "report/mine.csv"),
]


def draw_command(rng):
    """Returns its words, and the classes that the work in `out` must have if it succeeds."""
    data = rng.choice(["small", "grown"])
    mode = rng.choice(["", "--resume", "--resume", "--overwrite", "--overwrite"])
    training = f"--data {data} --out out {mode}"
    return rng.choice(
        [
            (f"run {MEANS} {training}", CLASSES[data]),
            (f"run {MEANS} {training}", CLASSES[data]),
            (f"compare {MEANS} --optimizers vanilla --seeds 2 {training}", CLASSES[data]),
            (f"learn base --quiet {training}", CLASSES["first"] | CLASSES[data]),
            ("export out", None),
            ("evaluate out --data grown", None),
            ("report out", None),
        ]
    )


@contextlib.contextmanager
def interrupted_at_write(number):
    replacing, calls = files.replacing, []

    def counted(path):
        calls.append(path)
        if len(calls) == number:
            raise KeyboardInterrupt
        return replacing(path)

    with mock.patch.object(files, "replacing", counted):
        yield


def labels_of(names):
    return {int(name.removeprefix("class")) for name in names}


def assert_done(command, classes):
    kind = command.split()[0]
    if kind == "compare":
        (runs,) = Comparison.load("out").runs.values()
        assert [labels_of(run.class_names) for run in runs] == [classes] * 2
    elif kind in ("run", "learn"):
        assert labels_of(Results.load("out").class_names) == classes
        assert len(checkpoints.listed(Path("out"))) >= 1
    else:
        made = {"export": "export/model.jaxexport", "evaluate": "evaluation/confusion.png"}
        assert Path("out", made.get(kind, "report/tables.md")).is_file()


def assert_nothing_stale():
    """An evaluation of a run may be from before its last task, but never of another run."""
    if Path("out/evaluation/evaluation.json").exists():
        learned = json.loads(Path("out/run.json").read_text())["label_names"]
        evaluated = Evaluation.load("out/evaluation").class_names
        assert evaluated == learned[: len(evaluated)]


@pytest.mark.parametrize("seed", range(4))
def test_random_commands_with_interruptions_keep_the_rule(seed, capsys):
    rng, mine, successes = random.Random(seed), set(), 0
    for _ in range(24):
        file = Path("out", rng.choice(USERS_FILES))
        if rng.random() < 0.4 and not file.exists():
            plant(file)
            mine.add(file)

        command, classes = draw_command(rng)
        before = contents_of(Path("out"))
        with interrupted_at_write(rng.randint(1, 12)):
            status = cflat(command)
        said = capsys.readouterr().err
        if status == 130 and classes and rng.random() < 0.5:
            assert cflat(said.split("To go on: cflat ")[1]) == 0, command
            status = 0

        assert all(file.read_text() == "mine" for file in mine), command
        assert_nothing_stale()
        if status == 0:
            assert_done(command, classes)
            successes += 1
        elif status != 130:
            assert status == 2 and contents_of(Path("out")) == before, (command, said)
            for file in [file for file in mine if str(file) in said]:  # The user moves it away.
                file.unlink()
                mine.remove(file)
    assert successes >= 4
