"""Wrong commands. Commands that train are in experiment/test_single.py."""

import re
import signal
import subprocess
import sys

import pytest

from cflat_jax.cli import main
from cflat_jax.config.schema import FIELDS
from cflat_jax.experiment.grid.axes import ComparisonOptions
from cflat_jax.options import flag


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("", "--help"),
        ("train", "compare"),
        ("run --epochs", "expected one argument"),
        ("run --epoch 3", "Did you mean --epochs?"),
        ("run --seeds 3", "Did you mean --seed?"),
        ("compare --optimizer sam", "Did you mean --optimizers?"),
        ("run --method icral", "'icarl'"),
        ("run --backbone resnet9", "resnet8"),
        ("run --method ease --backbone resnet8", "needs a ViT"),
        ("run --method coda-prompt --backbone vit2", "5 blocks or more"),
        ("run --method coda-prompt --pool-size 4", "5 at least"),
        ("run --method coda-prompt --prompt-length 5", "must be even"),
        ("run --method l2p --top-k 11", "--pool-size"),
        ("run --backbone vit-micro --image-size 20", "multiple of 8"),
        ("run --setting dil", "data with domains"),
        ("run --preset cifar100-eas", "Did you mean cifar100-ease?"),
        ("run --optimizer adam", "'turbo'"),
        ("run --epochs 0", "greater than or equal to 1"),
        ("run --epochs 1.5", "integer"),
        ("run --lr nan", "finite"),
        ("run --rho -1", "greater than or equal to 0"),
        ("run --trigger off", "or none"),
        ("run --seed -1", "greater than or equal to 0"),
        ("run --mean 0.5", "R,G,B"),
        ("run --increment 11", "10 or fewer"),
        ("run --base-classes 7 --max-classes 6", "6 or fewer"),
        ("run --max-classes 11", "10 or fewer"),
        ("run --memory 9", "10 or more"),
        ("run --memory 50 --memory-per-class 5", "not both"),
        ("run --schedule step", "needs --milestones"),
        ("run --schedule cosine --milestones 3", "Choose step"),
        ("run --data ~nouser/x", "does not exist"),
        ("run --preset ~nouser/x", "neither a preset nor a file"),
        ("run --backbone ~nouser/x", "does not exist"),
        ("report ~nouser/x", "holds no results"),
        ("predict run file --top-k 3", "has no option --top-k."),
        ("compare --sweep order-seed=1,2", "Use --orders"),
        ("run --pixel-range -1,-2", "two rising numbers"),
        ("run --pixel-range 4095", "LOW,HIGH"),
        ("run --max-classes 1", "single class"),
        ("run --method finetune --increment 3", "Task 4 has a single class"),
        ("run --method l2p --increment 1", "Task 1 has a single class"),
        ("run --method duct --base-classes 1", "Task 1 has a single class"),
        ("run --data missing", "a subfolder for each class"),
        ("run --data .", "<class>/<image>"),
        ("run --out file", "Choose a folder"),
        ("run --out file/below", "another --out"),
        ("run --data cifar1000", "Did you mean cifar100?"),
        ("run --data file", "no kind that we read"),
        ("run --resume", "needs --out"),
        ("run --resume --overwrite --out new", "not both"),
        ("run --process-id 0", "together"),
        ("run --coordinator here --num-processes 2 --process-id 0", "HOST:PORT"),
        ("run --coordinator localhost:1 --num-processes 2 --process-id 2", "below"),
        ("run --feed gpu", "'device'"),
        ("run --eval-batch-size 0", "greater than or equal to 1"),
        ("run --precision float16", "'tf32'"),
        ("run --beta fitted", "or auto"),
        ("compare --sweep rho=0.1,0.2 k=0,1", "--k cannot be '0'"),
        ("report .", "holds no results"),
        ("predict . file", "--out folder of a run"),
        ("predict . .", "has no images"),
        ("compare --optimizers turbo,fast", "'vanilla'"),
        ("compare --optimizers turbo,turbo", "each optimizer once"),
        ("compare --seeds 0", "greater than or equal to 1"),
        ("compare --baseline sam", "Choose one of vanilla, cflat, turbo."),
        ("compare --methods lwf,wa --optimizers sam --baseline icarl", "one of sam, lwf, wa."),
        ("compare --baseline cflat,turbo", "one optimizer or method"),
    ],
)
def test_refused_in_one_line_that_names_the_remedy(command, remedy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cflat: error: ") and remedy in line
    assert not re.search(r"option (\S+)\. Did you mean \1\?", line)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", ["run", "compare"])
def test_help_explains_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help", "all"])
    # An entry starts with its flag, after two spaces, and goes on in deeper lines.
    entries = dict(re.findall(r"^  (--[\w-]+)(.*(?:\n   .*)*)", capsys.readouterr().out, re.M))
    own = FIELDS | ComparisonOptions.model_fields if command == "compare" else FIELDS
    assert ("--optimizer" in entries) == (command == "run")
    for name in own.keys() - ({"optimizer"} if command == "compare" else set()):
        assert "".join(own[name].description.split()) in "".join(entries[flag(name)].split())


def test_the_first_help_fits_a_terminal(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("topic", "shown", "hidden", "most"),
    [
        ([], "--data", "--milestones", 16),
        (["training"], "--milestones", "--data", 22),
        (["ewc"], "--ewc-weight", "--top-k", 7),
        (["gsam"], "--alpha", "--beta", 5),
    ],
)
def test_help_is_short_and_has_topics(topic, shown, hidden, most, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help", *topic])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)
    assert shown in flags and hidden not in flags and len(flags) <= most


def test_ctrl_c_during_the_imports():
    command = [sys.executable, "-X", "importtime", "-m", "cflat_jax", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if " numpy" in line)
        process.send_signal(signal.SIGINT)
        rest = [line for line in process.stderr if not line.startswith("import time")]
    assert (process.returncode, rest) == (130, ["cflat: interrupted before it began\n"])


def test_a_fault_of_ours_is_one_line_too(monkeypatch, capsys):
    monkeypatch.setattr("cflat_jax.cli.commands.report", lambda run: {}["key"])
    assert main(["report", "."]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "unexpected KeyError" in line and "PYTHONDEVMODE=1" in line
