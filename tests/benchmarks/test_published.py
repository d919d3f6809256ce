"""The published experiments in benchmarks/, at toy size."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.forecaster import Forecaster, forecasting, readings
from benchmarks.published import cifar, samformer
from benchmarks.published.table import table
from benchmarks.radius.problem import Splits, regression
from cflat_jax.errors import ExperimentError

HEAD = "date,HUFL,HULL,MUFL,MULL,LUFL,LULL,OT\n"
HOUR = "2016-07-01 00:00:00,1.5,2,3,4,5,6,7\n"


@pytest.mark.parametrize(
    "text",
    [
        HEAD + HOUR,
        "\ufeff" + (HEAD + HOUR).replace("\n", "\r\n") + ",,,,,,,\r\n",
        "sep=;\n" + (HEAD + HOUR).replace(",", ";").replace(".", ","),
        'OT,HUFL,HULL,MUFL,MULL,LUFL,LULL\n"7","1.5",2,3,4,5,6',
    ],
    ids=["clean", "windows", "semicolons", "other-order"],
)
def test_readings_as_spreadsheets_save_them(text, tmp_path):
    (tmp_path / "ett.csv").write_bytes(text.encode())
    assert readings(tmp_path / "ett.csv").tolist() == [[1.5, 2, 3, 4, 5, 6, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HOUR, "has to name the columns HUFL"),
        (HEAD + HOUR + HOUR.replace("1.5", ""), "Line 3 .* seven numbers"),
        (HEAD + HOUR.replace("1.5", "nan"), "Line 2 .* seven numbers"),
        (HEAD + HOUR * 2, "has 2 hours, where 14,400"),
        ("", "has to name the columns"),
    ],
)
def test_wrong_readings(text, message, tmp_path):
    (tmp_path / "ett.csv").write_text(text)
    with pytest.raises(ExperimentError, match=message):
        forecasting(tmp_path / "ett.csv", 96)


def test_no_forecast_hour_is_in_two_splits(tmp_path):
    lines = (f"day{f',{hour}' * 7}\n" for hour in range(15_000))
    (tmp_path / "ett.csv").write_text(HEAD + "".join(lines))
    trained = np.arange(8640)
    spans = [
        np.rint(future[[0, -1], 0, [0, -1]] * trained.std() + trained.mean()).tolist()
        for _, future in forecasting(tmp_path / "ett.csv", 96).data
    ]
    assert spans == [[512, 8639], [8640, 11519], [11520, 14399]]


def test_rate_starts_again_every_five_epochs():
    rates = [samformer.rate_in(epoch, 1.0) for epoch in range(6)]
    np.testing.assert_allclose(rates, [1, 0.9045, 0.6545, 0.3455, 0.0955, 1], atol=1e-4)


@pytest.mark.slow
def test_adamw_is_tuned_on_validation_and_no_run_is_repeated(tmp_path, monkeypatch):
    arms = {arm: samformer.ARMS[arm] for arm in (samformer.SAM, samformer.TUNED)}
    monkeypatch.setattr(samformer, "ARMS", arms)
    series = np.random.default_rng(0).normal(size=(48, 2, 514)).astype("f")
    data = Splits.of((series[..., :512], series[..., 512:]), 32, 8)
    file = tmp_path / "runs.csv"
    samformer.complete(regression(Forecaster(2), data), file)
    runs = samformer.read(file)
    trials = [run for run in runs if run.seed == samformer.TUNING_SEED]
    best = min(trials, key=lambda run: run.validation)
    assert [run[:4] for run in runs[-3:]] == [(*best[:3], seed) for seed in range(3)]
    assert {(run.arm, run.gradients) for run in runs} == {("SAM", 2), ("AdamW, tuned", 1)}
    samformer.complete(None, file)
    assert samformer.read(file) == runs


@pytest.mark.slow
def test_kept_results_name_no_path_of_the_machine(tmp_path):
    labels = np.arange(40) % 20
    rows = np.eye(20, dtype="f")[labels] + np.random.default_rng(0).normal(0, 0.01, (2, 40, 20))
    sides = {"train_embeddings": rows[0], "test_embeddings": rows[1]}
    np.savez(tmp_path / cifar.FEATURES, train_labels=labels, test_labels=labels, **sides)
    cifar.complete("simplecil-10", "unused", tmp_path, tmp_path)
    (run,) = cifar.saved(tmp_path, "simplecil-10")
    assert run.stage_accuracy == [100, 100]
    assert tmp_path.name not in json.dumps(run.model_dump())


def test_the_page_shows_the_saved_results():
    root = Path(__file__).parents[2]
    page = (root / "docs/measurements/published.md").read_text("utf-8")
    assert f"\n\n{table(root / 'benchmarks/published/results')}\n\n" in page
