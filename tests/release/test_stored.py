"""What commit 248cf8f stored still predicts, resumes and reports. record.py made the archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from cflat_jax.experiment import Comparison, Results, compare, predict, report, run
from cflat_jax.models.backbones import BUILT_IN
from tests.release.record import FINISHED, INTERRUPTED, TINY
from tests.runs import losses


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("248cf8f.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for name, backbone in TINY.items():
        monkeypatch.setitem(BUILT_IN, name, backbone)


def assert_holds(new, old):
    """Everything in `old` is in `new`, which may have gained fields."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert_holds(new[name], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old


@pytest.mark.parametrize("method", FINISHED)
def test_finished_run_predicts_and_opens_whole(method):
    out, expected = Path("finished", method), json.loads(Path("predictions.json").read_text())
    assert predict(out, np.load("data.npz")["x_test"]) == expected[method]
    assert len(set(expected[method])) > 1
    results = run(out=out, resume=True)
    assert_holds(results.model_dump(mode="json"), json.loads((out / "results.json").read_text()))


@pytest.mark.parametrize("name", INTERRUPTED)
def test_interrupted_run_ends_as_it_would_have(name, capsys):
    """Both stopped between two refreshes, so their next step reads the saved caches."""
    out, whole = Path("interrupted", name), Path("uninterrupted", name)
    ours, theirs = run(out=out, resume=True), Results.load(whole)
    assert f"1 task(s) and {sum(INTERRUPTED[name][1])} step(s)" in capsys.readouterr().err
    assert (ours.accuracy_matrix, ours.grad_evals) == (theirs.accuracy_matrix, theirs.grad_evals)
    np.testing.assert_allclose(losses(out), losses(whole), rtol=1e-4)


def test_comparison_opens_whole_and_gains_a_seed():
    old = Comparison.load("comparison")
    saved = json.loads(Path("comparison/comparison.json").read_text())
    assert_holds(old.model_dump(mode="json"), saved)
    new = compare(out="comparison", resume=True, optimizers="vanilla", seeds=2, progress=False)
    assert new.runs["vanilla"][0] == old.runs["vanilla"][0] and len(new.runs["vanilla"]) == 2


@pytest.mark.parametrize(
    ("out", "results"), [("finished/icarl",) * 2, ("comparison", "comparison/turbo/seed-0")]
)
def test_report(out, results):
    assert f">{Results.load(results).avg:.2f}<" in report(out).read_text("utf-8")
