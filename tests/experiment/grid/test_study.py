"""Sweeps, controls, diagnostics and the report, on one small comparison."""

import csv

import flax.linen as nn
import numpy as np
import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, compare
from cflat_jax.experiment.planning.planner import Planner
from cflat_jax.progress import Progress
from cflat_jax.report.comparisons import comparison_tables
from cflat_jax.report.differences import Estimate
from tests.report.test_page import Page


class Small(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(8)(x.reshape(len(x), -1)))


SMALL = {"backbone": Small(), "method": "replay", "max_classes": 4, "train_per_class": 40}
SMALL |= {"epochs": 8, "augment": "none", "progress": False}
SWEEP = {"lr": [1e-6, 0.02, 1e30], "beta": [0.8, "auto"]}
STUDY = SMALL | {"optimizers": "vanilla,turbo", "seeds": 2, "control": True, "sweep": SWEEP}
STUDY |= {"trigger": None, "k": 2, "k_growth": 0}  # Over two gradients a step, with either beta.


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    return compare(out=out, checkpoints=False, **STUDY), out


@pytest.mark.slow
def test_sweep_selects_on_validation_and_then_tests(study):
    comparison, out = study
    assert Comparison.load(out) == comparison
    assert [t.setting for t in comparison.trials[:3]] == [{"lr": lr} for lr in SWEEP["lr"]]
    assert [len(trial.runs) for trial in comparison.trials] == [2, 2, 0, 2, 2, 2, 2, 0, 0]
    assert all(r.config["validation"] == 0.1 for trial in comparison.trials for r in trial.runs)
    for runs in comparison.runs.values():
        assert [(r.config["lr"], r.config["seed"]) for r in runs] == [(0.02, 0), (0.02, 1)]
        assert runs[0].config["validation"] == 0


def test_validation_images_come_from_the_training_split_alone():
    planner = Planner(None, Progress(False))
    options = {"max_classes": 2, "image_cache": 0}
    whole, split = (planner.plan(options | {"validation": v}).stream for v in (0, 0.25))
    assert split.test.source is whole.train.source is not whole.test.source
    assert sorted([*split.train.rows, *split.test.rows]) == sorted(whole.train.rows)
    assert len(split.test) / len(whole.train) == pytest.approx(0.25, abs=0.01)


@pytest.mark.slow
def test_control_gets_as_many_gradients(study):
    (turbo, _), (control, _) = study[0].runs["turbo"], study[0].controls["turbo"]
    assert control.config["optimizer"] == "vanilla" and turbo.grad_evals_per_step > 2
    assert abs(control.grad_evals - turbo.grad_evals) <= turbo.steps / 8 / 2  # Half an epoch.
    differences = next(t for t in comparison_tables(study[0]) if t.name == "differences")
    assert [row[0] for row in differences.rows] == ["turbo − vanilla", "turbo − control"]


@pytest.mark.slow
def test_table_of_one_seed_says_so(study):
    reuse = next(t for t in comparison_tables(study[0]) if t.name == "reuse")
    assert reuse.notes == ["The figures are those of the first seed."]


@pytest.mark.slow
def test_sweep_resumes_without_training_again(study):
    assert compare(out=study[1], resume=True, **STUDY) == study[0]


@pytest.mark.parametrize(
    ("gaps", "text", "verdict"),
    [
        ([1, 2, 3], "+2.00 [-0.48, +4.48]", "within noise"),  # t = 4.303, and the deviation is 1.
        ([-3, -4, -5], "-4.00 [-6.48, -1.52]", "worse"),
        ([3, 4, 5], "+4.00 [+1.52, +6.48]", "better"),
        ([0, 0, 0], "+0.00 [+0.00, +0.00]", "within noise"),
        ([9], "+9.00", "needs more seeds"),
    ],
)
def test_paired_interval(gaps, text, verdict):
    assert (Estimate.of(gaps).cell(), Estimate.of(gaps).verdict) == (text, verdict)


@pytest.mark.slow
def test_report_is_self_contained(study, capsys):
    assert main(["report", str(study[1])]) == 0
    folder, avg = study[1] / "report", np.mean([run.avg for run in study[0].runs["turbo"]])
    page = Page((folder / "index.html").read_text("utf-8"))
    links = [v for _, attrs in page.tags for k, v in attrs.items() if k in ("src", "href")]
    assert len(links) == 6 and all(link.startswith("data:image/svg+xml") for link in links)
    assert f"{avg:.2f}" in page.text and "diverged" in page.text
    rows = list(csv.DictReader((folder / "accuracy.csv").open(encoding="utf-8")))
    assert float(rows[1]["Avg %"]) == pytest.approx(avg, abs=0.0051)
    assert all(
        f"{avg:.2f}" in (folder / name).read_text("utf-8") for name in ("tables.md", "tables.tex")
    )
