"""A subclass of a built-in method, and a user's optimizer, wherever the built-in ones work."""

import importlib
import sys

import numpy as np
import onnxruntime
import pytest

from cflat_jax import extend
from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, Results, compare, load, run
from cflat_jax.methods import METHODS
from tests.experiment.execution.test_online import DATA, TRAINED
from tests.experiment.grid.test_workers import dask_cluster
from tests.runs import curves, losses

FILES = {
    "my_helpers.py": """
import optax

def drift(features, old_features):
    return 1 - optax.cosine_similarity(features, old_features, epsilon=1e-8)
""",
    "my_research.py": """
import flax.linen as nn
import optax
from cflat_jax import extend
import my_helpers

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(12)(x)

class Loss(extend.DistillationObjective):
    def output_loss(self, outputs, teacher, batch, task):
        drift = extend.batch_mean(my_helpers.drift(outputs.features, teacher.features), batch)
        return super().output_loss(outputs, teacher, batch, task) + self.options.pull * drift

class Mine(extend.ICaRL):
    objective_type = Loss

    class options_type(extend.MemoryOptions):
        pull: float = 1.0

def ahead(reach=0.05):
    def update(grads, state, params, *, grad_fn, **_):
        return grad_fn(optax.tree.add_scale(params, reach, grads)), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
""",
}
OWN = "--method code/my_research.py:Mine --backbone code/my_research.py:Net"
AHEAD = "code/my_research.py:ahead"
SHORT = "--data data.npz --increment 2 --epochs 2 --quiet"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "code").mkdir()
    for name, text in FILES.items():
        (tmp_path / "code" / name).write_text(text)
    (x, y), (x_test, y_test) = DATA
    np.savez("data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    yield
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def cflat(words):
    return main(words.split())


def test_every_method_is_offered_as_a_base_class():
    assert {kind.__name__ for kind in METHODS.values()} <= {*extend.__all__}


class Raised(extend.Options):
    rise: float = 0


IMAGES = {"max_classes": 4, "increment": 2, "train_per_class": 4, "test_per_class": 2}
IMAGES |= {"image_size": 8, "augment": "none", "progress": False}
NEED_A_VIT = {"memo": "vit2", "ranpac": "vit1", "ease": "vit1", "l2p": "vit1"}
NEED_A_VIT |= {"dualprompt": "vit-micro", "coda-prompt": "vit-micro"}
TRAINING = [name for name, kind in METHODS.items() if not issubclass(kind, extend.Untrained)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRAINING, "ranpac"])
def test_every_method_that_trains_takes_its_loss_from_objective_type(name, tmp_path):
    """A constant of 1,000 shows in the loss of every epoch, whatever the method's own is."""
    base = METHODS[name]

    class Loss(base.objective_type):
        def output_loss(self, outputs, prepared, batch, task):
            assert outputs.features.shape[0] == outputs.logits.shape[0] == len(batch.labels)
            return super().output_loss(outputs, prepared, batch, task) + self.options.rise

    class Mine(base):
        objective_type = Loss

        class options_type(base.options_type, Raised):
            pass

    options = IMAGES | {"backbone": NEED_A_VIT[name]} if name in NEED_A_VIT else TRAINED
    options = options | ({"projection_size": 20} if name == "ranpac" else {})
    run(**options | {"epochs": 1, "max_classes": 4}, method=Mine, rise=1000, out="mine")
    rows = [row for row in curves(tmp_path / "mine") if "loss" in row]
    if name == "foster":  # Its student only copies the boosted pair.
        rows = [row for row in rows if row["phase"] == 0]
    assert {row["task"] for row in rows} == ({0} if name == "ranpac" else {0, 1})
    assert [row["loss"] for row in rows] == pytest.approx([1000] * len(rows), abs=20)


@pytest.mark.slow
def test_a_prompt_method_may_override_its_own_loss(tmp_path):
    class Mine(extend.L2P):
        def loss(self, *arguments):
            loss, stats = super().loss(*arguments)
            return loss + 1000, stats

    run(**IMAGES, backbone="vit1", epochs=1, method=Mine, out="mine")
    assert losses(tmp_path / "mine") == pytest.approx([1000, 1000], abs=20)


@pytest.mark.slow
def test_sweep_in_worker_processes():
    sweep = "--sweep pull=0,5 reach=0.01,0.1 --workers 1"
    assert cflat(f"compare {OWN} --optimizers vanilla,{AHEAD} {SHORT} {sweep} --out out") == 0
    trials = Comparison.load("out").trials
    assert [trial.label for trial in trials] == [
        *("pull=0.0", "pull=5.0"),
        *(f"pull={pull} reach={reach}" for pull in (0.0, 5.0) for reach in (0.01, 0.1)),
    ]
    assert len({trial.runs[0].final_loss[-1] for trial in trials}) == 6


@pytest.mark.slow
def test_dask_worker_needs_none_of_the_users_files(tmp_path):
    with dask_cluster(tmp_path, workers=1) as (address, _):
        words = f"compare {OWN} --optimizers {AHEAD} {SHORT} --scheduler {address} --out typed"
        assert cflat(words) == 0
        mine = importlib.import_module("my_research")
        own = {"method": mine.Mine, "backbone": mine.Net(), "optimizers": [mine.ahead]}
        short = {"data": "data.npz", "increment": 2, "epochs": 2, "progress": False}
        (imported,) = compare(**own, **short, scheduler=address).runs["own:ahead"]
    (typed,) = Comparison.load("typed").runs["own:ahead"]
    assert typed.final_loss == imported.final_loss and typed.grad_evals_per_step == 2


@pytest.mark.slow
def test_learn_forget_strip_and_export():
    trained_with = f"{OWN} --optimizer {AHEAD}"
    first = f"{SHORT} --class-order 0,1,2,3 --pull 2 --reach 0.02"
    assert cflat(f"run {trained_with} {first} --out first") == 0
    assert cflat(f"learn first {trained_with} --data data.npz --out second --quiet") == 0
    results = Results.load("second")
    assert (results.config["pull"], results.config["reach"]) == (2, 0.02)
    assert results.task_sizes == [2, 2, 2] and results.grad_evals_per_step == 2
    assert cflat(f"forget second 5 {trained_with} --out third --quiet") == 0
    assert cflat(f"strip third {OWN} --out copy") == 0
    assert cflat(f"export copy {OWN} --format onnx") == cflat(f"export copy {OWN} --out jax") == 0

    mine = importlib.import_module("my_research")
    model = load("third", method=mine.Mine, backbone=mine.Net())
    vectors = DATA[1][0]
    (scores,) = onnxruntime.InferenceSession("copy/export/model.onnx").run(
        None, {"inputs": vectors}
    )
    assert scores.shape[1] == 5
    np.testing.assert_allclose(scores, model.scores(vectors), atol=1e-5)
