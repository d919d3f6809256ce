"""What commit 4a684ce stored goes on with the rule for refreshing that it began with."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cflat_jax
from cflat_jax.experiment import Comparison, compare, run
from tests.optim.problems import flat, update
from tests.release.record import COMMON

RELEASE = "4a684ce"
pytestmark = pytest.mark.usefixtures("stored")


@pytest.mark.slow
def test_comparison_keeps_its_refresh_for_runs_that_begin_later():
    old = Comparison.load("comparison")
    new = compare(out="comparison", resume=True, optimizers="turbo", progress=False)
    assert new.runs["steady"] == old.runs["steady"]
    assert new.runs["turbo"][0].config["refresh"] == "age"
    saved = json.loads(Path("comparison/compare.json").read_text())
    assert (saved["format_version"], saved["settled"]) == (5, {"refresh": "age", "by_task": True})


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        ("turbo", cflat_jax.cflat_turbo()),
        ("steady", cflat_jax.steady()),
        ("auto", cflat_jax.sam(rho="auto")),
    ],
)
def test_leaves_of_a_state_load_and_go_on(name, tx):
    params = {"b": jnp.ones(3), "w": jnp.ones((2, 3))}
    fresh, structure = jax.tree.flatten(tx.init(params))
    saved = list(np.load(f"state-{name}.npz").values())
    assert [(x.shape, x.dtype) for x in saved] == [(x.shape, x.dtype) for x in fresh]
    state = jax.tree.unflatten(structure, map(jnp.asarray, saved))
    updates, after = update(tx, lambda p: jnp.sum((p["w"] @ p["b"]) ** 2), params, state, value=18)
    assert np.isfinite(flat(updates)).all() and after.task_step == state.task_step + 1


@pytest.mark.slow
def test_run_with_the_older_share_and_radius_says_what_changes(capsys):
    def interrupt(row):
        if row["task"] == 1:
            raise KeyboardInterrupt

    options = COMMON | {"method": "finetune", "optimizer": "sam", "share": 0.25, "rho": "auto"}
    with pytest.raises(KeyboardInterrupt):
        run(out="begun", callback=interrupt, **options | {"progress": True})
    assert "This work began" not in capsys.readouterr().err

    file = Path("begun/run.json")
    content = json.loads(file.read_text()) | {"format_version": 4}
    del content["began_before_format_5"], content["config"]["rho_strength"]
    file.write_text(json.dumps(content))
    assert run(out="begun", resume=True).config["rho"] == "auto"
    said = " ".join(capsys.readouterr().err.split())
    assert "when --share split each batch" in said and "a rise of 0.35" in said
