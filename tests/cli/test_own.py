"""Users' own methods, backbones and optimizers, named on the command line."""

import json

import optax
import pytest

import cflat_jax
from cflat_jax import extend
from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, ExperimentError, compare, run
from cflat_jax.extend import Finetune, TuningOptions
from tests.experiment.grid.test_grid import SMALL
from tests.images import write_folder
from tests.runs import losses

SOURCE = """
from pathlib import Path
import jax, optax
from flax import nnx
from cflat_jax.extend import Finetune, TuningOptions

Path(__file__).with_suffix(".imported").touch()

class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(192, 8, rngs=rngs)

    def __call__(self, images):
        return self.linear(images.reshape(len(images), -1))

class MineOptions(TuningOptions):
    strength: float = 1.0

class Mine(Finetune):
    options_type = MineOptions

def ahead(rho=0.05, passes=1):
    def update(grads, state, params, *, grad_fn, **_):
        for _ in range(passes):
            grads = grad_fn(optax.tree.add_scale(params, rho / optax.tree.norm(grads), grads))
        return grads, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
"""
FLAGS = "--max-classes 4 --train-per-class 20 --epochs 2 --image-size 8 --augment none --quiet"


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(SOURCE)


def cflat(words):
    return main(words.split())


@pytest.mark.slow
def test_grid_of_own_code(tmp_path, capsys):
    own = "--methods finetune,my.py:Mine --backbone my.py:Net --strength 3 --out out"
    own += " --optimizers sam,my.py:ahead,my.py:ahead:passes=2"
    assert cflat(f"compare {FLAGS} {own} --rho 0.5") == 0
    runs = Comparison.load("out").runs
    assert [r.grad_evals_per_step for (r,) in runs.values()] == [2, 2, 3] * 2
    assert [r.config.get("strength") for (r,) in runs.values()] == [None] * 3 + [3] * 3
    ours, theirs = tmp_path / "out/finetune/sam/seed-0", tmp_path / "out/own_Mine/own_ahead/seed-0"
    assert losses(theirs) == pytest.approx(losses(ours), rel=1e-4)

    images = write_folder(tmp_path / "images", classes=1, train=1, test=1)
    assert cflat(f"predict {theirs} {images} --method my.py:Mine --backbone my.py:Net") == 0
    assert cflat("compare --out out --resume") == 2 and "Pass it again" in capsys.readouterr().err
    assert cflat(f"compare {own} --resume") == 0


@pytest.mark.usefixtures("nothing_timed")
def test_only_the_command_line_imports(tmp_path):
    (tmp_path / "p.toml").write_text('method = "my.py:Mine"')
    (tmp_path / "q.toml").write_text('backbone = "my.py:Net"')
    assert cflat("run --preset p.toml") == cflat("run --preset q.toml") == 2
    for name, options in (
        ("run", {"method": "my.py:Mine"}),
        ("compare", {"methods": ["my.py:Mine"]}),
    ):
        (tmp_path / name).mkdir()
        saved = {"format_version": 2, "preset": None, "options": options}
        (tmp_path / name / f"{name}.json").write_text(json.dumps(saved))
        assert cflat(f"{name} --resume --out {name}") == 2
    assert not (tmp_path / "my.imported").exists()
    assert (
        cflat("compare --method my.py:Mine --dry-run") == 0 and (tmp_path / "my.imported").exists()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method my.py:Mina", "Did you mean Mine"),
        ("--method my.py", "my.py:NAME"),
        ("--method gone.py:Mine", "does not exist"),
        ("--method my.py:Net", "--method cannot be"),
        ("--method bad.py:Mine", "bad.py, line 2: ZeroDivisionError"),
        ("--method my.py:Mine --strength x", "--strength cannot be 'x'"),
        ("--strength 1", "no option --strength"),
    ],
)
def test_wrong_name(words, message, tmp_path, capsys):
    (tmp_path / "bad.py").write_text("\n1 / 0")
    assert cflat(f"run {words}") == 2 and message in capsys.readouterr().err


class Clashing(Finetune):
    class options_type(extend.Options):
        beta: float = 1.0


@pytest.mark.parametrize(
    ("own", "name"),
    [
        ({"method": Clashing, "optimizer": "turbo"}, "beta"),
        ({"optimizer": lambda lr=1.0: optax.identity()}, "lr"),
    ],
)
def test_colliding_option(own, name):
    with pytest.raises(ExperimentError, match=f"`{name}` collides with --{name}"):
        run(**own)


@pytest.mark.usefixtures("nothing_timed")
def test_option_may_have_the_name_of_one_that_the_optimizer_does_not_read():
    class Weighted(Finetune):
        class options_type(TuningOptions):
            alpha: float = 1.0

    options = SMALL | {"method": Weighted, "alpha": 3, "dry_run": True}
    assert compare(optimizers="sam", **options).planned
    with pytest.raises(ExperimentError, match="`alpha` collides"):
        compare(optimizers="sam,gsam", **options)


def test_option_that_collides_with_a_grids():
    with pytest.raises(ExperimentError, match="`seeds` collides with --seeds"):
        compare(optimizers=[lambda seeds=1: optax.identity()], seeds=2)


@pytest.mark.parametrize(
    ("own", "gradients"),
    [
        ({"optimizer": cflat_jax.looksam(k=2)}, 1.5),
        (
            {
                "optimizer": "vanilla",
                "base_optimizer": optax.chain(cflat_jax.cflat(), optax.sgd(0.1)),
            },
            4.5,  # This link checks the first of a task's four steps, with two gradients.
        ),
    ],
)
def test_gradients_are_counted_anywhere_in_the_chain(own, gradients):
    assert run(method="finetune", **own, **SMALL).grad_evals_per_step == gradients
