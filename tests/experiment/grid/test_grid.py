"""Grids of methods, optimizers, class orders and seeds; and merging their folders."""

import csv
import re
import shutil

import pytest

from cflat_jax.cli import main
from cflat_jax.experiment import Comparison, ExperimentError, Results, compare, report, run
from cflat_jax.report.comparisons import comparison_tables
from cflat_jax.report.differences import Estimate
from tests.experiment.grid.test_study import Small
from tests.experiment.planning.test_asking import files
from tests.runs import curves

SMALL = {"backbone": Small(), "max_classes": 4, "train_per_class": 20, "test_per_class": 20}
SMALL |= {"epochs": 2, "augment": "none", "checkpoints": False, "progress": False}
GRID = {"methods": "finetune,replay", "optimizers": "vanilla,sam,sam:rho=2"}
GRID |= {"orders": 2, "seeds": 2}


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return compare(out=(out := tmp_path_factory.mktemp("grid")), **GRID, **SMALL), out


def rows(file):
    with file.open(encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def test_every_combination_has_its_folder(grid):
    comparison, out = grid
    assert Comparison.load(out) == comparison and len(comparison.runs) == 6
    for runs in comparison.runs.values():
        repeats = [(r.config["order_seed"], r.config["seed"]) for r in runs]
        assert repeats == [(1993, 0), (1993, 1), (1994, 0), (1994, 1)]
    last = Results.load(out / "replay/sam_rho=2/order-1994-seed-1")
    assert last == comparison.runs["replay/sam:rho=2"][-1]
    assert (last.config["method"], last.config["rho"]) == ("replay", 2)
    assert comparison.runs["replay/sam"][0].config["rho"] == 0.05


def test_interval_is_over_class_orders(grid):
    a, b, c, d = (r.avg for r in grid[0].runs["replay/sam"])
    table = rows(report(grid[1]).with_name("avg.csv"))
    assert [row["Method"] for row in table] == ["finetune", "replay"]
    assert float(table[1]["sam"]) == pytest.approx((a + b + c + d) / 4, abs=0.0051)
    # Two samples: t is 12.706, and the standard error is half their distance.
    half = (float(table[1]["sam high"]) - float(table[1]["sam low"])) / 2
    assert half == pytest.approx(12.706 * abs(a + b - c - d) / 4, abs=0.01)


@pytest.mark.usefixtures("nothing_timed")
def test_dry_run_writes_nothing_and_knows_the_steps(grid, tmp_path):
    planned = compare(out=tmp_path / "new", dry_run=True, **GRID, **SMALL).planned
    assert not [*tmp_path.iterdir()] and len(planned) == 24
    assert all(each.steps == Results.load(grid[1] / each.run).steps for each in planned)
    before = files(grid[1])
    more = compare(out=grid[1], dry_run=True, resume=True, seeds=3, **SMALL).planned
    assert [each.is_finished for each in more].count(False) == 12 and files(grid[1]) == before


@pytest.mark.slow
def test_one_method_grows_into_a_grid_without_moving(tmp_path):
    first = compare(out=tmp_path, method="replay", optimizers="vanilla", **SMALL).runs["vanilla"]
    compare(out=tmp_path, resume=True, methods="finetune", orders=2, **SMALL)
    grown = compare(out=tmp_path, resume=True, optimizers="sam", **SMALL)
    assert grown.runs["replay/vanilla"][:1] == first
    assert {label: arm.folders for label, arm in grown.arms.items()} == {
        f"{method}/{optimizer}": [f"{row}{optimizer}/{n}" for n in ("seed-0", "order-1994-seed-0")]
        for method, row in (("replay", ""), ("finetune", "finetune/"))
        for optimizer in ("vanilla", "sam")
    }
    compare(out=tmp_path, overwrite=True, method="replay", optimizers="sam", **SMALL)
    assert len([*tmp_path.rglob("results.json")]) == 1


@pytest.mark.slow
def test_failed_run_is_shown_and_tried_again(tmp_path, capsys):
    def breaking(row):
        if row["run"] == "vanilla/seed-0":
            raise KeyError("mine")

    options = SMALL | {"method": "replay", "optimizers": "vanilla,sam,sam:lr=1e30", "seeds": 3}
    found = compare(out=tmp_path, callback=breaking, **options)
    assert [len(runs) for runs in found.runs.values()] == [2, 3, 0]
    assert "KeyError: 'mine'" in capsys.readouterr().err and len(found.failures) == 4
    tables = {table.name: table for table in comparison_tables(found)}
    assert tables["accuracy"].rows[2][1:3] == ["0", "failed"]
    assert "diverged" in tables["failures"].rows[1][1]
    gaps = [
        a.avg - b.avg for a, b in zip(found.runs["sam"][1:], found.runs["vanilla"], strict=True)
    ]
    assert tables["differences"].rows[0][2] == Estimate.of(gaps).cell()
    assert rows(report(tmp_path).with_name("accuracy.csv"))[2]["Avg %"] == ""
    assert len(compare(out=tmp_path, resume=True, **options).runs["vanilla"]) == 3


def test_sweep_and_control_hold_for_each_method():
    options = {"methods": "finetune,replay", "optimizers": "vanilla,sam", "control": True}
    found = compare(sweep="lr=1e-9,0.05", **options, **SMALL)
    assert len(found.trials) == 8 and {r.config["lr"] for (r,) in found.runs.values()} == {0.05}
    for method in ("finetune", "replay"):
        ((control,), (sam,)) = found.controls[f"{method}/sam"], found.runs[f"{method}/sam"]
        assert (control.config["method"], control.grad_evals) == (method, sam.grad_evals)


def test_callback_gets_the_rows_of_the_curves(tmp_path):
    seen = []
    run(out=tmp_path, method="replay", optimizer="sam", callback=seen.append, **SMALL)
    assert [{"format_version": 1} | row for row in seen] == curves(tmp_path) and len(seen) == 6


@pytest.mark.slow
def test_report_merges_only_what_is_alike(grid, tmp_path):
    options = SMALL | {"method": "replay", "optimizer": "sam"}
    run(out=tmp_path / "a/same", seed=7, **options)
    run(out=tmp_path / "a/longer", **options | {"epochs": 3})
    run(out=tmp_path / "a/other", **options | {"train_per_class": 10})
    shutil.copytree(grid[1] / "replay/sam/order-1993-seed-0", tmp_path / "copy")
    places = [grid[1], tmp_path / "a", tmp_path / "copy"]
    assert main(["report", *map(str, places), "--out", str(tmp_path / "merged")]) == 0
    counts = {r["Method/optimizer"]: r["Runs"] for r in rows(tmp_path / "merged/accuracy-1.csv")}
    assert counts["replay:epochs=2:first_epochs=2/sam:rho=0.05"] == "5"
    assert counts["replay:epochs=3:first_epochs=3/sam:rho=0.05"] == "1" and len(counts) == 7
    assert len(rows(tmp_path / "merged/accuracy-2.csv")) == 1
    text = (tmp_path / "merged/tables.md").read_text("utf-8").replace("\\", "")
    assert "2 protocols, kept apart" in text and "train_per_class=10" in text
    assert "so it is left out" in text


def test_other_images_under_the_same_name_are_another_protocol(tmp_path):
    from tests.experiment.test_extending import IMAGES, LABELS

    for seed, images in enumerate((IMAGES, 1 - IMAGES)):
        run(data=(images, LABELS), method="simplecil", seed=seed, out=tmp_path / str(seed), **SMALL)
    assert "other images" in report(tmp_path).read_text("utf-8")


@pytest.mark.parametrize("by", ["classifier", "nearest-mean"])
def test_tables_say_whose_accuracy_and_hold_bare_numbers(grid, tmp_path, by):
    report(grid[1], out=tmp_path, by=by)
    runs = grid[0].runs["replay/sam"]
    expected = sum((r if by == "classifier" else r.nearest_mean).last for r in runs) / 4
    row = next(r for r in rows(tmp_path / "accuracy.csv") if r["Method/optimizer"] == "replay/sam")
    assert float(row["Last %"]) == pytest.approx(expected, abs=0.0051)
    for file in tmp_path.glob("*.csv"):
        for row in rows(file):
            assert row.pop("By") == by
            figures = [cell for name, cell in list(row.items())[1:] if not name.endswith(" is")]
            assert all(re.fullmatch(r"(-?\d+(\.\d+)?)?", cell) for cell in figures)
    titles = re.findall(r"^### (.*)", (tmp_path / "tables.md").read_text("utf-8"), re.M)
    assert len(titles) == 5 and all(t.endswith(by.replace("-", " ")) for t in titles)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "replay", "method": "icarl"}, "either --method or --methods"),
        ({"methods": "replay,replay"}, "each method once"),
        ({"methods": "replay,icral"}, "'icarl'"),
        ({"optimizers": "turbo:bta=1"}, "Did you mean beta"),
        ({"optimizers": "turbo:beta=auto,k=0"}, "--k cannot be '0'"),
        ({"optimizers": "turbo:seed=1"}, "would not pair"),
        ({"orders": 2, "class_order": "sorted"}, "draws class orders"),
        ({"workers": 2, "scheduler": "x"}, "only one of"),
    ],
)
@pytest.mark.usefixtures("nothing_timed")
def test_refusals(options, message):
    with pytest.raises(ExperimentError, match=message):
        compare(dry_run=True, **options)
