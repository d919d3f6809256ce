"""Users' own backbones, methods and base optimizers, beyond the examples in the docs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from cflat_jax import extend
from cflat_jax.experiment import ExperimentError, predict, run
from cflat_jax.methods.finetune import Finetune
from tests.runs import curves, losses, saved_checksums

LABELS = np.arange(64) % 4
IMAGES = np.eye(4)[LABELS][:, None].repeat(4, 1)
SMALL = {"data": (IMAGES, LABELS), "augment": "none", "optimizer": "sam", "progress": False}
SMALL["keep_copies"] = True  # A class has only one image, many times.


class Linen(nn.Module):
    rate: float = 0.2

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(16)(x.reshape(len(x), -1)))
        return nn.Dropout(self.rate, deterministic=not train)(x)


class Nnx(nnx.Module):
    def __init__(self, rate=0.2):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(48, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x.reshape(len(x), -1))))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Linen, Nnx])
def test_own_backbone_with_batch_norm_and_dropout(kind, tmp_path):
    assert run(backbone=kind(), out=tmp_path / "a", **SMALL).last == 100
    assert predict(tmp_path / "a", IMAGES[:4], backbone=kind()) == ["0", "1", "2", "3"]
    with pytest.raises(ExperimentError, match="backbone of your own"):
        predict(tmp_path / "a", IMAGES[:4])

    run(backbone=kind(0.0), out=tmp_path / "b", **SMALL | {"epochs": 1})
    assert curves(tmp_path / "a")[0]["loss"] != curves(tmp_path / "b")[0]["loss"]
    first, second = (saved_checksums(tmp_path / name) for name in "ab")
    statistics = [name for name in first if "/stats/" in name]
    assert len(statistics) == 2 and all(first[name] != second[name] for name in statistics)


def test_linen_backbone_keeps_the_weights_it_comes_with():
    variables = Linen().init(jax.random.key(0), jnp.zeros((1, 4, 4, 3)), False)
    assert run(backbone=(Linen(), variables), method="simplecil", **SMALL).last == 100
    blind = variables | {"params": optax.tree.zeros_like(variables["params"])}
    assert run(backbone=(Linen(), blind), method="simplecil", **SMALL).last < 50


@pytest.mark.parametrize("base", [lambda rate: optax.sgd(rate, 0.9), optax.sgd(0.05, 0.9)])
def test_own_base_optimizer_matches_the_built_in_one(base, tmp_path):
    options = SMALL | {"backbone": Linen(), "schedule": "constant", "lr": 0.05, "epochs": 3}
    run(base_optimizer=base, out=tmp_path / "own", **options)
    run(weight_decay=0, out=tmp_path / "built-in", **options)
    np.testing.assert_allclose(losses(tmp_path / "own"), losses(tmp_path / "built-in"), rtol=1e-4)


class Growing(extend.Method):
    def init(self, variables, key):
        return {"key": key, "count": 0, "empty": np.zeros(0), "half": jnp.ones(2, jnp.bfloat16)}

    def learn(self, state, trainer, key):
        return state | {f"task {trainer.task.number}": np.arange(2.0), "count": state["count"] + 1}

    def predict(self, state, batch, task):
        assert type(state["count"]) is int and state["task 0"].dtype == np.float64
        assert state["half"].dtype == jnp.bfloat16 and state["empty"].shape == (0,)
        return extend.Scores(jax.random.uniform(state["key"], (len(batch.images), 4)))


class Described(Growing):
    def layout(self, first_state, tasks_done):
        return first_state | {f"task {number}": 0 for number in range(tasks_done)}


def test_growing_state_needs_a_layout_and_any_leaf_comes_back_as_it_was(tmp_path):
    with pytest.raises(ExperimentError, match="`layout`"):
        run(method=Growing, backbone=Linen(), **SMALL)
    run(method=Described, backbone=Linen(), out=tmp_path, **SMALL)
    assert len(predict(tmp_path, IMAGES[:3], method=Described, backbone=Linen())) == 3
    with pytest.raises(ExperimentError, match="that made it"):
        predict(tmp_path, IMAGES[:3], method=Finetune, backbone=Linen())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": nn.Dense(3)}, r"one array \(images, features\)"),
        ({"backbone": Linen(), "method": "memo"}, "cut its backbone"),
        ({"backbone": Linen(), "method": "ease"}, "needs a ViT"),
        ({"method": dict}, "--method cannot be"),
        ({"method": "own:Mine"}, "Pass it again"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ExperimentError, match=message):
        run(**SMALL | options)
