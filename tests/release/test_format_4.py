"""What commit 4a684ce stored predicts as before, learns further, and keeps its rules."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cflat_jax
from cflat_jax.experiment import Comparison, compare, learn, load, run
from tests.optim.problems import flat, update
from tests.release.record import COMMON
from tests.vectors import by_name

RELEASE = "4a684ce"
pytestmark = pytest.mark.usefixtures("stored")


ON_VECTORS = [f"vectors/{method}" for method in ("probe", "fecam", "anacp", "ranpac")]


@pytest.mark.parametrize("out", ["probe", "forgot", "stripped", "finished/simplecil", *ON_VECTORS])
def test_finished_run_predicts_as_before(out):
    inputs = np.load("data.npz")["x_test"]
    if out in ON_VECTORS:
        inputs = np.load("data-vectors.npz")["embeddings"][::4]
    expected = json.loads(Path("scores.json").read_text())[out]
    np.testing.assert_allclose(load(out).scores(inputs), expected, rtol=1e-4, atol=1e-4)
    assert load(out).by == json.loads(Path(out, "results.json").read_text())["predicts_by"]


def test_single_threshold_still_rejects():
    (index,) = Path("probe").glob("checkpoints/*/checkpoint.json")
    threshold = json.loads(index.read_text())["history"]["stages"][-1]["calibration"]["threshold"]
    images = [*np.load("data.npz")["x_test"], *Path("photos").rglob("*.png")]
    found = load("probe").classify(images, by="classifier")
    np.testing.assert_array_equal(found.is_known, found.scores.max(1) >= threshold)
    assert 0 < found.is_known.mean() < 1


@pytest.mark.parametrize("out", ON_VECTORS)
def test_stored_features_are_synced_to_one_run_on_the_final_data(out):
    parts = [np.load(f"{name}-vectors.npz") for name in ("data", "later")]
    rows, labels = (np.concatenate([part[key][3:] for part in parts]) for key in parts[0])
    options = {"data": (rows, labels), "test_fraction": 0, "progress": False}
    learn(out, sync=True, in_place=True, **options)
    run(method=Path(out).name, projection_size=100, out="one", **options)
    np.testing.assert_allclose(by_name(load(out), rows), by_name(load("one"), rows), 1e-3, 1e-3)


def test_class_that_it_forgot_stays_forgotten():
    assert learn("forgot", data="photos/train", dry_run=True).stays_forgotten == ["c03"]


def test_class_means_learn_further_without_the_features_that_they_never_kept():
    data = dict(np.load("data.npz"))
    more = {"x": 255 - data["x_train"][:8], "y": data["y_train"][:8]}
    learn("finished/simplecil", data=more, test_fraction=0, out="later", progress=False)
    model = load("later")
    features = model.features([*data["x_train"], *more["x"]])
    labels = np.concatenate([data["y_train"], more["y"]]).astype(str)
    means = [features[labels == name].mean(0) for name in model.class_names]
    np.testing.assert_allclose(model.params.prototypes, means, atol=1e-5)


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
