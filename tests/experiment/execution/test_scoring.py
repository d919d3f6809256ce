"""What testing after each task costs, and what it does not depend on."""

import collections
import functools
import re
from unittest import mock

import jax
import pytest

from cflat_jax.experiment import run
from cflat_jax.experiment.execution.scoring import Scorer
from cflat_jax.methods import ease, ranpac
from cflat_jax.methods.core import branches, frozen_vit, untrained
from tests.images import write_folder

OPTIONS = {"backbone": "vit2", "image_size": 8, "optimizer": "vanilla", "epochs": 1}
OPTIONS |= {"increment": 2, "batch_size": 8, "projection_size": 30, "progress": False}
# The function that runs a frozen network, and how many such networks four tasks end with.
FROZEN = {
    "simplecil": (untrained, "features_of", 1),
    "ranpac": (ranpac, "adapted_features", 1),
    "l2p": (frozen_vit, "features_of", 1),
    "ease": (ease, "adapted_features", 4),
    "memo": (branches, "_infer_part", 1 + 4),
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Ten test images a task, so batches of eight straddle tasks."""
    data = write_folder(tmp_path_factory.mktemp("colours"), classes=8, train=4, test=5)
    return functools.partial(run, data=data, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("method", FROZEN)
def test_frozen_network_sees_each_test_image_once(method, train, monkeypatch):
    (module, name, networks), evaluate, passes = FROZEN[method], Scorer.__call__, []

    def counted(*arguments):
        with mock.patch.object(module, name, wraps=getattr(module, name)) as network:
            stages = evaluate(*arguments)
        passes.append(network.call_count)
        return stages

    monkeypatch.setattr(Scorer, "__call__", counted)
    kept = train(method=method)
    assert sum(passes) == networks * 40 / 8

    monkeypatch.setattr("cflat_jax.experiment.execution.equipment.host_memory", lambda: 0)
    afresh = train(method=method)
    if method in ("simplecil", "ranpac"):  # They hold every image's features in any case.
        assert passes[4:] == passes[:4]
    else:
        assert sum(passes[4:]) > sum(passes[:4])
    assert (afresh.accuracy_matrix, afresh.nearest_mean) == (
        kept.accuracy_matrix,
        kept.nearest_mean,
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["icarl", "l2p"])
def test_evaluations_batch_size_changes_no_result(method, train):
    few, many = (train(method=method, eval_batch_size=size) for size in (8, 13))
    assert (few.accuracy_matrix, few.nearest_mean) == (many.accuracy_matrix, many.nearest_mean)
    assert few.final_loss == many.final_loss and len(set(few.stage_accuracy)) > 1


def test_ease_compiles_no_network_again_for_a_further_task(train, caplog):
    with jax.log_compiles():
        train(method="ease", adapter_size=3)
    compiled = collections.Counter(re.findall(r"XLA compilation of jit\((\w+)", caplog.text))
    assert compiled["train_chunk"] == compiled["adapted_features"] == 1
